//! The bytes that each token stands for.

use super::{SPACE_MARK, TokenizerSpec};

/// How a tokeniser's file writes its tokens.
pub(crate) enum Notation {
    /// Each byte is one printable letter, as in GPT-2.
    ByteLevel,
    /// UTF-8 with a mark for a space, and `<0xE6>` for a single byte.
    SentencePiece,
    /// A token starts a word unless it has this prefix.
    WordPiece(String),
}

pub(crate) struct Spellings {
    bytes: Vec<u8>,
    /// Where each token's bytes start, and then where the last one's end.
    bounds: Vec<usize>,
}

impl Spellings {
    pub fn of(spec: &TokenizerSpec) -> Spellings {
        let mut bytes = Vec::new();
        let mut bounds = vec![0];
        for (piece, id) in spec.pieces.iter().zip(0..) {
            match (spec.added.get(&id), &spec.notation) {
                (Some(token), Notation::SentencePiece) if !token.special => {
                    bytes.extend(token.content.replace(SPACE_MARK, " ").bytes());
                }
                (Some(token), _) => bytes.extend(token.content.bytes()),
                (None, _) if piece.is_empty() => {}
                (None, Notation::ByteLevel) => bytes.extend(piece.chars().map(byte_of)),
                (None, Notation::SentencePiece) => match fallback_byte(piece) {
                    Some(byte) => bytes.push(byte),
                    None => bytes.extend(piece.replace(SPACE_MARK, " ").bytes()),
                },
                (None, Notation::WordPiece(prefix)) => match piece.strip_prefix(prefix) {
                    Some(rest) => bytes.extend(rest.bytes()),
                    None => bytes.extend(" ".bytes().chain(piece.bytes())),
                },
            }
            bounds.push(bytes.len());
        }
        Spellings { bytes, bounds }
    }

    pub fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn get(&self, id: u32) -> &[u8] {
        &self.bytes[self.bounds[id as usize]..self.bounds[id as usize + 1]]
    }
}

/// The byte that a token such as `<0xE6>` stands for.
pub(super) fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Byte-level BPE writes a byte that does not print as a letter from U+0100 on, in order.
fn byte_of(letter: char) -> u8 {
    match u32::from(letter) {
        shown @ ..0x100 => shown as u8,
        moved @ 0x100..=0x120 => (moved - 0x100) as u8,
        moved @ 0x121..=0x142 => (moved - 0x121 + 0x7f) as u8,
        _ => 0xad,
    }
}
