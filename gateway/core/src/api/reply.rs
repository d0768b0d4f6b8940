//! One pass over a chunk of a stream, or over a whole blocking reply.

use std::ops::Range;

use smallvec::SmallVec;

use super::counts::{Count, PhaseTimes, Timings, Usage};
use super::estimate::TokenEstimate;
use super::request::MAX_CHOICES;
use super::usage_details::BillingMembers;
use crate::wire::json::{JsonError, Kind, Member, Scanner, Value};

/// The finish reasons of a generation that the upstream gave up: OpenRouter's and Mistral's, vLLM's and
/// SGLang's, DeepSeek's, and Z.ai's.
const INTERRUPTIONS: [&[u8]; 6] = [
    b"error",
    b"abort",
    b"server_interrupted",
    b"aborted",
    b"insufficient_system_resource",
    b"network_error",
];

/// What the meter needs from one JSON document of an upstream.
#[derive(Debug, Default)]
pub struct Reply<'a> {
    pub choices: SmallVec<[Choice; 1]>,
    pub usage: Option<Usage>,
    pub timings: Option<Timings>,
    pub times: PhaseTimes,
    pub billing: BillingMembers<'a>,
    /// Whether `usage` stood inside a choice, and so counts that choice alone.
    pub is_usage_of_choice: bool,
    /// Whether the block or item that it begins is reasoning, which may run long and unseen.
    pub begins_reasoning: Option<bool>,
    /// Whether it reports prefill progress. llama.cpp fills such a chunk's timings with stale ones.
    pub is_progress: bool,
    /// Whether it ends its stream, as `[DONE]` does in chat.
    pub is_last: bool,
    /// Whether it has embeddings or rankings.
    pub has_results: bool,
    /// The upstream's account of a failure, in whatever shape it chose.
    pub error: Option<Value<'a>>,
    pub usage_member: Option<Range<usize>>,
    pub timings_member: Option<Range<usize>>,
    pub(super) repeat: Option<Repeat<'a>>,
}

/// All that is new in a chunk that repeats the one before it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Repeat<'a> {
    pub field: TextField,
    pub text: Value<'a>,
    /// Where the members begin that are not repeated.
    pub rest_at: usize,
}

/// Where in a choice the text stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TextField {
    /// `text`, as in completions.
    Own,
    Delta(&'static str),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    pub index: u32,
    /// Text, reasoning, refusal, audio and tool calls. Nothing for a role or an empty string.
    pub output: TokenEstimate,
    pub has_reasoning: bool,
    pub has_audio: bool,
    pub finished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("it is not valid JSON ({0})")]
    Json(#[from] JsonError),
    #[error("it has more than {MAX_CHOICES} choices, or a choice with an invalid index")]
    Choices,
    #[error("it has more fields or tool calls than can be put together")]
    TooManyParts,
    #[error("it goes on with a tool call's arguments after they were whole")]
    LateArguments,
}

impl<'a> Reply<'a> {
    pub fn read(json: &'a [u8]) -> Result<Reply<'a>, Malformed> {
        let mut reply = Reply::default();
        let mut is_an_error = false;
        let mut scanner = Scanner::for_reply(json);
        let whole = scanner.capture(|scanner| {
            if scanner.peek()? == Kind::Array {
                // SGLang and Text Embeddings Inference answer a rerank with a bare list.
                let ranks = scanner.value()?;
                reply.has_results = ranks.is_truthy();
                reply.usage = Usage::of_ranks(ranks);
                return Ok(());
            }
            scanner.object(|scanner, member| reply.read_member(scanner, &member, &mut is_an_error))
        })?;
        scanner.finish()?;
        if is_an_error {
            reply.error.get_or_insert(whole);
        }
        Ok(reply)
    }

    /// Reads the members that follow a repeated part. Anything unusual is left to [`Reply::read`].
    pub(super) fn read_rest(
        json: &'a [u8],
        choice: Choice,
        repeat: Repeat<'a>,
    ) -> Option<Reply<'a>> {
        let mut reply =
            Reply { choices: [choice].into(), repeat: Some(repeat), ..Reply::default() };
        let mut is_unusual = false;
        let mut scanner = Scanner::for_reply(json).starting_at(repeat.rest_at);
        let read = scanner.rest_of_object(|scanner, member| {
            is_unusual |= *member.name == *b"choices";
            reply.read_member(scanner, &member, &mut is_unusual)
        });
        (read.is_ok() && scanner.finish().is_ok() && !is_unusual).then_some(reply)
    }

