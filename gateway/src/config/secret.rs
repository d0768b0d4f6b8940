//! Keys that come from the environment.

use std::fmt;

use super::Environment;

/// A key of printable ASCII, which `Debug` does not show.
#[derive(Clone)]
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
            key if key.bytes().all(|byte| (b' '..=b'~').contains(&byte)) => {
                Ok(Secret(key.to_owned()))
            }
            _ => Err(format!(
                "the environment variable {name} holds characters that a key cannot have"
            )),
        }
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret")
    }
}
