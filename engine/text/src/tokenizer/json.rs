//! Reads Transformers' `tokenizer.json`.
//!
//! The library's own reader makes a tree of values of the whole vocabulary, twice over. Here the
//! long lists go straight into their final form.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokenizers::models::bpe::Vocab;
use tokenizers::{AddedToken, PostProcessorWrapper};

use super::model::{Algorithm, Options};
use super::scored::Scores;
use super::{Framing, Notation, SPACE_MARK, TokenizerSpec};

#[derive(Deserialize)]
struct Document<'a> {
    #[serde(default)]
    added_tokens: Vec<Added>,
    normalizer: Option<Value>,
    pre_tokenizer: Option<Value>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<Value>,
    #[serde(borrow)]
    model: &'a RawValue,
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    #[serde(flatten)]
    token: AddedToken,
}

#[derive(Deserialize)]
struct Lists<'a> {
    r#type: Option<String>,
    #[serde(borrow)]
    vocab: &'a RawValue,
    merges: Option<Vec<Merge>>,
    unk_id: Option<u32>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair(String, String),
    Joined(String),
}

/// `size` is the number of ids that the model has.
pub(crate) fn read(json: &[u8], size: usize) -> tokenizers::Result<TokenizerSpec> {
    let document: Document = serde_json::from_slice(json)?;
    let lists: Lists = serde_json::from_str(document.model.get())?;
    let options: Options = serde_json::from_str(document.model.get())?;
    let beyond = || format!("it has tokens beyond the {size} that the model has");

    // Older files do not name the type.
    let kind = lists.r#type.as_deref().unwrap_or(match &lists.merges {
        Some(_) => "BPE",
        None if lists.vocab.get().starts_with('[') => "Unigram",
        None => "WordPiece",
    });
    let numbered = || -> tokenizers::Result<Vec<String>> {
        let mut pieces = vec![String::new(); size];
        for (piece, id) in serde_json::from_str::<Vocab>(lists.vocab.get())? {
            *pieces.get_mut(id as usize).ok_or_else(beyond)? = piece;
        }
        Ok(pieces)
    };
    let (mut pieces, notation, algorithm) = match kind {
        "BPE" => {
            let notation = bpe_notation(&document.decoder.unwrap_or_default())?;
            let merges = lists.merges.into_iter().flatten().map(|merge| match merge {
                Merge::Pair(left, right) => Ok((left, right)),
                Merge::Joined(both) => split_merge(&both),
            });
            (numbered()?, notation, Algorithm::Merges(merges.collect::<Result<_, _>>()?, options))
        }
        "WordPiece" => {
            let prefix = options.continuing_subword_prefix.clone().unwrap_or("##".into());
            (numbered()?, Notation::WordPiece(prefix), Algorithm::WordPiece(options))
        }
        "Unigram" => {
            let scored: Vec<(String, f64)> = serde_json::from_str(lists.vocab.get())?;
            let (pieces, each) = scored.into_iter().unzip();
            let byte_fallback = options.byte_fallback == Some(true);
            let scores = Scores { each, unknown: lists.unk_id, byte_fallback };
            (pieces, Notation::SentencePiece, Algorithm::Unigram(scores))
        }
        other => {
            return Err(
                format!("{other:?} is not supported; BPE, WordPiece and Unigram are").into()
            );
        }
    };
    if pieces.len() > size {
        return Err(beyond().into());
    }
    pieces.resize(size, String::new());

    // Some files list added tokens that the model has no row for, such as Gemma 3's for images.
    // Their spellings are plain text.
    let added = document.added_tokens.into_iter().filter(|added| (added.id as usize) < size);
    Ok(TokenizerSpec {
        pieces,
        added: added.map(|Added { id, token }| (id, token)).collect(),
        notation,
        framing: document.post_processor.as_ref().map(Framing::of).transpose()?.unwrap_or_default(),
        algorithm,
        steps: json!({"normalizer": document.normalizer, "pre_tokenizer": document.pre_tokenizer}),
    })
}

/// The left part may itself be a space.
pub(super) fn split_merge(both: &str) -> Result<(String, String), &'static str> {
    let space =
        both.bytes().skip(1).position(|byte| byte == b' ').ok_or("a merge has only one part")? + 1;
    Ok((both[..space].into(), both[space + 1..].into()))
}

fn bpe_notation(decoder: &Value) -> Result<Notation, &'static str> {
    let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(decoder), Vec::as_slice);
    let restores_spaces =
        |step: &Value| step["replacement"] == SPACE_MARK || step["pattern"]["String"] == SPACE_MARK;
    if steps.iter().any(|step| step["type"] == "ByteLevel") {
        Ok(Notation::ByteLevel)
    } else if steps.iter().any(restores_spaces) {
        Ok(Notation::SentencePiece)
    } else {
        Err("its BPE is neither byte-level nor SentencePiece's")
    }
}
