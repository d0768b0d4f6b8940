//! The special tokens that a tokeniser puts around a text, or around a pair of texts.

use tokenizers::{Encoding, PostProcessor, PostProcessorWrapper, Token};

/// Ids that no vocabulary has, which stand for the texts while a post-processor is examined.
const FIRST: u32 = u32::MAX - 1;
const SECOND: u32 = u32::MAX;

/// One text is framed as `start`, the text, `end`.
#[derive(Default)]
pub(crate) struct Framing {
    pub start: Vec<u32>,
    pub end: Vec<u32>,
    pub pair: PairFraming,
}

/// Two are framed as `start`, the first, `between`, the second, `end`.
#[derive(Default)]
pub(crate) struct PairFraming {
    pub start: Vec<u32>,
    pub between: Vec<u32>,
    pub end: Vec<u32>,
    /// How many tokens of `between` are still in segment 0. `None` if the whole pair is.
    pub second_segment: Option<usize>,
}

impl Framing {
    /// Learns it by having the post-processor frame texts of one token.
    pub(super) fn of(processor: &PostProcessorWrapper) -> tokenizers::Result<Framing> {
        let text = |id, segment| {
            Encoding::from_tokens(vec![Token::new(id, String::new(), (0, 0))], segment)
        };
        let single = processor.process(text(FIRST, 0), None, true)?;
        let pair = processor.process(text(FIRST, 0), Some(text(SECOND, 1)), true)?;
        let unsupported = "its post-processor does not keep the texts in order";
        let (start, end) = around(single.get_ids(), FIRST).ok_or(unsupported)?;
        let (pair_start, rest) = around(pair.get_ids(), FIRST).ok_or(unsupported)?;
        let (between, pair_end) = around(&rest, SECOND).ok_or(unsupported)?;
        let mut segments = pair.get_type_ids().iter().skip(pair_start.len() + 1);
        let second_segment = segments.position(|segment| *segment == 1);
        let second_segment = second_segment.map(|count| count.min(between.len()));
        let pair = PairFraming { start: pair_start, between, end: pair_end, second_segment };
        Ok(Framing { start, end, pair })
    }

    pub fn ids(&self) -> impl Iterator<Item = &u32> {
        let PairFraming { start, between, end, .. } = &self.pair;
        [&self.start, &self.end, start, between, end].into_iter().flatten()
    }
}

fn around(ids: &[u32], text: u32) -> Option<(Vec<u32>, Vec<u32>)> {
    let at = ids.iter().position(|id| *id == text)?;
    Some((ids[..at].into(), ids[at + 1..].into()))
}
