//! Keys that come from the environment or from a file.

use std::fmt;
use std::io::Read;
use std::path::Path;

use tacho_core::wire::text;

use super::Environment;

const MAX_FILE_BYTES: u64 = 64 << 10;

/// A key of printable ASCII, which `Debug` does not show.
#[derive(Clone, PartialEq)]
pub struct Secret(String);

impl Secret {
    /// The errors do not repeat a name that is not one: it may be the key itself.
    pub fn from_variable(name: &str, environment: Environment<'_>) -> Result<Secret, String> {
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            return Err(
                "expected the name of an environment variable that holds the key, not the key"
                    .into(),
            );
        }
        let value = environment(name).unwrap_or_default();
        // Many keys would pass for names, but none is a few words in capitals.
        let is_word =
            |part: &str| part.len() < 16 && !part.bytes().any(|byte| byte.is_ascii_lowercase());
        let name = if name.split('_').all(is_word) { name } else { "that it names" };
        match value.trim() {
            "" => Err(format!("the environment variable {name} is not set; set it to the key")),
            key if is_printable(key) => Ok(Secret(key.to_owned())),
            _ => Err(format!(
                "the environment variable {name} holds characters that a key cannot have"
            )),
        }
    }

    /// The errors do not repeat the path, which may be the key itself.
    pub fn from_file(path: &Path) -> Result<Secret, String> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(|error| format!("cannot be read: {error}"))?;
        match text::decode(&bytes).trim() {
            "" => Err("is empty".into()),
            key if is_printable(key) && bytes.len() as u64 <= MAX_FILE_BYTES => {
                Ok(Secret(key.to_owned()))
            }
            _ => Err("must hold the key alone, on one line".into()),
        }
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

fn is_printable(key: &str) -> bool {
    key.bytes().all(|byte| (b' '..=b'~').contains(&byte))
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret")
    }
}
