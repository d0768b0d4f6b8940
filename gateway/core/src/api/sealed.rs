//! An upstream's opaque state, as it travels through a client of another protocol.
//!
//! Signed thinking, encrypted reasoning and thought signatures must come back with the next turn. Tacho keeps
//! no conversations, so it hands the state to the client in a field that clients return as they got it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::endpoint::Protocol;

/// The signature of reasoning that a chat upstream sent as `reasoning`, and not as `reasoning_content`.
pub(super) const NAMED_REASONING: &str = "chat:reasoning";

/// The members of a chat message, and of its calls, that providers want back: OpenRouter's and Gemini's.
pub(super) const MESSAGE_STATE: [&str; 2] = ["reasoning_details", "extra_content"];
pub(super) const CALL_STATE: [&str; 3] =
    ["extra_content", "thought_signature", "provider_specific_fields"];

/// Providers' own signatures are base64, which has no colon.
const PREFIXES: [(Protocol, &str); 3] = [
    (Protocol::Messages, "anthropic:"),
    (Protocol::Chat, "chat:"),
    (Protocol::Responses, "responses:"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Sealed {
    /// The protocol of the upstream that wrote it. No other can use it.
    pub origin: Protocol,
    /// An object: Anthropic's block, OpenAI's item, or members of a chat message or of one of its calls.
    pub json: String,
}

impl Sealed {
    pub fn encoded(&self) -> String {
        let prefix =
            PREFIXES.iter().find(|(origin, _)| *origin == self.origin).map_or("", |found| found.1);
        format!("{prefix}{}", BASE64_STANDARD.encode(&self.json))
    }

    /// `None` for a provider's own signature, and for one of ours that is damaged.
    pub fn decode(text: &str) -> Option<Sealed> {
        let (origin, encoded) = PREFIXES
            .iter()
            .find_map(|(origin, prefix)| Some((*origin, text.strip_prefix(prefix)?)))?;
        let json = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        serde_json::from_str::<serde::de::IgnoredAny>(&json).ok()?;
        Some(Sealed { origin, json })
    }
}

/// Whether Tacho wrote this signature, so that no provider would take it.
pub(super) fn is_ours(signature: &[u8]) -> bool {
    PREFIXES.iter().any(|(_, prefix)| signature.starts_with(prefix.as_bytes()))
}

/// Whether a body may hold such a signature. It is quick, so that most bodies need no closer look.
pub(super) fn may_be_in(body: &[u8]) -> bool {
    PREFIXES
        .iter()
        .any(|(_, prefix)| memchr::memmem::find(body, format!("\"{prefix}").as_bytes()).is_some())
}

/// Whether an engine made this up, for clients that expect one: vLLM's is a UUID, and SGLang's has its name.
pub(super) fn is_from_an_engine(signature: &[u8]) -> bool {
    (signature.len() == 32 && signature.iter().all(u8::is_ascii_hexdigit))
        || signature.starts_with(b"sglang-")
}
