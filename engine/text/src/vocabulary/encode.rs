//! The tokens of each kind of input: a chat's prompt, a raw prompt, a gap to fill, and an encoder's texts.

use super::{Vocabulary, unescaped};
use crate::tokenizer::Position;

/// Tokenising takes hundreds of bytes for each byte, so a longer text is first counted in such pieces.
const COUNTED_AT_ONCE: usize = 64 << 10;

/// Counting stops at this many times the limit.
const COUNTED_UP_TO: usize = 16;

/// Some tokenisers drop white space or make one token of any unknown run. So that their memory is
/// bounded too, a long text counts as at least a token for this many bytes.
const MAX_BYTES_PER_TOKEN: usize = 256;

/// A text has at least this many tokens, which is too many.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLong(pub usize);

impl Vocabulary {
    /// Tokenises what a template has made of escaped texts. As with the other prompts, `most` only
    /// bounds the work: a result may be a little longer.
    pub fn encode_rendered(&self, rendered: &str, most: usize) -> Result<Vec<u32>, TooLong> {
        bounded(rendered, most, |text| self.encode_with_controls(text, unescaped))
    }

    /// Tokenises a prompt whose writer is its own template, and so may spell control tokens.
    pub fn encode_raw(&self, prompt: &str, most: usize) -> Result<Vec<u32>, TooLong> {
        let ids = self.encode_unframed(prompt, most)?;
        let start = &self.framing.start;
        Ok(if ids.starts_with(start) { ids } else { [&start[..], &ids].concat() })
    }

    /// The prompt for the text between two others. `None` if the model has no tokens for that.
    pub fn encode_infill(
        &self,
        prefix: &str,
        suffix: &str,
        most: usize,
    ) -> Option<Result<Vec<u32>, TooLong>> {
        let tokens = self.infill?;
        let encode = |text| bounded(text, most, |text| self.encode_plain(text));
        Some(encode(prefix).and_then(|prefix| {
            let start = &self.framing.start[..];
            Ok([
                start,
                &[tokens.prefix],
                &prefix,
                &[tokens.suffix],
                &encode(suffix)?,
                &[tokens.middle],
            ]
            .concat())
        }))
    }

    /// An encoder's input, within the tokeniser's own special tokens, and of `most` tokens at most.
    /// As in Transformers, the text may spell control tokens.
    pub fn encode_input(&self, text: &str, most: usize) -> Result<Vec<u32>, TooLong> {
        let lowered = self.lower_cases_inputs.then(|| text.to_lowercase());
        let ids = self.encode_unframed(lowered.as_deref().unwrap_or(text), most)?;
        within([&self.framing.start[..], &ids, &self.framing.end].concat(), most)
    }

    /// A cross-encoder's input, and the index at which its segment 1 starts. That is the input's
    /// length if the tokeniser has only one segment. The query is from [`Self::encode_unframed`], since it
    /// serves many documents.
    pub fn encode_pair(
        &self,
        query: &[u32],
        document: &str,
        most: usize,
    ) -> Result<(Vec<u32>, usize), TooLong> {
        let pair = &self.framing.pair;
        let document = self.encode_unframed(document, most)?;
        let ids =
            within([&pair.start[..], query, &pair.between, &document, &pair.end].concat(), most)?;
        let second =
            pair.second_segment.map_or(ids.len(), |count| pair.start.len() + query.len() + count);
        Ok((ids, second))
    }

    /// Tokens that spell the text and nothing more. None of them is a control token.
    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        self.tokenizer.encode(text, Position::Continuation, &mut ids);
        ids
    }

    /// The tokens with which the model would write a text: plain ones, and markers.
    pub fn encode_reply(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        let mut done = 0;
        for found in self.controls.find_iter(text) {
            if self.markers.contains(&self.control_id(&found)) {
                ids.extend(self.encode_plain(&text[done..found.start()]));
                ids.push(self.control_id(&found));
                done = found.end();
            }
        }
        ids.extend(self.encode_plain(&text[done..]));
        ids
    }

    /// Tokenises a text that may spell control tokens, and puts nothing around it.
    pub fn encode_unframed(&self, text: &str, most: usize) -> Result<Vec<u32>, TooLong> {
        bounded(text, most, |text| self.encode_with_controls(text, str::to_owned))
    }

    /// `restore` undoes the escaping of the text between control tokens.
    fn encode_with_controls(&self, text: &str, restore: fn(&str) -> String) -> Vec<u32> {
        let mut position = Position::Start;
        let mut ids = Vec::new();
        let mut rest = text;
        while let Some(found) = self.controls.find(rest) {
            let id = self.control_id(&found);
            let token = &self.added[&id];
            let (before, after) = (&rest[..found.start()], &rest[found.end()..]);
            let before = if token.lstrip { before.trim_end() } else { before };
            self.tokenizer.encode(&restore(before), position, &mut ids);
            ids.push(id);
            position = Position::AfterControl;
            rest = if token.rstrip { after.trim_start() } else { after };
        }
        self.tokenizer.encode(&restore(rest), position, &mut ids);
        ids
    }
}

/// Encodes a text, unless counting it in pieces shows that it has more than `most` tokens.
fn bounded(
    text: &str,
    most: usize,
    encode: impl Fn(&str) -> Vec<u32>,
) -> Result<Vec<u32>, TooLong> {
    let mut rest = if text.len() > 2 * COUNTED_AT_ONCE { text } else { "" };
    let mut counted = 0;
    while !rest.is_empty() && counted <= most.saturating_mul(COUNTED_UP_TO) {
        let (piece, after) = rest.split_at(rest.floor_char_boundary(COUNTED_AT_ONCE));
        rest = after;
        // A cut may make many tokens of one, such as a control token.
        counted += encode(piece).len().saturating_sub(32).max(piece.len() / MAX_BYTES_PER_TOKEN);
    }
    if counted > most { Err(TooLong(counted)) } else { Ok(encode(text)) }
}

fn within(ids: Vec<u32>, most: usize) -> Result<Vec<u32>, TooLong> {
    if ids.len() > most { Err(TooLong(ids.len())) } else { Ok(ids) }
}
