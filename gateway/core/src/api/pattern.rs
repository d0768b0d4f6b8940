//! A fast path for parsing the chunks of a stream.
//!
//! Most chunks repeat the one before them but for one string, the token's text, and perhaps some
//! counts at the end. Comparing the repeated bytes is several times cheaper than scanning them.

use std::ops::Range;

use smallvec::SmallVec;

use super::estimate::TokenEstimate;
use super::reply::{Choice, Malformed, Repeat, Reply, TextField};
use crate::wire::json::{JsonError, Kind, Scanner};

/// Top-level members that tell the meter nothing new when they come again, and that merge to the same result.
const LABELS: [&[u8]; 7] =
    [b"id", b"object", b"created", b"model", b"system_fingerprint", b"service_tier", b"provider"];

const DELTA_TEXTS: [&str; 3] = ["content", "reasoning", "reasoning_content"];

const USUAL_PATTERN_BYTES: usize = 256;
const MAX_PATTERN_BYTES: usize = 1024;

/// Streams of tool calls or of alternating choices never repeat, so learning them is tried seldom.
const EAGER_TRIES: u32 = 3;
const RETRY_EVERY: u32 = 32;

/// Reads each chunk as [`Reply::read`] would.
#[derive(Default)]
pub struct ChunkReader {
    /// Always that of the chunk just before.
    pattern: Option<Pattern>,
    misses_in_a_row: u32,
}

struct Pattern {
    /// The chunk up to its last label, without its text.
    fixed: SmallVec<[u8; USUAL_PATTERN_BYTES]>,
    text_at: usize,
    field: TextField,
    choice: Choice,
}

impl ChunkReader {
    pub fn read<'a>(&mut self, json: &'a [u8]) -> Result<Reply<'a>, Malformed> {
        if let Some(reply) = self.pattern.as_ref().and_then(|pattern| pattern.apply(json)) {
            self.misses_in_a_row = 0;
            return Ok(reply);
        }
        self.pattern = None;
        let reply = Reply::read(json)?;
        if let [choice] = reply.choices[..]
            && choice.has_output()
        {
            self.misses_in_a_row = self.misses_in_a_row.wrapping_add(1);
            if self.misses_in_a_row <= EAGER_TRIES
                || self.misses_in_a_row.is_multiple_of(RETRY_EVERY)
            {
                self.pattern = Pattern::learn(json, choice).filter(|_| reply.error.is_none());
            }
        }
        Ok(reply)
    }
}

impl Pattern {
    fn apply<'a>(&self, json: &'a [u8]) -> Option<Reply<'a>> {
        let (before, after) = self.fixed.split_at(self.text_at);
        json.strip_prefix(before).filter(|rest| rest.starts_with(b"\""))?;
        let mut scanner = Scanner::for_reply(json).starting_at(before.len());
        let text = scanner.value().ok().filter(|text| text.is_truthy())?;
        json[scanner.position()..].strip_prefix(after)?;

        let choice = Choice {
            output: TokenEstimate::of_json(text.inner(), scanner.unicode_escapes()),
            ..self.choice
        };
        let repeat = Repeat { field: self.field, text, rest_at: scanner.position() + after.len() };
        Reply::read_rest(json, choice, repeat)
    }

    fn learn(json: &[u8], choice: Choice) -> Option<Pattern> {
        let mut survey = ChoiceShape { text: None, is_plain: true };
        let mut fixed_end = 0;
        let mut is_past_fixed = false;
        let scanned = Scanner::for_reply(json).object(|scanner, member| {
            if *member.name == *b"choices" {
                survey.is_plain &= !is_past_fixed;
                scanner.array(|scanner| survey.choice(scanner))?;
            } else {
                is_past_fixed |= !LABELS.contains(&&*member.name);
                scanner.skip()?;
            }
            if !is_past_fixed {
                fixed_end = scanner.position();
            }
            Ok::<_, JsonError>(())
        });
        let (field, text) = survey.text.filter(|_| scanned.is_ok() && survey.is_plain)?;
        let before = &json[..text.start];
        let after = &json[text.end..fixed_end];
        let is_short = before.len() + after.len() <= MAX_PATTERN_BYTES;
        let mut fixed = is_short.then(|| SmallVec::from_slice(before))?;
        fixed.extend_from_slice(after);
        Some(Pattern { fixed, text_at: text.start, field, choice })
    }
}

/// Whether a choice has one text and nothing else that would add to a reply if it came again.
struct ChoiceShape {
    text: Option<(TextField, Range<usize>)>,
    is_plain: bool,
}

