//! SentencePiece's two algorithms, which choose tokens by their scores.
//!
//! The `tokenizers` crate has no BPE by scores, and its Unigram keeps a hash table for every byte of
//! every token, which for a multilingual vocabulary outweighs a small encoder.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::spelling::fallback_byte;

/// Unigram scores an unknown character this far below the least likely token.
const UNKNOWN_PENALTY: f64 = 10.0;

/// Unigram looks no further ahead than this, in bytes. SentencePiece's tokens have up to 16 characters.
const MAX_PIECE_BYTES: usize = 256;

pub(super) struct Scores {
    /// By id.
    pub each: Vec<f64>,
    pub unknown: Option<u32>,
    /// Whether a character that is no token is written as tokens such as `<0xE6>`.
    pub byte_fallback: bool,
}

pub(super) struct ScoredPieces {
    ids: HashMap<Box<str>, u32>,
    scores: Vec<f64>,
    byte_ids: HashMap<u8, u32>,
    unknown: Option<u32>,
    unknown_score: f64,
    longest: usize,
}

/// Two neighbours that together are a token. The greatest is the one to join first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    score: i64,
    start: Reverse<usize>,
    middle: usize,
    end: usize,
}

/// The best way to write a text up to some byte, by its last token.
#[derive(Clone, Copy)]
struct PathEnd {
    score: f64,
    start: usize,
    id: Option<u32>,
}

impl ScoredPieces {
    pub fn new(pieces: Vec<String>, scores: Scores) -> Result<ScoredPieces, &'static str> {
        let Scores { each: scores, unknown, byte_fallback } = scores;
        let count = pieces.len();
        let mut ids = HashMap::with_capacity(count);
        let mut byte_ids = HashMap::new();
        for (piece, id) in pieces.into_iter().zip(0..).filter(|(piece, _)| !piece.is_empty()) {
            if !scores.get(id as usize).is_some_and(|score| score.is_finite()) {
                return Err("a token has no score");
            }
            match fallback_byte(&piece).filter(|_| byte_fallback) {
                Some(byte) => byte_ids.insert(byte, id),
                None => ids.insert(piece.into_boxed_str(), id),
            };
        }
        let unknown = unknown.filter(|id| (*id as usize) < count);
        if unknown.is_none() && byte_ids.len() < 256 {
            return Err("it has no token for unknown characters");
        }
        let unknown_score = scores.iter().copied().fold(0.0, f64::min) - UNKNOWN_PENALTY;
        let longest = ids.keys().map(|piece| piece.len()).max().unwrap_or(0).min(MAX_PIECE_BYTES);
        Ok(ScoredPieces { ids, scores, byte_ids, unknown, unknown_score, longest })
    }

    /// Starts from characters, and keeps joining the neighbours that make the highest-scoring token,
    /// the leftmost of equals first.
    pub fn encode_by_merging(&self, text: &str, ids: &mut Vec<u32>) {
        // For the symbol that starts at a byte: where it ends, and where the one before it starts.
        let mut ends = vec![None; text.len() + 1];
        let mut starts_before = vec![None; text.len() + 1];
        for (start, letter) in text.char_indices() {
            ends[start] = Some(start + letter.len_utf8());
            starts_before[start + letter.len_utf8()] = Some(start);
        }
        let candidate = |ends: &[Option<usize>], start: usize| {
            let middle = ends[start]?;
            let end = ends[middle]?;
            let score = ordered(self.scores[*self.ids.get(&text[start..end])? as usize]);
            Some(Candidate { score, start: Reverse(start), middle, end })
        };
        let mut queue: BinaryHeap<_> =
            (0..text.len()).filter_map(|at| candidate(&ends, at)).collect();
        while let Some(Candidate { start: Reverse(start), middle, end, .. }) = queue.pop() {
            // Either part may have been joined to something else since.
            if ends[start] == Some(middle) && ends[middle] == Some(end) {
                ends[start] = Some(end);
                ends[middle] = None;
                starts_before[end] = Some(start);
                queue.extend(candidate(&ends, start));
                queue.extend(starts_before[start].and_then(|before| candidate(&ends, before)));
            }
        }
        let symbols =
            ends.iter().enumerate().filter_map(|(start, end)| Some(&text[start..(*end)?]));
        self.append(symbols.map(|symbol| (symbol, self.ids.get(symbol).copied())), ids);
    }

    /// Finds the tokens whose scores have the highest sum, by Viterbi's algorithm.
    pub fn encode_by_best_path(&self, text: &str, ids: &mut Vec<u32>) {
        let mut best: Vec<Option<PathEnd>> = vec![None; text.len() + 1];
        for (start, letter) in text.char_indices() {
            let so_far = best[start].map_or(0.0, |path| path.score);
            let letter_end = start + letter.len_utf8();
            let last_end = (start + self.longest).clamp(letter_end, text.len());
            for (end, best) in (letter_end..).zip(&mut best[letter_end..=last_end]) {
                let id = text.get(start..end).and_then(|piece| self.ids.get(piece)).copied();
                let score = match id {
                    Some(id) => so_far + self.scores[id as usize],
                    None if end == letter_end => so_far + self.unknown_score,
                    None => continue,
                };
                if best.is_none_or(|path| score > path.score) {
                    *best = Some(PathEnd { score, start, id });
                }
            }
        }
        let mut backwards = Vec::new();
        let mut end = text.len();
        while let Some(PathEnd { start, id, .. }) = best[end] {
            backwards.push((&text[start..end], id));
            end = start;
        }
        self.append(backwards.into_iter().rev(), ids);
    }

    /// A symbol that is no token becomes its bytes, or else a run of such becomes one unknown token.
    fn append<'a>(
        &self,
        symbols: impl Iterator<Item = (&'a str, Option<u32>)>,
        ids: &mut Vec<u32>,
    ) {
        let first = ids.len();
        for (symbol, id) in symbols {
            let bytes = symbol.bytes().map(|byte| self.byte_ids.get(&byte));
            if let Some(id) = id {
                ids.push(id);
            } else if bytes.clone().all(|id| id.is_some()) {
                ids.extend(bytes.flatten());
            } else if ids[first..].last() != self.unknown.as_ref() {
                ids.extend(self.unknown);
            }
        }
    }
}

/// An integer that sorts as the number does.
fn ordered(number: f64) -> i64 {
    number.abs().to_bits().cast_signed() * if number < 0.0 { -1 } else { 1 }
}
