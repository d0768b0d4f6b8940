//! Turns tokens' bytes into text as they come, and ends it at a stop string.

use std::sync::Arc;

pub struct Detokenizer {
    stops: Arc<[String]>,
    /// The start of a character whose other bytes are in tokens yet to come.
    unfinished: Vec<u8>,
    /// Text that may turn out to be the start of a stop string.
    held: String,
}

impl Detokenizer {
    pub fn new(stops: Arc<[String]>) -> Detokenizer {
        Detokenizer { stops, unfinished: Vec::new(), held: String::new() }
    }

    /// The text that is now certain, and whether a stop string has ended it.
    pub fn push(&mut self, bytes: &[u8]) -> (String, bool) {
        let mut all = std::mem::take(&mut self.unfinished);
        all.extend(bytes);
        let mut chunks = all.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.held += chunk.valid();
            match std::str::from_utf8(chunk.invalid()).map_err(|error| error.error_len()) {
                Ok(_) => {}
                Err(None) if chunks.peek().is_none() => self.unfinished = chunk.invalid().into(),
                Err(_) => self.held.push(char::REPLACEMENT_CHARACTER),
            }
        }
        // The one that ends first, so that it makes no difference where tokens are cut.
        let found = self
            .stops
            .iter()
            .filter_map(|stop| self.held.find(&**stop).map(|at| (at + stop.len(), at)));
        if let Some((_, at)) = found.min() {
            self.unfinished.clear();
            return (std::mem::take(&mut self.held)[..at].into(), true);
        }
        let certain = self.stops.iter().map(|stop| partial_match_start(&self.held, stop)).min();
        (self.held.drain(..certain.unwrap_or(self.held.len())).collect(), false)
    }

    /// What was held back. A character that the limit on tokens cut in two is left out.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Where the end of `text` could be the start of `marker`; otherwise its length.
pub(super) fn partial_match_start(text: &str, marker: &str) -> usize {
    let mut starts = text.len().saturating_sub(marker.len())..text.len();
    starts
        .find(|&at| text.get(at..).is_some_and(|end| marker.starts_with(end)))
        .unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8], stops: &[&str], step: usize) -> (String, bool) {
        let (mut detokenizer, mut all) =
            (Detokenizer::new(stops.iter().map(|stop| stop.to_string()).collect()), String::new());
        for piece in bytes.chunks(step) {
            let (text, is_stopped) = detokenizer.push(piece);
            all += &text;
            if is_stopped {
                return (all + &detokenizer.finish(), true);
            }
        }
        (all + &detokenizer.finish(), false)
    }

    #[test]
    fn the_text_is_the_same_wherever_its_tokens_are_cut() {
        let cases: [(&[u8], &[&str], &str, bool); 7] = [
            ("a🙂日本".as_bytes(), &[], "a🙂日本", false),
            (b"one ENEND two", &["END"], "one EN", true),
            (b"held at the EN", &["END"], "held at the EN", false),
            ("x日本語".as_bytes(), &["本語", "zzz"], "x日", true),
            (b"abcd", &["abcd", "bc"], "a", true),
            (b"a\xf0\x9fb\xffc", &[], "a\u{fffd}b\u{fffd}c", false),
            (b"cut \xf0\x9f\x99", &[], "cut ", false),
        ];
        for (bytes, stops, text, is_stopped) in cases {
            for step in 1..=bytes.len() {
                assert_eq!(read(bytes, stops, step), (text.into(), is_stopped));
            }
        }
    }
}
