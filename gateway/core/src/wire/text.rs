//! Bytes as text. Byte order marks are handled here and nowhere else.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

/// Text that was saved as UTF-8, or as UTF-16 with a byte order mark. Invalid bytes become U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(bytes).0
}

/// Like [`decode`], but invalid bytes are an error, which holds the text before them.
pub fn decode_strictly(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    match UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (text, ..) => {
            Err(text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().into())
        }
    }
}

/// UTF-8 without its byte order mark, for a parser that takes bytes.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    match Encoding::for_bom(bytes) {
        Some((encoding, length)) if encoding == UTF_8 => &bytes[length..],
        _ => bytes,
    }
}

/// Whether a byte may come before the first character that means anything: white space, or part of UTF-8's mark.
pub fn is_padding(byte: u8) -> bool {
    byte.is_ascii_whitespace() || "\u{feff}".as_bytes().contains(&byte)
}

/// A line without the white space around it. Files that were joined have a mark in the middle, and zeros fill a
/// file that was truncated under its writer, so those go too.
pub fn trim(line: &str) -> &str {
    line.trim_matches(|letter: char| letter.is_whitespace() || matches!(letter, '\0' | '\u{feff}'))
}

/// [`decode`] for bytes that come in pieces.
pub struct Decoder(encoding_rs::Decoder);

impl Default for Decoder {
    fn default() -> Decoder {
        Decoder(UTF_8.new_decoder())
    }
}

impl Decoder {
    /// A character that `bytes` end in the middle of comes with the next piece.
    pub fn decode(&mut self, bytes: &[u8]) -> String {
        let mut text =
            String::with_capacity(self.0.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        let _ = self.0.decode_to_string(bytes, &mut text, false);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_reads_the_same_in_any_pieces() {
        let text = "naïve 日本🙂\n";
        let marked = format!("\u{feff}{text}");
        let saved: [Vec<u8>; 4] = [
            text.into(),
            marked.clone().into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ];
        for bytes in saved {
            assert_eq!(decode_strictly(&bytes).unwrap(), text);
            for size in 1..6 {
                let mut decoder = Decoder::default();
                let pieces = bytes.chunks(size).map(|piece| decoder.decode(piece));
                assert_eq!(pieces.collect::<String>(), text);
            }
        }
    }

    #[test]
    fn invalid_bytes_are_replaced_or_located() {
        assert_eq!(decode(b"caf\xe9!"), "caf\u{fffd}!");
        assert_eq!(decode_strictly(b"caf\xe9!").unwrap_err(), "caf");
    }
}
