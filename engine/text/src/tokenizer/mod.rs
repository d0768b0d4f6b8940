//! Plain text into tokens. Control tokens are left to the vocabulary, so nothing here produces one.
//!
//! `json` and `gguf` each read a [`TokenizerSpec`]. Normalising and splitting into words are the
//! `tokenizers` crate's, as in Transformers.

mod framing;
pub(crate) mod gguf;
pub(crate) mod json;
mod model;
mod pre_tokenizers;
mod scored;
mod spelling;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::{
    AddedToken, AddedVocabulary, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizer,
    PreTokenizerWrapper,
};

pub(crate) use self::framing::Framing;
use self::model::{Algorithm, Model};
pub(crate) use self::spelling::{Notation, Spellings};

/// SentencePiece writes a space as this letter.
const SPACE_MARK: &str = "\u{2581}";

/// A tokeniser as a model's files describe it.
pub(crate) struct TokenizerSpec {
    /// Each token in the file's notation, by id. An id that has no token has an empty text.
    pub pieces: Vec<String>,
    /// The tokens that are matched whole before the rest is tokenised. The special ones are control tokens.
    pub added: BTreeMap<u32, AddedToken>,
    pub notation: Notation,
    pub framing: Framing,
    algorithm: Algorithm,
    /// The `normalizer` and `pre_tokenizer` of `tokenizer.json`.
    steps: Value,
}

/// Where a text stands, which decides whether the tokeniser puts a space before it.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    Start,
    AfterControl,
    /// Within a reply, whose tokens must spell the text and nothing more.
    Continuation,
}

pub(crate) struct Tokenizer {
    /// The added tokens that are not control tokens.
    added: AddedVocabulary,
    at_start: Arc<Steps>,
    after_control: Arc<Steps>,
    in_continuation: Arc<Steps>,
    model: Model,
}

#[derive(Deserialize)]
struct Steps {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
}

impl Tokenizer {
    pub fn new(spec: TokenizerSpec) -> tokenizers::Result<Tokenizer> {
        let at_start = Arc::new(Steps::deserialize(&spec.steps)?);
        let steps_at = |position| -> tokenizers::Result<Arc<Steps>> {
            let mut steps = spec.steps.clone();
            remove_prefix_space(&mut steps, position);
            Ok(if steps == spec.steps {
                at_start.clone()
            } else {
                Steps::deserialize(steps)?.into()
            })
        };
        let after_control = steps_at(Position::AfterControl)?;
        let in_continuation = steps_at(Position::Continuation)?;

        // The library asks a model for the ids of added tokens.
        let plain = spec.added.iter().filter(|(_, token)| !token.special);
        let ids = plain.clone().map(|(id, token)| (token.content.clone(), *id));
        let ids = WordLevel::builder().vocab(ids.collect()).build()?;
        let mut added = AddedVocabulary::new();
        added.add_tokens(
            plain.map(|(_, token)| token.clone()),
            &ids,
            at_start.normalizer.as_ref(),
        )?;

        let model = Model::new(spec.algorithm, spec.pieces, &spec.added)?;
        Ok(Tokenizer { added, at_start, after_control, in_continuation, model })
    }

    /// Appends the text's tokens to `ids`.
    pub fn encode(&self, text: &str, position: Position, ids: &mut Vec<u32>) {
        if text.is_empty() {
            return;
        }
        let steps = match position {
            Position::Start => &self.at_start,
            Position::AfterControl => &self.after_control,
            Position::Continuation => &self.in_continuation,
        };
        let mut words = self.added.extract_and_normalize(steps.normalizer.as_ref(), text);
        if let Some(pre_tokenizer) = &steps.pre_tokenizer
            && pre_tokenizer.pre_tokenize(&mut words).is_err()
        {
            // A failed split has dropped the text, which is better tokenised as one word than lost.
            words = self.added.extract_and_normalize(steps.normalizer.as_ref(), text);
        }
        for (word, _, added) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match added {
                Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                None => self.model.encode(word, ids),
            }
        }
    }
}

/// Takes out of the steps whatever would put a space before a text at this position.
fn remove_prefix_space(step: &mut Value, position: Position) {
    let is_continuation = matches!(position, Position::Continuation);
    match step {
        Value::Array(steps) => {
            for step in steps {
                remove_prefix_space(step, position);
            }
        }
        Value::Object(fields) => match fields.get("type").and_then(Value::as_str) {
            Some("Prepend") if is_continuation => {
                *step = json!({"type": "Sequence", "normalizers": []});
            }
            Some("Metaspace") => {
                if is_continuation || step["prepend_scheme"] == "first" {
                    step["prepend_scheme"] = "never".into();
                    step["add_prefix_space"] = false.into();
                }
            }
            Some("ByteLevel") if is_continuation => step["add_prefix_space"] = false.into(),
            _ => {
                for member in fields.values_mut() {
                    remove_prefix_space(member, position);
                }
            }
        },
        _ => {}
    }
}

#[cfg(test)]
mod tests;
