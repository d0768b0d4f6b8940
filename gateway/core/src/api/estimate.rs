//! Token estimates, for when an engine has given no count.
//!
//! Each class of byte has a weight. Prose comes to about four letters a token, while many
//! tokenisers spend a token on every digit, so one ratio for all bytes would make numbers cheap.

use std::ops::{Add, AddAssign, Sub};

use multiversion::multiversion;

use crate::wire::json::Value;

/// What an image, a sound or a file stands for, whatever its size in bytes.
pub const TOKENS_PER_ATTACHMENT: u64 = 2_000;

/// About how many bytes of prose make a token.
pub const BYTES_PER_TOKEN: u64 = 4;

const TOKEN: u64 = 16;
const LETTER: u64 = 4;
const SPACE: u64 = 2;
const DIGIT: u64 = 16;
const PUNCTUATION: u64 = 11;
const NON_ASCII_BYTE: u64 = 8;

const LANES: usize = 32;

/// By how much `\u65e5` typically outweighs the three bytes that it stands for.
const UNICODE_ESCAPE_EXCESS: u64 = 36;

/// What a request's body tells of how long its prompt can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PromptSize {
    pub estimated_tokens: u64,
    /// The bytes that may become text in the prompt.
    pub text_bytes: u64,
    pub images: u64,
    /// How many context windows the input can fill. `None` for embeddings and reranking, which take any number of texts.
    pub contexts: Option<u64>,
    /// Whether the provider adds what the body cannot tell the size of: a file, a sound, stored state or a search.
    pub is_open_ended: bool,
    pub declares_hosted_tools: bool,
}

impl PromptSize {
    /// A translation leaves out the hosted tools that a request only declares. Otherwise the provider may run them.
    pub fn as_sent(self, is_translated: bool) -> PromptSize {
        let may_run_tools = self.declares_hosted_tools && !is_translated;
        PromptSize { is_open_ended: self.is_open_ended || may_run_tools, ..self }
    }
}

/// An amount of text in sixteenths of a token, so that short pieces add up without rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TokenEstimate(u64);

impl TokenEstimate {
    pub const NONE: TokenEstimate = TokenEstimate(0);
    pub const ONE_TOKEN: TokenEstimate = TokenEstimate(TOKEN);

    pub fn of_tokens(tokens: u64) -> TokenEstimate {
        TokenEstimate(tokens.saturating_mul(TOKEN))
    }

    pub fn of_text(text: &[u8]) -> TokenEstimate {
        let (rows, rest) = text.as_chunks::<LANES>();
        let of_rows = if rows.is_empty() { 0 } else { estimate_rows(rows) };
        let mut counts = Counts::<1>::NONE;
        for &byte in rest {
            counts.add(0, byte);
        }
        TokenEstimate(of_rows + counts.estimate_tokens(rest.len()))
    }

    /// The weight of JSON text in which `unicode_escapes` characters are written as `\uXXXX`.
    pub fn of_json(text: &[u8], unicode_escapes: usize) -> TokenEstimate {
        TokenEstimate::of_text(text).allowing_for(unicode_escapes)
    }

    /// The estimate of what stands between a value's quotes or brackets.
    pub fn of_value(value: Value<'_>) -> TokenEstimate {
        TokenEstimate::of_json(
            value.inner(),
            memchr::memmem::find_iter(value.inner(), br"\u").count(),
        )
    }

    /// Takes off what that many `\uXXXX` escapes weigh beyond the characters that they stand for.
    pub fn allowing_for(self, unicode_escapes: usize) -> TokenEstimate {
        let floor = TokenEstimate(unicode_escapes as u64 * TOKEN);
        (self - TokenEstimate(unicode_escapes as u64 * UNICODE_ESCAPE_EXCESS)).max(floor)
    }

    pub fn tokens(self) -> u64 {
        self.0.div_ceil(TOKEN)
    }
}

