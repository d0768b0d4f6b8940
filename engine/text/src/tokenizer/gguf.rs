//! Reads the tokeniser that a GGUF file keeps in its metadata.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tokenizers::AddedToken;

use super::framing::PairFraming;
use super::json::split_merge;
use super::model::{Algorithm, Options};
use super::pre_tokenizers::PreTokenizer;
use super::scored::Scores;
use super::{Framing, Notation, SPACE_MARK, TokenizerSpec};

/// Values of `tokenizer.ggml.token_type`.
const UNKNOWN: f64 = 2.0;
const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;
const UNUSED: f64 = 5.0;

/// A GGUF file's metadata, by its full keys. Flags and bytes are numbers too.
pub trait GgufMetadata {
    fn number(&self, key: &str) -> Option<f64>;
    fn text(&self, key: &str) -> Option<&str>;
    fn numbers(&self, key: &str) -> Option<&[f64]>;
    fn texts(&self, key: &str) -> Option<&[String]>;
}

/// The keys under `tokenizer.ggml`.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a>(pub &'a dyn GgufMetadata);

type Result<T> = tokenizers::Result<T>;

pub(crate) fn read(keys: Keys) -> Result<TokenizerSpec> {
    match keys.text("model")? {
        "gpt2" => byte_level(keys),
        "llama" => sentence_piece(keys),
        "gemma4" => gemma_4(keys),
        "bert" => word_piece(keys),
        "t5" => unigram(keys),
        other => Err(format!(
            "the kind {other:?} is not supported; gpt2, llama, gemma4, bert and t5 are"
        )
        .into()),
    }
}

fn byte_level(keys: Keys) -> Result<TokenizerSpec> {
    let pre_tokenizer = PreTokenizer::named(keys.text("pre")?)?;
    let options =
        Options { ignore_merges: Some(pre_tokenizer.ignores_merges), ..Options::default() };
    Ok(TokenizerSpec {
        pieces: keys.texts("tokens")?.into(),
        added: keys.added()?,
        notation: Notation::ByteLevel,
        framing: keys.framing(pre_tokenizer.adds_start, false),
        algorithm: keys.merges(options)?,
        steps: pre_tokenizer.steps(keys.flag("normalizer.nfc")),
    })
}

fn sentence_piece(keys: Keys) -> Result<TokenizerSpec> {
    let mut added = keys.added()?;
    // Phi-3's tokens take in the white space after them, which its GGUF files do not record.
    if keys.0.text("general.architecture") == Some("phi3") {
        for token in added.values_mut() {
            token.rstrip = !["<unk>", "<s>", "<|endoftext|>"].contains(&&*token.content);
        }
    }
    let has_prefix = keys.flag("add_space_prefix").unwrap_or(true);
    let prefix = has_prefix.then(|| json!({"type": "Prepend", "prepend": SPACE_MARK}));
    let normalizers = prefix.into_iter().chain([mark_spaces()]).collect::<Vec<_>>();
    Ok(TokenizerSpec {
        pieces: keys.used_pieces()?,
        added,
        notation: Notation::SentencePiece,
        framing: keys.framing(true, false),
        algorithm: Algorithm::ScoredMerges(keys.scores(true)?),
        steps: json!({"normalizer": {"type": "Sequence", "normalizers": normalizers}}),
    })
}

fn gemma_4(keys: Keys) -> Result<TokenizerSpec> {
    let mut framing = keys.framing(true, false);
    // The first conversions say that it takes no start token, and it does.
    framing.start = Vec::from_iter(keys.id("bos"));
    Ok(TokenizerSpec {
        pieces: keys.texts("tokens")?.into(),
        added: keys.added()?,
        notation: Notation::SentencePiece,
        framing,
        algorithm: keys.merges(Options { byte_fallback: Some(true), ..Options::default() })?,
        steps: json!({"normalizer": mark_spaces()}),
    })
}