    fn read_member(
        &mut self,
        scanner: &mut Scanner<'a>,
        member: &Member<'a>,
        is_an_error: &mut bool,
    ) -> Result<(), Malformed> {
        match &*member.name {
            b"choices" => scanner.if_array(|scanner| self.read_choice(scanner, is_an_error))?,
            b"model" => self.billing.model = Some(scanner.value()?),
            b"service_tier" => self.billing.service_tier = Some(scanner.value()?),
            b"usage" => {
                let mut usage = None;
                let whole = scanner.capture(|scanner| {
                    Usage::read(scanner, &mut self.times).map(|read| usage = read)
                })?;
                if usage.is_some() {
                    self.usage = usage;
                    self.billing.usage = Some(whole);
                    self.is_usage_of_choice = false;
                }
                self.usage_member = Some(member.start..scanner.position());
            }
            b"timings" => {
                self.timings = Timings::read(scanner)?;
                self.timings_member = Some(member.start..scanner.position());
            }
            b"metrics" => self.times.read(scanner)?,
            b"meta" => {
                let meta = scanner.value()?;
                self.usage = self.usage.or(Usage::of_cohere(meta));
                self.billing.usage.get_or_insert(meta);
            }
            // DeepInfra's rerank, and Ollama's own embeddings.
            b"input_tokens" | b"prompt_eval_count" => {
                self.usage = self.usage.or(Usage::of_input(Count::of(scanner.value()?)))
            }
            b"x_groq" => self.read_groq_extension(scanner)?,
            b"prompt_progress" => self.is_progress = !scanner.value()?.is_null(),
            b"data" | b"results" | b"scores" | b"embeddings" => {
                self.has_results |= scanner.value()?.is_truthy()
            }
            b"error" => self.note_error(scanner.value()?),
            b"object" => *is_an_error |= scanner.value()?.inner() == b"error",
            _ => scanner.skip()?,
        }
        Ok(())
    }

    pub fn has_output(&self) -> bool {
        self.choices.iter().any(Choice::has_output)
    }

    pub fn finishes_a_choice(&self) -> bool {
        self.choices.iter().any(|choice| choice.finished)
    }

    fn note_error(&mut self, error: Value<'a>) {
        if error.is_truthy() {
            self.error = Some(error);
        }
    }

    fn read_groq_extension(&mut self, scanner: &mut Scanner<'a>) -> Result<(), JsonError> {
        scanner.if_object(|scanner, member| {
            match &*member.name {
                b"usage" => self.usage = self.usage.or(Usage::read(scanner, &mut self.times)?),
                b"error" => self.note_error(scanner.value()?),
                _ => scanner.skip()?,
            }
            Ok(())
        })
    }

    fn read_choice(
        &mut self,
        scanner: &mut Scanner<'a>,
        failed: &mut bool,
    ) -> Result<(), Malformed> {
        let mut choice = Choice { index: self.choices.len() as u32, ..Choice::default() };
        scanner.object(|scanner, member| {
            match &*member.name {
                b"index" => choice.index = choice_index(scanner.value()?)?.unwrap_or(choice.index),
                b"delta" | b"message" => choice.read_message(scanner)?,
                b"text" => choice.output += estimate_output(scanner)?,
                b"finish_reason" => {
                    let reason = scanner.value()?;
                    choice.finished = reason.is_truthy();
                    *failed |= INTERRUPTIONS.contains(&reason.inner());
                }
                // Moonshot puts it here.
                b"usage" => {
                    let usage = Usage::read(scanner, &mut self.times)?;
                    if self.usage.is_none() && usage.is_some() {
                        self.usage = usage;
                        self.is_usage_of_choice = true;
                    }
                }
                b"error" => self.note_error(scanner.value()?),
                _ => scanner.skip()?,
            }
            Ok::<_, Malformed>(())
        })?;
        if self.choices.len() >= MAX_CHOICES as usize {
            return Err(Malformed::Choices);
        }
        self.choices.push(choice);
        Ok(())
    }
}

pub(super) fn choice_index(value: Value<'_>) -> Result<Option<u32>, Malformed> {
    match value.as_i64().and_then(|index| u32::try_from(index).ok()) {
        Some(index) if index < MAX_CHOICES => Ok(Some(index)),
        _ if value.is_null() => Ok(None),
        _ => Err(Malformed::Choices),
    }
}

impl Choice {
    pub fn has_output(&self) -> bool {
        self.output > TokenEstimate::NONE
    }

    fn read_message(&mut self, scanner: &mut Scanner<'_>) -> Result<(), JsonError> {
        let mut reasoning = TokenEstimate::NONE;
        scanner.if_object(|scanner, member| {
            match &*member.name {
                b"content" | b"refusal" | b"tool_calls" | b"function_call" => {
                    self.output += estimate_output(scanner)?;
                }
                // Some engines send the same text under two of these names.
                b"reasoning" | b"reasoning_content" | b"reasoning_details" => {
                    reasoning = reasoning.max(estimate_output(scanner)?);
                }
                b"audio" => {
                    let audio = estimate_output(scanner)?;
                    self.has_audio = audio > TokenEstimate::NONE;
                    self.output += audio;
                }
                _ => scanner.skip()?,
            }
            Ok::<_, JsonError>(())
        })?;
        self.has_reasoning = reasoning > TokenEstimate::NONE;
        self.output += reasoning;
        Ok(())
    }
}