impl ChoiceShape {
    fn choice(&mut self, scanner: &mut Scanner<'_>) -> Result<(), JsonError> {
        scanner.object(|scanner, member| match member.quoted_name.inner() {
            b"index" => scanner.skip(),
            b"text" => self.value(scanner, Some(TextField::Own)),
            b"delta" => scanner.object(|scanner, member| match member.quoted_name.inner() {
                b"role" => scanner.skip(),
                name => {
                    let known = DELTA_TEXTS.into_iter().find(|text| text.as_bytes() == name);
                    self.value(scanner, known.map(TextField::Delta))
                }
            }),
            _ => self.value(scanner, None),
        })
    }

    fn value(
        &mut self,
        scanner: &mut Scanner<'_>,
        field: Option<TextField>,
    ) -> Result<(), JsonError> {
        let value = scanner.value()?;
        match (value.kind(), field) {
            (Kind::Null, _) => {}
            (Kind::String, Some(_)) if !value.is_truthy() => {}
            (Kind::String, Some(field)) if self.text.is_none() => {
                self.text =
                    Some((field, scanner.position() - value.raw().len()..scanner.position()));
            }
            _ => self.is_plain = false,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::dialect::COMPATIBLE;
    use crate::api::endpoint::Route;
    use crate::api::reassemble::Reassembly;

    /// `$T` stands for a text and `$N` for a number. Each comes with whether it should be learnt.
    const SHAPES: [(&str, bool); 13] = [
        (
            r#"{"choices":[{"finish_reason":null,"index":0,"delta":{"content":$T}}],"id":"a","created":1}"#,
            true,
        ),
        (
            r#"{"choices":[{"index":1,"delta":{"content":$T}}],"created":1,"timings":{"predicted_n":$N}}"#,
            true,
        ),
        (
            r#"{"id":"a","choices":[{"delta":{"content":$T},"logprobs":null}],"usage":null,"obfuscation":$T}"#,
            true,
        ),
        (
            r#"{"id":"a","choices":[{"delta":{"role":"r","content":"","reasoning":$T}}],"usage":{"completion_tokens":$N}}"#,
            true,
        ),
        (r#"{"choices": [{"text": $T, "index": 0}], "error": $T }"#, true),
        (r#"{"choices":[{"delta":{"content":$T}}],"x":1,"choices":[]}"#, false),
        (r#"{"choices":[{"delta":{"content":$T},"token_ids":[7]}]}"#, false),
        (r#"{"choices":[{"delta":{"content":$T,"extra":"x"}}]}"#, false),
        (r#"{"choices":[{"delta":{"reasoning":"a","reasoning_content":"a"}}]}"#, false),
        (r#"{"choices":[{"delta":{"content":$T},"finish_reason":"stop"}]}"#, false),
        (r#"{"usage":{"completion_tokens":3},"choices":[{"delta":{"content":$T}}]}"#, false),
        (r#"{"object":"error","choices":[{"delta":{"content":$T}}]}"#, false),
        (r#"{"choices":[{"delta":{"tool_calls":[{"function":{"arguments":$T}}]}}]}"#, false),
    ];
    const TEXTS: [&str; 9] = [
        r#""a""#,
        r#"" word""#,
        r#""\n\"\u00e9""#,
        r#""""#,
        r#""""#,
        "null",
        r#"["a"]"#,
        r#""a","refusal":"b""#,
        r#""a"#,
    ];

    #[test]
    fn the_short_cut_changes_neither_a_reading_nor_a_reassembly() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut was_learnt = [false; SHAPES.len()];
        for _ in 0..3_000 {
            let mut reader = ChunkReader::default();
            let [mut short, mut long] = [(); 2].map(|()| Reassembly::new(Route::Chat, &COMPATIBLE));
            let mut shape = 0;
            for position in 0..12 {
                if position == 0 || random.u8(..6) == 0 {
                    shape = random.usize(..SHAPES.len());
                }
                let mut json = SHAPES[shape].0.replace("$N", &random.u8(..).to_string());
                while json.contains("$T") {
                    json = json.replacen("$T", TEXTS[random.usize(..TEXTS.len())], 1);
                }
                let json = json.as_bytes();
                let (quick, full) = (reader.read(json), Reply::read(json));
                assert_eq!(quick.is_ok(), full.is_ok());
                let (Ok(mut quick), Ok(full)) = (quick, full) else { continue };
                assert_eq!(short.add(json, &quick), long.add(json, &full));
                was_learnt[shape] |= quick.repeat.take().is_some();
                assert_eq!(format!("{quick:?}"), format!("{full:?}"));
            }
            assert_eq!(String::from_utf8(short.finish(None)), String::from_utf8(long.finish(None)));
        }
        assert_eq!(was_learnt, SHAPES.map(|(_, is_learnt)| is_learnt));
    }
}
