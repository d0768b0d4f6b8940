//! What the tests share: GGUF metadata in memory, small vocabularies, and the real files.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::{GgufMetadata, Vocabulary};

#[derive(Default)]
pub struct Metadata(std::collections::HashMap<String, Item>);

enum Item {
    Number(f64),
    Text(String),
    Numbers(Vec<f64>),
    Texts(Vec<String>),
}

impl Metadata {
    /// The members' names are those under `tokenizer.ggml`, unless they start with `general`.
    pub fn of(members: &Value) -> Metadata {
        let item = |value: &Value| match value {
            Value::String(text) => Item::Text(text.clone()),
            Value::Array(items) if items[0].is_string() => {
                Item::Texts(serde_json::from_value(value.clone()).unwrap())
            }
            Value::Array(_) => Item::Numbers(serde_json::from_value(value.clone()).unwrap()),
            number => Item::Number(number.as_f64().unwrap()),
        };
        let key = |name: &str| {
            if name.starts_with("general") { name.into() } else { format!("tokenizer.ggml.{name}") }
        };
        Metadata(
            members
                .as_object()
                .unwrap()
                .iter()
                .map(|(name, value)| (key(name), item(value)))
                .collect(),
        )
    }

    pub fn with(mut self, members: &Value) -> Metadata {
        self.0.extend(Metadata::of(members).0);
        self
    }

    /// Reads a file that is known to be sound. The engine has the reader that checks what it reads.
    pub fn read(path: &Path) -> Metadata {
        let file = std::fs::read(path).unwrap();
        let rest = &mut &file[16..];
        let items = (0..integer(rest, 8)).map(|_| {
            let key = text(rest);
            let item = match integer(rest, 4) {
                8 => Item::Text(text(rest)),
                9 => match (integer(rest, 4), 0..integer(rest, 8)) {
                    (8, items) => Item::Texts(items.map(|_| text(rest)).collect()),
                    (kind, items) => Item::Numbers(items.map(|_| number(rest, kind)).collect()),
                },
                kind => Item::Number(number(rest, kind)),
            };
            (key, item)
        });
        Metadata(items.collect())
    }
}

fn integer(rest: &mut &[u8], bytes: usize) -> u64 {
    rest.split_off(..bytes).unwrap().iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

fn text(rest: &mut &[u8]) -> String {
    let length = integer(rest, 8) as usize;
    String::from_utf8_lossy(rest.split_off(..length).unwrap()).into_owned()
}

fn number(rest: &mut &[u8], kind: u64) -> f64 {
    let bits = integer(rest, [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8][kind as usize]);
    if kind == 6 { f32::from_bits(bits as u32).into() } else { bits as f64 }
}

impl GgufMetadata for Metadata {
    fn number(&self, key: &str) -> Option<f64> {
        if let Item::Number(number) = self.0.get(key)? { Some(*number) } else { None }
    }

    fn text(&self, key: &str) -> Option<&str> {
        if let Item::Text(text) = self.0.get(key)? { Some(text) } else { None }
    }

    fn numbers(&self, key: &str) -> Option<&[f64]> {
        if let Item::Numbers(numbers) = self.0.get(key)? { Some(numbers) } else { None }
    }

    fn texts(&self, key: &str) -> Option<&[String]> {
        if let Item::Texts(texts) = self.0.get(key)? { Some(texts) } else { None }
    }
}

/// A SentencePiece vocabulary in GGUF: `<unk>`, `<s>`, `</s>`, the given control tokens, the given
/// pieces from the highest score down, and the bytes.
pub fn sentence_piece(controls: &[&str], pieces: &[&str]) -> Value {
    let controls = [&["<unk>", "<s>", "</s>"], controls].concat();
    let tokens = controls.iter().chain(pieces).map(|token| token.to_string());
    let tokens = tokens.chain((0..=255).map(|byte| format!("<0x{byte:02X}>"))).collect::<Vec<_>>();
    let kinds = [vec![3; controls.len()], vec![1; pieces.len()], vec![6; 256]].concat();
    let scores = (0..tokens.len()).map(|id| -(id as f64)).collect::<Vec<_>>();
    json!({"model": "llama", "tokens": tokens, "token_type": kinds, "scores": scores, "bos_token_id": 1, "eos_token_id": 2})
}

pub fn from_gguf(members: &Value) -> Vocabulary {
    Vocabulary::from_gguf(&Metadata::of(members)).unwrap()
}

/// The folder of real vocabularies and templates, which `tests/text/run` fills.
pub fn real_files() -> PathBuf {
    std::env::var_os("TACHO_TEXT_FILES").expect("tests/text/run sets TACHO_TEXT_FILES").into()
}
