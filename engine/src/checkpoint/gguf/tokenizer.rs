//! Rebuilds `tokenizer.json` from what a GGUF file keeps of it.

use serde::Serialize;
use serde_json::{Value, json};

use super::header::Metadata;
use crate::error::{LoadError, Result, refuse};
use crate::text::Vocabulary;

const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;

/// The lists are written straight out, since as a tree of values they would take many times the memory.
#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    steps: Value,
    model: Pieces<'a>,
}

#[derive(Serialize)]
struct Pieces<'a> {
    r#type: &'static str,
    ignore_merges: bool,
    #[serde(serialize_with = "numbered")]
    vocab: &'a [String],
    merges: &'a [String],
}

pub(super) fn vocabulary(metadata: &Metadata) -> Result<Vocabulary> {
    let kind = metadata.text("tokenizer.ggml.model")?;
    if kind != "gpt2" {
        refuse!(
            "its tokeniser is of the kind {kind:?}; only byte-level BPE (\"gpt2\") is supported"
        );
    }
    // The file names its way of splitting text into words, and does not describe it.
    let bytes = |use_regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
    let words = |digits: &str| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        json!([{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}, bytes(false)])
    };
    let (splitters, normalizer, is_llama_3) = match metadata.text("tokenizer.ggml.pre")? {
        "smollm" => (
            json!([{"type": "Digits", "individual_digits": true}, bytes(true)]),
            Value::Null,
            false,
        ),
        "llama-bpe" | "llama3" | "llama-v3" => (words("{1,3}"), Value::Null, true),
        "qwen2" | "deepseek-r1-qwen" => (words(""), json!({"type": "NFC"}), false),
        other => refuse!(
            "its tokeniser splits text as {other:?}, which is not supported; smollm, llama-bpe and qwen2 are"
        ),
    };

    let tokens = metadata.texts("tokenizer.ggml.tokens")?;
    let added = tokens.iter().zip(metadata.numbers("tokenizer.ggml.token_type")?).enumerate();
    let added = added.filter(|(_, (_, kind))| [CONTROL, USER_DEFINED].contains(kind)).map(
        |(id, (content, kind))| {
            json!({"id": id, "content": content, "special": *kind == CONTROL,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        },
    );
    let document = Document {
        steps: json!({
            "added_tokens": added.collect::<Vec<_>>(), "normalizer": normalizer, "decoder": bytes(true),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        }),
        model: Pieces {
            r#type: "BPE",
            ignore_merges: is_llama_3,
            vocab: tokens,
            merges: metadata.texts("tokenizer.ggml.merges")?,
        },
    };
    let json = serde_json::to_vec(&document).map_err(|cause| LoadError(cause.to_string()))?;

    let id = |name| {
        metadata.optional_number(&format!("tokenizer.ggml.{name}_token_id")).map(|id| id as u32)
    };
    let ends = ["eos", "eot", "eom"].into_iter().filter_map(id).collect::<Vec<_>>();
    let adds_start = metadata
        .optional_number("tokenizer.ggml.add_bos_token")
        .map_or(is_llama_3, |flag| flag != 0.0);
    Ok(Vocabulary::new(&json, tokens.len(), &ends, None)?
        .starting_with(id("bos").filter(|_| adds_start)))
}

fn numbered<S: serde::Serializer>(
    tokens: &[String],
    serializer: S,
) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().zip(0_u32..))
}
