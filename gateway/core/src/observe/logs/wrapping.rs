//! What journald, a container or a terminal puts around an engine's line.

use std::borrow::Cow;

use serde_json::Value;
use twox_hash::XxHash3_64;

const MAX_PREFIX_BYTES: usize = 256;

pub(super) struct Entry<'a> {
    pub text: Cow<'a, str>,
    pub process: Option<u32>,
}

/// The container is a digest of its name, since no text of a log is kept.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Writer {
    container: Option<u64>,
    process: Option<u32>,
    router_port: Option<u32>,
}

impl Writer {
    /// Whether it is another container or another model of a router, and not the same engine started again.
    pub fn is_beside(self, earlier: Writer) -> bool {
        self.container != earlier.container || self.router_port != earlier.router_port
    }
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
            let bytes = bytes.iter().map(|byte| u8::try_from(byte.as_u64()?).ok());
            String::from_utf8_lossy(&bytes.collect::<Option<Vec<u8>>>()?).into_owned().into()
        }
        _ => line.into(),
    };
    let process = record["_PID"].as_str().and_then(|pid| pid.parse().ok());
    Some(Entry { text: plain(text), process })
}

/// Which process wrote a line, as far as what stands before the engine's own text tells.
///
/// The prefix is the name of a service in Docker Compose or of a pod in `kubectl logs --prefix`, with the port by which
/// llama.cpp's router marks each model's lines or else the `[pid]` of journald.
pub(super) fn writer(text: &str, process: Option<u32>) -> Writer {
    let (container, text) =
        container_prefix(text).map_or((None, text), |(name, rest)| (Some(name), rest));
    let (journald_pid, rest) = match around(text, "]: ").filter(|(prefix, _)| !prefix.contains('='))
    {
        Some((prefix, rest)) => {
            (prefix.rsplit_once('[').and_then(|(_, pid)| pid.parse().ok()), rest)
        }
        None => (None, text),
    };
    // A time and the name of a stream may come first, as in a container runtime's own file.
    let (before, bracketed) = rest.split_once('[').unwrap_or_default();
    let is_stamp = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_digit()) || matches!(word, "stdout" | "stderr" | "F")
    };
    let port = bracketed.split_once(']').and_then(|(port, _)| port.trim().parse().ok());
    let port = port.filter(|_| before.split_whitespace().all(is_stamp));
    Writer {
        container: container.map(|name| XxHash3_64::oneshot(name.as_bytes())),
        process: journald_pid.or(process),
        router_port: port,
    }
}

fn container_prefix(text: &str) -> Option<(&str, &str)> {
    if let Some(pod) = text.strip_prefix("[pod/") {
        return pod.split_once("] ");
    }
    let (name, rest) = text.split_once(" | ")?;
    let is_name_letter = |letter: char| letter.is_ascii_alphanumeric() || "-_.@".contains(letter);
    name.trim_end().chars().all(is_name_letter).then_some((name.trim_end(), rest))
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
        piece.strip_prefix(|letter: char| letter.is_ascii_alphabetic()).unwrap_or(piece)
    });
    [first].into_iter().chain(pieces).collect::<String>().into()
}
