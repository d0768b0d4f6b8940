//! One word into tokens, by whichever algorithm the tokeniser was trained with.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{AddedToken, Model as _};

use super::scored::{ScoredPieces, Scores};

pub(super) enum Algorithm {
    /// BPE by a ranked list of merges.
    Merges(Merges, Options),
    WordPiece(Options),
    /// SentencePiece's own BPE, which joins the pair whose result scores highest.
    ScoredMerges(Scores),
    Unigram(Scores),
}

/// The settings of a model, under their names in `tokenizer.json`.
#[derive(Default, Deserialize)]
pub(super) struct Options {
    pub unk_token: Option<String>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
    pub max_input_chars_per_word: Option<usize>,
    pub fuse_unk: Option<bool>,
    pub byte_fallback: Option<bool>,
    pub ignore_merges: Option<bool>,
}

pub(super) enum Model {
    Merges(BPE),
    WordPiece(WordPiece),
    ScoredMerges(ScoredPieces),
    Unigram(ScoredPieces),
}

impl Model {
    /// The control tokens are left out, so that no text is merged into one.
    pub fn new(
        algorithm: Algorithm,
        mut pieces: Vec<String>,
        added: &BTreeMap<u32, AddedToken>,
    ) -> tokenizers::Result<Model> {
        let unknown = match &algorithm {
            Algorithm::Merges(_, options) | Algorithm::WordPiece(options) => &options.unk_token,
            Algorithm::ScoredMerges(_) | Algorithm::Unigram(_) => &None,
        };
        let mut controls = HashSet::new();
        for (id, token) in added {
            if token.special && unknown.as_ref() != Some(&token.content) {
                controls.extend(pieces.get_mut(*id as usize).map(std::mem::take));
            }
        }
        Ok(match algorithm {
            Algorithm::Merges(mut merges, options) => {
                merges.retain(|(left, right)| {
                    [left, right, &format!("{left}{right}")]
                        .iter()
                        .all(|piece| !controls.contains(*piece))
                });
                Model::Merges(bpe(by_text(pieces), merges, options)?)
            }
            Algorithm::WordPiece(options) => {
                Model::WordPiece(word_piece(by_text(pieces), options)?)
            }
            Algorithm::ScoredMerges(scores) => {
                Model::ScoredMerges(ScoredPieces::new(pieces, scores)?)
            }
            Algorithm::Unigram(scores) => Model::Unigram(ScoredPieces::new(pieces, scores)?),
        })
    }

    pub fn encode(&self, word: &str, ids: &mut Vec<u32>) {
        let tokens = match self {
            Model::Merges(model) => model.tokenize(word),
            Model::WordPiece(model) => model.tokenize(word),
            Model::ScoredMerges(pieces) => return pieces.encode_by_merging(word, ids),
            Model::Unigram(pieces) => return pieces.encode_by_best_path(word, ids),
        };
        // These fail only for want of the unknown token, which was checked at load.
        ids.extend(tokens.into_iter().flatten().map(|token| token.id));
    }
}

fn by_text(pieces: Vec<String>) -> Vocab {
    pieces.into_iter().zip(0..).filter(|(piece, _)| !piece.is_empty()).collect()
}

fn bpe(vocab: Vocab, merges: Merges, options: Options) -> tokenizers::Result<BPE> {
    let mut builder = BPE::builder()
        .fuse_unk(options.fuse_unk == Some(true))
        .byte_fallback(options.byte_fallback == Some(true))
        .ignore_merges(options.ignore_merges == Some(true));
    if let Some(unknown) = options.unk_token.filter(|unknown| vocab.contains_key(unknown)) {
        builder = builder.unk_token(unknown);
    }
    let affixes = [options.continuing_subword_prefix, options.end_of_word_suffix];
    if affixes.iter().flatten().any(|affix| !affix.is_empty()) {
        return Err("BPE that marks the parts of a word is not supported".into());
    }
    // The library's builder panics where a merge is longer than every token.
    let longest = vocab.keys().map(String::len).max().unwrap_or(0);
    if merges.iter().any(|(left, right)| left.len() + right.len() > longest) {
        return Err("a merge makes a token that is not in the vocabulary".into());
    }
    builder.vocab_and_merges(vocab, merges).build()
}

fn word_piece(vocab: Vocab, options: Options) -> tokenizers::Result<WordPiece> {
    let unknown = options.unk_token.filter(|unknown| vocab.contains_key(unknown));
    WordPiece::builder()
        .unk_token(unknown.ok_or("it has no token for unknown words")?)
        .continuing_subword_prefix(options.continuing_subword_prefix.unwrap_or("##".into()))
        // The time for a word grows with the square of its length.
        .max_input_chars_per_word(options.max_input_chars_per_word.unwrap_or(100).min(1_000))
        .vocab(vocab)
        .build()
}
