//! What a model can do, as `/v1/models` and Ollama's `/api/show` tell clients.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::wire::json::Value;

pub type Capabilities = BTreeSet<Capability>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Capability {
    Chat,
    Tools,
    Vision,
    AudioInput,
    Reasoning,
    Fim,
    Embeddings,
    Rerank,
    Transcription,
    Speech,
    Images,
    Moderation,
}

const OLLAMA_NAMES: [(Capability, &str); 8] = [
    (Capability::Chat, "completion"),
    (Capability::Tools, "tools"),
    (Capability::Vision, "vision"),
    (Capability::AudioInput, "audio"),
    (Capability::Reasoning, "thinking"),
    (Capability::Fim, "insert"),
    (Capability::Embeddings, "embedding"),
    (Capability::Images, "image"),
];

const CATALOG_FLAGS: [(Capability, &str); 4] = [
    (Capability::Tools, "supports_function_calling"),
    (Capability::Vision, "supports_vision"),
    (Capability::AudioInput, "supports_audio_input"),
    (Capability::Reasoning, "supports_reasoning"),
];

impl Capability {
    pub fn of_ollama_name(name: &str) -> Option<Capability> {
        OLLAMA_NAMES.into_iter().find(|(_, known)| *known == name).map(|(capability, _)| capability)
    }

    pub fn ollama_name(self) -> Option<&'static str> {
        OLLAMA_NAMES.into_iter().find(|(known, _)| *known == self).map(|(_, name)| name)
    }

    /// What a `mode` in LiteLLM's catalogue or configuration stands for.
    pub fn of_mode(mode: &str) -> Option<Capability> {
        Some(match mode {
            "chat" | "responses" => Capability::Chat,
            "embedding" => Capability::Embeddings,
            "rerank" => Capability::Rerank,
            "audio_transcription" => Capability::Transcription,
            "audio_speech" => Capability::Speech,
            "image_generation" | "image_edit" => Capability::Images,
            "moderation" => Capability::Moderation,
            _ => return None,
        })
    }

    /// `None` if the entry has no mode that is known.
    pub fn of_catalog_entry(entry: Value<'_>) -> Option<Capabilities> {
        let mode = Capability::of_mode(&entry.get("mode").as_str()?)?;
        let flags = entry.pick(CATALOG_FLAGS.map(|(_, flag)| flag));
        let flagged = CATALOG_FLAGS.into_iter().zip(flags).filter(|(_, flag)| flag.is_truthy());
        Some(flagged.map(|((capability, _), _)| capability).chain([mode]).collect())
    }
}