/// Weighs generated text: a string, or the strings that hold it within parts and tool calls.
fn estimate_output(scanner: &mut Scanner<'_>) -> Result<TokenEstimate, JsonError> {
    let mut weight = TokenEstimate::NONE;
    match scanner.peek()? {
        Kind::String => {
            let escapes_before = scanner.unicode_escapes();
            let text = scanner.value()?.inner();
            weight = TokenEstimate::of_json(text, scanner.unicode_escapes() - escapes_before);
        }
        Kind::Array => {
            scanner.array(|scanner| estimate_output(scanner).map(|part| weight += part))?
        }
        Kind::Object => scanner.object(|scanner, member| {
            weight += match &*member.name {
                b"text" | b"thinking" | b"summary" | b"transcript" | b"function" | b"custom"
                | b"name" | b"arguments" | b"input" => estimate_output(scanner)?,
                // Output, though its length says nothing about tokens.
                b"id" | b"data" => TokenEstimate::of_tokens(scanner.value()?.is_truthy().into()),
                _ => scanner.skip().map(|()| TokenEstimate::NONE)?,
            };
            Ok::<_, JsonError>(())
        })?,
        Kind::Number | Kind::Bool | Kind::Null => scanner.skip()?,
    }
    Ok(weight)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delta(json: &str) -> Choice {
        Reply::read(format!(r#"{{"choices":[{{"delta":{json}}}]}}"#).as_bytes()).unwrap().choices[0]
    }

    #[test]
    fn only_real_output_is_output() {
        let output = [
            r#"{"content":" "}"#,
            r#"{"reasoning":"hm"}"#,
            r#"{"reasoning_content":"hm"}"#,
            r#"{"refusal":"no"}"#,
            r#"{"content":[{"type":"text","text":"a"}]}"#,
            r#"{"tool_calls":[{"index":0,"id":"c1"}]}"#,
            r#"{"tool_calls":[{"index":0,"function":{"arguments":"{"}}]}"#,
            r#"{"audio":{"data":"AAAA"}}"#,
        ];
        let not_output = [
            "null",
            "{}",
            r#"{"role":"assistant","content":""}"#,
            r#"{"content":null,"reasoning":"","refusal":null,"tool_calls":[]}"#,
            r#"{"content":[{"type":"text","text":""}]}"#,
            r#"{"tool_calls":[{"index":0,"type":"function","function":{"arguments":""}}]}"#,
        ];
        for json in output.iter() {
            assert!(delta(json).has_output(), "{json}");
        }
        for json in not_output.iter() {
            assert!(!delta(json).has_output(), "{json}");
        }
    }

    #[test]
    fn reasoning_under_both_names_is_weighed_once() {
        let both = delta(r#"{"reasoning":"let me see","reasoning_content":"let me see"}"#);
        assert_eq!(both, delta(r#"{"reasoning":"let me see"}"#));
    }

    #[test]
    fn every_shape_of_error_is_seen() {
        let errors = [
            r#"{"error":{"message":"busy"}}"#,
            r#"{"error":"busy"}"#,
            r#"{"object":"error","message":"busy"}"#,
            r#"{"choices":[],"x_groq":{"error":"over capacity"}}"#,
            r#"{"choices":[{"delta":{},"finish_reason":"error"}]}"#,
            r#"{"choices":[{"delta":{},"finish_reason":"abort"}]}"#,
            r#"{"choices":[{"delta":{},"finish_reason":"server_interrupted"}]}"#,
            r#"{"choices":[{"message":{},"finish_reason":"insufficient_system_resource"}]}"#,
        ];
        for json in errors {
            assert!(Reply::read(json.as_bytes()).unwrap().error.is_some(), "{json}");
        }
        assert!(Reply::read(br#"{"error":null,"choices":[]}"#).unwrap().error.is_none());
    }

    #[test]
    fn an_input_count_is_found_wherever_it_stands() {
        let replies = [
            r#"{"choices":[{"delta":{},"usage":{"prompt_tokens":24,"completion_tokens":4}}]}"#,
            r#"{"usage":{"prompt_tokens":24},"choices":[{"usage":{"prompt_tokens":1}}]}"#,
            r#"{"data":[1],"usage":{"input_tokens":24}}"#,
            r#"{"data":[1],"usage":{"prompt_tokens":24,"input_tokens":0}}"#,
            r#"{"results":[1],"meta":{"tokens":{"input_tokens":24}}}"#,
            r#"{"results":[1],"meta":{"billed_units":{"input_tokens":24,"search_units":1}}}"#,
            r#"{"scores":[1],"input_tokens":24}"#,
            r#"[{"meta_info":{"prompt_tokens":12}},{"meta_info":{"prompt_tokens":12}}]"#,
        ];
        for json in replies {
            let usage = Reply::read(json.as_bytes()).unwrap().usage;
            assert_eq!(usage.map(|usage| usage.prompt), Some(Count::Valid(24)), "{json}");
        }
        let half_counted = br#"[{"meta_info":{"prompt_tokens":12}},{"score":1}]"#;
        assert_eq!(Reply::read(half_counted).unwrap().usage, None);
    }

    #[test]
    fn a_choice_index_is_bounded() {
        for index in ["-1", "1024", "4294967296", "\"0\""] {
            let json = format!(r#"{{"choices":[{{"index":{index}}}]}}"#);
            assert_eq!(Reply::read(json.as_bytes()).err(), Some(Malformed::Choices));
        }
    }
}
