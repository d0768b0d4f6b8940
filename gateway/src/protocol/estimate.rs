//! Token estimates, for when an engine has given no count.
//!
//! Each class of byte has a weight. Prose comes to about four letters a token, while many
//! tokenisers spend a token on every digit, so one ratio for all bytes would make numbers cheap.

use std::ops::{Add, AddAssign, Sub};

use super::json::Value;

/// What an image, a sound or a file stands for, whatever its size in bytes.
pub const TOKENS_PER_ATTACHMENT: u64 = 2_000;

const TOKEN: u64 = 16;
const LETTER: u64 = 4;
const SPACE: u64 = 2;
const DIGIT: u64 = 16;
const PUNCTUATION: u64 = 11;
const NON_ASCII_BYTE: u64 = 8;

/// By how much `\u65e5` typically outweighs the three bytes that it stands for.
const UNICODE_ESCAPE_EXCESS: u64 = 36;

/// An amount of text in sixteenths of a token, so that short pieces add up without rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weight(u64);

impl Weight {
    pub const NONE: Weight = Weight(0);
    pub const ONE_TOKEN: Weight = Weight(TOKEN);

    pub fn of_tokens(tokens: u64) -> Weight {
        Weight(tokens.saturating_mul(TOKEN))
    }

    pub fn of_text(text: &[u8]) -> Weight {
        // Counting in blocks whose counts fit a byte lets the compiler use vector instructions.
        let weigh_block = |block: &[u8]| {
            let (mut letters, mut spaces, mut digits, mut non_ascii) = (0u8, 0u8, 0u8, 0u8);
            for &byte in block {
                letters = letters.wrapping_add(u8::from((byte | 0x20).wrapping_sub(b'a') < 26));
                spaces = spaces.wrapping_add(u8::from(byte <= b' '));
                digits = digits.wrapping_add(u8::from(byte.wrapping_sub(b'0') < 10));
                non_ascii = non_ascii.wrapping_add(byte >> 7);
            }
            let punctuation = block.len() as u8 - letters - spaces - digits - non_ascii;
            u64::from(letters) * LETTER
                + u64::from(spaces) * SPACE
                + u64::from(digits) * DIGIT
                + u64::from(non_ascii) * NON_ASCII_BYTE
                + u64::from(punctuation) * PUNCTUATION
        };
        Weight(text.chunks(224).map(weigh_block).sum())
    }

    /// The weight of JSON text in which `unicode_escapes` characters are written as `\uXXXX`.
    pub fn of_json(text: &[u8], unicode_escapes: usize) -> Weight {
        Weight::of_text(text).allowing_for(unicode_escapes)
    }

    /// Of what stands between a value's quotes or brackets.
    pub fn of_value(value: Value<'_>) -> Weight {
        Weight::of_json(value.inner(), memchr::memmem::find_iter(value.inner(), br"\u").count())
    }

    /// Takes off what that many `\uXXXX` escapes weigh beyond the characters that they stand for.
    pub fn allowing_for(self, unicode_escapes: usize) -> Weight {
        let floor = Weight(unicode_escapes as u64 * TOKEN);
        (self - Weight(unicode_escapes as u64 * UNICODE_ESCAPE_EXCESS)).max(floor)
    }

    pub fn tokens(self) -> u64 {
        self.0.div_ceil(TOKEN)
    }
}

impl Add for Weight {
    type Output = Weight;

    fn add(self, other: Weight) -> Weight {
        Weight(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Weight) {
        *self = *self + other;
    }
}

impl Sub for Weight {
    type Output = Weight;

    fn sub(self, other: Weight) -> Weight {
        Weight(self.0.saturating_sub(other.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(text: &str) -> u64 {
        Weight::of_text(text.as_bytes()).tokens()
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
    fn escaped_text_weighs_about_as_much_as_plain_text() {
        let escaped = Weight::of_json(r"\u65e5\u672c\u8a9e".repeat(100).as_bytes(), 300).tokens();
        let plain = tokens(&"日本語".repeat(100));
        assert!(escaped.abs_diff(plain) < plain / 5, "{escaped} against {plain}");
    }
}