/// GGUF marks the tokens that start a word, where WordPiece marks those that go on with one.
fn word_piece(keys: Keys) -> Result<TokenizerSpec> {
    let added = keys.added()?;
    let piece = |(token, id): (&String, u32)| match token.strip_prefix(SPACE_MARK) {
        Some(word) => word.to_owned(),
        None if added.contains_key(&id) => token.clone(),
        None => format!("##{token}"),
    };
    let pieces = keys.texts("tokens")?.iter().zip(0..).map(piece).collect::<Vec<_>>();
    let unk_token = pieces.get(keys.id("unknown").unwrap_or(100) as usize).cloned();
    let start = vec![keys.id("cls").or(keys.id("bos")).unwrap_or(101)];
    let end = vec![keys.id("seperator").unwrap_or(102)];
    let has_segments = keys.number("token_type_count") != Some(1.0);
    let second_segment = has_segments.then_some(1);
    let pair = PairFraming {
        start: start.clone(),
        between: end.clone(),
        end: end.clone(),
        second_segment,
    };
    let normalizer = json!({
        "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
        "lowercase": keys.flag("normalizer.lowercase").unwrap_or(true),
        "strip_accents": keys.flag("normalizer.strip_accents"),
    });
    Ok(TokenizerSpec {
        pieces,
        added,
        notation: Notation::WordPiece("##".into()),
        framing: Framing { start, end, pair },
        algorithm: Algorithm::WordPiece(Options { unk_token, ..Options::default() }),
        steps: json!({"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}),
    })
}

fn unigram(keys: Keys) -> Result<TokenizerSpec> {
    let normalizer = keys.numbers("precompiled_charsmap").ok().map(|map| {
        // The bytes may be stored as signed ones.
        let bytes = map.iter().map(|byte| *byte as i16 as u8).collect::<Vec<_>>();
        json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(bytes)})
    });
    let drops_spaces = keys.flag("remove_extra_whitespaces") == Some(true);
    let has_prefix = keys.flag("add_space_prefix") == Some(true);
    let scheme = if has_prefix || drops_spaces { "always" } else { "never" };
    let marks = json!({"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme});
    let words = drops_spaces.then(|| json!({"type": "WhitespaceSplit"}));
    let splits = words.into_iter().chain([marks]).collect::<Vec<_>>();
    Ok(TokenizerSpec {
        pieces: keys.used_pieces()?,
        added: keys.added()?,
        notation: Notation::SentencePiece,
        framing: keys.framing(false, true),
        algorithm: Algorithm::Unigram(keys.scores(false)?),
        steps: json!({"normalizer": normalizer, "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits}}),
    })
}

fn mark_spaces() -> serde_json::Value {
    json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK})
}

impl<'a> Keys<'a> {
    pub fn id(self, token: &str) -> Option<u32> {
        self.number(&format!("{token}_token_id")).map(|id| id as u32)
    }

    fn number(self, name: &str) -> Option<f64> {
        self.0.number(&key(name))
    }

    fn flag(self, name: &str) -> Option<bool> {
        self.number(name).map(|flag| flag != 0.0)
    }

    fn text(self, name: &str) -> Result<&'a str> {
        self.0.text(&key(name)).ok_or_else(|| missing(name))
    }

    fn texts(self, name: &str) -> Result<&'a [String]> {
        self.0.texts(&key(name)).ok_or_else(|| missing(name))
    }

    fn numbers(self, name: &str) -> Result<&'a [f64]> {
        self.0.numbers(&key(name)).ok_or_else(|| missing(name))
    }

    fn typed_tokens(self) -> Result<impl Iterator<Item = (&'a String, &'a f64)>> {
        let (tokens, kinds) = (self.texts("tokens")?, self.numbers("token_type")?);
        if kinds.len() < tokens.len() {
            return Err("a token has no type".into());
        }
        Ok(tokens.iter().zip(kinds))
    }

    /// The tokens, less those that only fill the list out to the model's size.
    fn used_pieces(self) -> Result<Vec<String>> {
        let piece = |(token, kind): (&String, &f64)| {
            if *kind == UNUSED { String::new() } else { token.clone() }
        };
        Ok(self.typed_tokens()?.map(piece).collect())
    }

    fn added(self) -> Result<BTreeMap<u32, AddedToken>> {
        let added = self.typed_tokens()?.zip(0..).filter_map(|((token, kind), id)| {
            let is_control = [UNKNOWN, CONTROL].contains(kind);
            let is_added = is_control || *kind == USER_DEFINED;
            is_added.then(|| (id, AddedToken::from(token, is_control).normalized(false)))
        });
        Ok(added.collect())
    }

    fn merges(self, options: Options) -> Result<Algorithm> {
        let merges = self.texts("merges")?.iter().map(|both| split_merge(both));
        Ok(Algorithm::Merges(merges.collect::<std::result::Result<_, _>>()?, options))
    }

    fn scores(self, byte_fallback: bool) -> Result<Scores> {
        let by_type = self.typed_tokens()?.position(|(_, kind)| *kind == UNKNOWN);
        let unknown = self.id("unknown").or(by_type.map(|id| id as u32));
        Ok(Scores { each: self.numbers("scores")?.into(), unknown, byte_fallback })
    }

    /// The arguments apply where the file does not say. RoBERTa's family, whose texts have both a
    /// start and an end, has a separator after the first text's end.
    fn framing(self, adds_start: bool, adds_end: bool) -> Framing {
        let token = |flag, usual: bool, name| {
            Vec::from_iter(self.id(name).filter(|_| self.flag(flag).unwrap_or(usual)))
        };
        let start = token("add_bos_token", adds_start, "bos");
        let end = token("add_eos_token", adds_end, "eos");
        let separator = token("add_sep_token", !start.is_empty() && !end.is_empty(), "seperator");
        let between = [&end[..], &separator].concat();
        let pair =
            PairFraming { start: start.clone(), between, end: end.clone(), second_segment: None };
        Framing { start, end, pair }
    }
}

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

fn missing(name: &str) -> tokenizers::Error {
    format!("`{}` is missing, or is of the wrong type", key(name)).into()
}
