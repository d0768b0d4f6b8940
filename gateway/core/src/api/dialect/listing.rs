//! An entry of an upstream's list of models.

use serde::Deserialize;
use serde_json::Value;

use super::{ALL, BUILTIN, Dialect, TEI};
use crate::api::capability::{Capabilities, Capability};

/// Ollama lists `name:latest`, and its users leave the tag off.
const DEFAULT_TAG: &str = ":latest";

const CONTEXT_POINTERS: [&str; 6] = [
    "/max_model_len",
    "/context_length",
    "/context_window",
    "/max_context_length",
    "/max_input_tokens",
    "/meta/n_ctx",
];

pub fn with_default_tag(name: &str) -> String {
    [name, DEFAULT_TAG].concat()
}

pub fn without_default_tag(model: &str) -> &str {
    model.strip_suffix(DEFAULT_TAG).unwrap_or(model)
}

pub fn is_name_of(name: &str, model: &str) -> bool {
    model.strip_prefix(name).is_some_and(|tag| tag.is_empty() || tag == DEFAULT_TAG)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListedModel {
    pub id: String,
    pub context_window: Option<u64>,
    /// The cap that the engine puts on a request that has none.
    pub default_cap: Option<u64>,
    /// Whether llama.cpp's router has it in memory. `None` for any other server.
    pub is_loaded: Option<bool>,
    /// When it was made. Ollama changes this with the model's parameters.
    pub created: Option<i64>,
    pub capabilities: Option<Capabilities>,
    /// Whether the engine has been asked for its parameters, where the list leaves them out.
    pub is_described: bool,
    /// The engine that its `owned_by` points to.
    pub(super) engine: Option<&'static Dialect>,
}

impl ListedModel {
    /// The one model of Text Embeddings Inference, from its `/info`.
    pub fn of_info(info: &Value) -> Option<ListedModel> {
        let id =
            ["served_model_name", "model_id"].into_iter().find_map(|name| info[name].as_str())?;
        // Text Generation Inference has an `/info` too, without this member.
        let kinds = info.get("model_type")?;
        let capabilities =
            [("embedding", Capability::Embeddings), ("reranker", Capability::Rerank)];
        let capability = capabilities.into_iter().find(|(kind, _)| kinds.get(kind).is_some());
        let context_window = info["max_input_length"].as_u64();
        Some(ListedModel {
            id: id.into(),
            context_window,
            capabilities: capability.map(|(_, capability)| [capability].into()),
            engine: Some(&TEI),
            ..ListedModel::default()
        })
    }

    pub fn read(entry: &Value) -> Option<ListedModel> {
        let is_owner =
            |dialect: &&Dialect| dialect.owner.is_some_and(|owner| entry["owned_by"] == owner);
        let context = |pointer| entry.pointer(pointer)?.as_u64().filter(|&tokens| tokens > 0);
        let status = &entry["status"];
        Some(ListedModel {
            id: entry["id"].as_str()?.to_owned(),
            context_window: CONTEXT_POINTERS
                .into_iter()
                .find_map(context)
                .or_else(|| context_by_flags(status)),
            default_cap: flag(status, "--n-predict"),
            is_loaded: status["value"].as_str().map(|state| state == "loaded"),
            created: entry["created"].as_i64(),
            capabilities: if is_owner(&&BUILTIN) {
                named_capabilities(entry)
            } else {
                capabilities_by_flags(entry)
            },
            is_described: false,
            engine: ALL.into_iter().find(is_owner),
        })
    }
}

/// The context of a model that llama.cpp's router has not loaded. Slots divide the context, unless they share one
/// cache.
fn context_by_flags(status: &Value) -> Option<u64> {
    let is_shared = status["args"].as_array()?.iter().any(|argument| argument == "--kv-unified");
    let slots = flag(status, "--parallel").filter(|_| !is_shared).unwrap_or(1);
    Some(flag(status, "--ctx-size")? / slots)
}

/// Tacho's own engine names them as the gateway does. A name from a later release is left out.
fn named_capabilities(entry: &Value) -> Option<Capabilities> {
    let names = entry["capabilities"].as_array()?;
    Some(names.iter().filter_map(|name| Capability::deserialize(name).ok()).collect())
}

/// What a model of llama.cpp's router can do, as far as its arguments and its inputs tell.
fn capabilities_by_flags(entry: &Value) -> Option<Capabilities> {
    let has = |list: &Value, words: &[&str]| {
        list.as_array().into_iter().flatten().any(|item| words.iter().any(|word| item == word))
    };
    let arguments = Some(&entry["status"]["args"]).filter(|arguments| arguments.is_array())?;
    let inputs = &entry["architecture"]["input_modalities"];
    Some(if has(arguments, &["--rerank", "--reranking"]) {
        [Capability::Rerank].into()
    } else if has(arguments, &["--embedding", "--embeddings"]) {
        [Capability::Embeddings].into()
    } else {
        // Only a loaded model's template is known. llama.cpp takes tools with any.
        let media = [(Capability::Vision, "image"), (Capability::AudioInput, "audio")];
        let media = media
            .into_iter()
            .filter(|(_, name)| has(inputs, &[name]))
            .map(|(capability, _)| capability);
        media.chain([Capability::Chat, Capability::Tools]).collect()
    })
}

/// A positive number among the arguments that llama.cpp's router starts a model with.
fn flag(status: &Value, name: &str) -> Option<u64> {
    let pair = status["args"].as_array()?.windows(2).find(|pair| pair[0] == name)?;
    pair[1].as_str()?.parse().ok().filter(|&number| number > 0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_routers_model_has_its_context_whether_or_not_it_is_loaded() {
        let args = ["llama-server", "--ctx-size", "1024", "--n-predict", "9", "--parallel", "2"];
        let mut entry = json!({"id": "m", "status": {"value": "unloaded", "args": args}});
        let model = ListedModel::read(&entry).unwrap();
        assert_eq!(
            (model.context_window, model.default_cap, model.is_loaded),
            (Some(512), Some(9), Some(false))
        );
        entry["meta"] = json!({"n_ctx": 768, "n_ctx_train": 8192});
        assert_eq!(ListedModel::read(&entry).unwrap().context_window, Some(768));
    }
}