/// The bytes of each class that each lane has seen, of 255 at most. The rest are punctuation.
struct Counts<const N: usize> {
    letters: [u8; N],
    spaces: [u8; N],
    digits: [u8; N],
    non_ascii: [u8; N],
}

impl<const N: usize> Counts<N> {
    const NONE: Self =
        Counts { letters: [0; N], spaces: [0; N], digits: [0; N], non_ascii: [0; N] };

    #[inline(always)]
    fn add(&mut self, lane: usize, byte: u8) {
        self.letters[lane] += u8::from((byte | 0x20).wrapping_sub(b'a') < 26);
        self.spaces[lane] += u8::from(byte <= b' ');
        self.digits[lane] += u8::from(byte.wrapping_sub(b'0') < 10);
        self.non_ascii[lane] += byte >> 7;
    }

    #[inline(always)]
    fn estimate_tokens(self, bytes: usize) -> u64 {
        let sum = |lanes: [u8; N]| u64::from(lanes.into_iter().map(u16::from).sum::<u16>());
        let letters = sum(self.letters);
        let spaces = sum(self.spaces);
        let digits = sum(self.digits);
        let non_ascii = sum(self.non_ascii);
        let punctuation = bytes as u64 - letters - spaces - digits - non_ascii;
        letters * LETTER
            + spaces * SPACE
            + digits * DIGIT
            + non_ascii * NON_ASCII_BYTE
            + punctuation * PUNCTUATION
    }
}

/// Each lane counts for itself, so the compiler does it with vectors.
#[multiversion(targets("x86_64+avx2"))]
fn estimate_rows(rows: &[[u8; LANES]]) -> u64 {
    let mut weight = 0;
    for rows in rows.chunks(u8::MAX.into()) {
        let mut counts = Counts::<LANES>::NONE;
        for row in rows {
            for (lane, &byte) in row.iter().enumerate() {
                counts.add(lane, byte);
            }
        }
        weight += counts.estimate_tokens(rows.len() * LANES);
    }
    weight
}

impl Add for TokenEstimate {
    type Output = TokenEstimate;

    fn add(self, other: TokenEstimate) -> TokenEstimate {
        TokenEstimate(self.0.saturating_add(other.0))
    }
}

impl AddAssign for TokenEstimate {
    fn add_assign(&mut self, other: TokenEstimate) {
        *self = *self + other;
    }
}

impl Sub for TokenEstimate {
    type Output = TokenEstimate;

    fn sub(self, other: TokenEstimate) -> TokenEstimate {
        TokenEstimate(self.0.saturating_sub(other.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(text: &str) -> u64 {
        TokenEstimate::of_text(text.as_bytes()).tokens()
    }

    #[test]
    fn each_class_of_byte_has_its_documented_weight() {
        assert_eq!(tokens(&"aZ".repeat(800)), 400);
        assert_eq!(tokens(&" ".repeat(1600)), 200);
        assert_eq!(tokens(&"09".repeat(800)), 1600);
        assert_eq!(tokens(&"{@[`".repeat(400)), 1100);
        assert_eq!(tokens(&"é".repeat(800)), 800);
    }

    #[test]
    fn a_text_of_any_length_weighs_as_much_as_its_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in [0, 31, 32, 33, 8_159, 8_160, 8_161, 8_192, 30_000] {
            let text = (0..length).map(|_| random.u8(..)).collect::<Vec<_>>();
            let of_bytes =
                text.chunks(1).map(TokenEstimate::of_text).fold(TokenEstimate::NONE, Add::add);
            assert_eq!(TokenEstimate::of_text(&text), of_bytes, "{length}");
        }
        assert_eq!(tokens(&"7".repeat(30_000)), 30_000);
    }

    #[test]
    fn escaped_text_weighs_about_as_much_as_plain_text() {
        let escaped =
            TokenEstimate::of_json(r"\u65e5\u672c\u8a9e".repeat(100).as_bytes(), 300).tokens();
        let plain = tokens(&"日本語".repeat(100));
        assert!(escaped.abs_diff(plain) < plain / 5, "{escaped} against {plain}");
    }
}
