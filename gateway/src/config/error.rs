//! Errors in a configuration, with the line and the likely fix.
//!
//! They never quote the line, because a misplaced secret is a likely mistake.

use std::borrow::Cow;
use std::ops::Range;

use tacho_core::wire::text;
use toml::Spanned;

const MAX_NAME_BYTES: usize = 256;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", if *line == 0 { String::new() } else { format!("line {line}: ") })]
pub struct ConfigError {
    /// Zero for a fault in the environment.
    pub line: usize,
    pub message: String,
}

/// An error that knows its place in bytes but not yet in lines.
pub(super) struct Problem {
    at: Option<usize>,
    message: String,
}

impl Problem {
    pub fn new(span: Range<usize>, message: impl Into<String>) -> Problem {
        Problem { at: Some(span.start), message: message.into() }
    }

    pub fn in_environment(message: impl Into<String>) -> Problem {
        Problem { at: None, message: message.into() }
    }

    pub fn from_toml(error: &toml::de::Error, text: &str) -> Problem {
        let span = error.span().unwrap_or_default();
        let message = reworded(error.message());
        let key = key_before(text, span.start).map(|key| format!("`{key}`: ")).unwrap_or_default();
        Problem::new(span, format!("{key}{message}"))
    }

    pub fn located_in(self, text: &[u8]) -> ConfigError {
        let line =
            self.at.map_or(0, |at| 1 + text.iter().take(at).filter(|&&byte| byte == b'\n').count());
        ConfigError { line, message: self.message }
    }
}

pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, ConfigError> {
    text::decode_strictly(bytes).map_err(|before| {
        let problem = "the file is not UTF-8 text; save it as UTF-8";
        Problem::new(before.len()..before.len(), problem).located_in(before.as_bytes())
    })
}

/// serde's message in the words of a file, with the likely fix.
pub(super) fn reworded(message: &str) -> String {
    let message =
        message.replace("unknown field", "unknown key").replace("missing field", "missing key");
    let message =
        message.replace("unknown variant", "unknown value").replace("invalid type", "wrong type");
    // Nor is a string repeated that stands where none should.
    let message = match (message.split_once("string \""), message.rsplit_once("\", expected")) {
        (Some((before, _)), Some((_, after))) if before == "wrong type: " => {
            format!("{before}a string, expected{after}")
        }
        _ => message,
    };
    let mut quoted = message.split('`').skip(1).step_by(2);
    let hint = match (message.starts_with("unknown"), quoted.next()) {
        (true, Some(written)) => did_you_mean(written, quoted),
        _ => String::new(),
    };
    format!("{message}{hint}")
}

/// The key whose value starts at `at`.
fn key_before(text: &str, at: usize) -> Option<&str> {
    let before = text
        .get(..at)?
        .trim_end_matches([' ', '\t'])
        .strip_suffix('=')?
        .trim_end_matches([' ', '\t']);
    let is_key = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    before.rsplit(|letter| !is_key(letter)).next().filter(|key| !key.is_empty())
}

/// A suggestion to append to a message, or nothing if no candidate is close.
pub(super) fn did_you_mean<'a>(
    written: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> String {
    let written = written.to_lowercase();
    let scored = candidates
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&written, &name.to_lowercase()), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, name)) if score > 0.8 => format!("; did you mean `{name}`?"),
        _ => String::new(),
    }
}

/// Checks a name that will stand in receipts and metric labels, and that none of `taken` has it.
pub(super) fn check_name<'a>(
    what: &str,
    name: &Spanned<String>,
    mut taken: impl Iterator<Item = &'a str>,
) -> Result<(), Problem> {
    let text = name.get_ref();
    if !is_valid_name(text) {
        let message = format!(
            "the name of {what} must have 1 to {MAX_NAME_BYTES} bytes and no control characters"
        );
        return Err(Problem::new(name.span(), message));
    }
    if taken.any(|earlier| earlier == text) {
        return Err(Problem::new(
            name.span(),
            format!("`{text}` is already the name of {what}; choose another"),
        ));
    }
    Ok(())
}

pub fn is_valid_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control)
}
