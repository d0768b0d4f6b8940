//! What journald, a container or a terminal puts around an engine's line.

use std::borrow::Cow;

use serde_json::Value;

const MAX_PREFIX_BYTES: usize = 256;

pub(super) struct Entry<'a> {
    pub text: Cow<'a, str>,
    pub process: Option<u32>,
}

/// `None` for JSON that is cut.
pub(super) fn unwrap(line: &str) -> Option<Entry<'_>> {
    if !line.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"')) {
        return Some(Entry { text: plain(line.into()), process: None });
    }
    let record: Value = serde_json::from_str(line).ok()?;
    let text = match record.get("MESSAGE").or(record.get("log")) {
        Some(Value::String(text)) => text.clone().into(),
        // journald's form for a message with control characters, such as colours.
        Some(Value::Array(bytes)) => {
            let bytes = bytes.iter().map(|it| u8::try_from(it.as_u64()?).ok());
            String::from_utf8_lossy(&bytes.collect::<Option<Vec<u8>>>()?).into_owned().into()
        }
        _ => line.into(),
    };
    let process = record["_PID"].as_str().and_then(|it| it.parse().ok());
    Some(Entry { text: plain(text), process })
}

/// The `[number]` of journald's `unit[pid]:`, or after it the port by which llama.cpp's router marks
/// each model's lines.
pub(super) fn writer(text: &str) -> Option<u32> {
    let (process, rest) = match around(text, "]: ").filter(|it| !it.0.contains('=')) {
        Some((prefix, rest)) => (prefix.rsplit_once('[').and_then(|it| it.1.parse().ok()), rest),
        None => (None, text),
    };
    let port = || rest.strip_prefix('[')?.split_once(']')?.0.trim().parse().ok();
    port().or(process)
}

/// The text before and after `mark`, unless the mark is quoted, as in a request that was logged.
pub(super) fn around<'a>(text: &'a str, mark: &str) -> Option<(&'a str, &'a str)> {
    let (before, after) = text.split_once(mark)?;
    let is_prefix = before.len() <= MAX_PREFIX_BYTES && !before.contains(['"', '\'', '{']);
    is_prefix.then_some((before, after))
}

/// A log that was pasted from a web page has no-break spaces.
fn plain(text: Cow<'_, str>) -> Cow<'_, str> {
    let text = without_colours(text);
    if text.contains('\u{a0}') { text.replace('\u{a0}', " ").into() } else { text }
}

fn without_colours(text: Cow<'_, str>) -> Cow<'_, str> {
    let Some((first, rest)) = text.split_once("\x1b[") else { return text };
    let is_parameter = |letter| matches!(letter, ' '..='?');
    let pieces = rest.split("\x1b[").map(|piece| {
        let piece = piece.trim_start_matches(is_parameter);
        piece.strip_prefix(|it: char| it.is_ascii_alphabetic()).unwrap_or(piece)
    });
    String::from_iter([first].into_iter().chain(pieces)).into()
}
