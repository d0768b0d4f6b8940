//! Anthropic's Messages, as an upstream speaks it.

mod accumulate;

pub use self::accumulate::MessageAccumulator;
use super::counts::{Count, Usage};
use super::estimate::TokenEstimate;
use super::reply::{Choice, Malformed, Reply};
use super::sealed;
use super::usage_details::OutputItems;
use crate::wire::json::{JsonError, Scanner, Value};

/// Reads events, or a whole message. Counts come in parts, so it remembers those of the input.
#[derive(Default)]
pub struct MessageReader {
    uncached: Count,
    cached: Count,
    written: Count,
}

impl MessageReader {
    pub fn read<'a>(&mut self, json: &'a [u8]) -> Result<Reply<'a>, Malformed> {
        let whole = Value::object_in(json)?;
        let [kind, delta, block, content, usage, message, error, stop_reason, model] =
            whole.pick([
                "type",
                "delta",
                "content_block",
                "content",
                "usage",
                "message",
                "error",
                "stop_reason",
                "model",
            ]);
        let mut reply = Reply::default();
        reply.billing.usage = Some(usage).filter(|usage| !usage.is_null());
        let mut choice = Choice::default();
        match kind.inner() {
            _ if kind.inner() == b"error" || error.is_truthy() => reply.error = Some(whole),
            // This event's count of output is a placeholder.
            b"message_start" => {
                let [usage, model] = message.pick(["usage", "model"]);
                reply.billing.usage = Some(usage);
                reply.billing.model = Some(model);
                let usage = self.usage(usage);
                reply.usage = usage.map(|usage| Usage { completion: Count::Absent, ..usage });
            }
            b"content_block_start" => {
                let kind = block.get("type").inner();
                reply.begins_reasoning = Some(kind.ends_with(b"thinking") || kind == b"compaction");
                reply.billing.items = Some(OutputItems::OneMore(block));
                reply.billing.model = (kind == b"fallback").then(|| block.get("to").get("model"));
                note_output(&mut choice, block);
            }
            b"content_block_delta" => note_output(&mut choice, delta),
            b"message_delta" => {
                choice.finished = delta.get("stop_reason").is_truthy();
                reply.usage = self.usage(usage);
            }
            b"message_stop" => reply.is_last = true,
            b"message" => {
                for block in content.items() {
                    note_output(&mut choice, block);
                }
                choice.finished = stop_reason.is_truthy();
                reply.billing.model = Some(model);
                reply.usage = self.usage(usage);
            }
            _ => {}
        }
        reply.choices.extend((choice != Choice::default()).then_some(choice));
        Ok(reply)
    }

    /// `input_tokens` leaves out both what was read from the cache and what was written to it.
    fn usage(&mut self, usage: Value<'_>) -> Option<Usage> {
        let [input, cached, written, output, details, iterations] = usage.pick([
            "input_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "output_tokens",
            "output_tokens_details",
            "iterations",
        ]);
        for (count, value) in
            [(&mut self.uncached, input), (&mut self.cached, cached), (&mut self.written, written)]
        {
            count.update(Count::of(value));
        }
        let or_none = |count: Count| if count == Count::Absent { Some(0) } else { count.valid() };
        let billed = |count: Count, name| with_iterations(count, iterations, name);
        let uncached = billed(self.uncached, "input_tokens");
        let cached = billed(self.cached, "cache_read_input_tokens");
        let written = billed(self.written, "cache_creation_input_tokens");
        let sum = || Some(uncached.valid()? + or_none(cached)? + or_none(written)?);
        (!usage.is_null()).then(|| Usage {
            prompt: sum().map_or(Count::Invalid, Count::from),
            completion: billed(Count::of(output), "output_tokens"),
            total: Count::Absent,
            cached,
            cache_write: written,
            reasoning: Count::of(details.get("thinking_tokens")),
        })
    }
}

/// A count with all that `usage.iterations` adds to it.
///
/// The top-level count leaves out compactions and an advisor's turns. It has the answer's own turns, but after
/// a fallback it may lack those of the model that declined.
fn with_iterations(top_level: Count, iterations: Value<'_>, name: &str) -> Count {
    if !iterations.is_truthy() || top_level == Count::Invalid {
        return top_level;
    }
    let mut of_answer = 0;
    let mut apart = 0;
    for iteration in iterations.items() {
        let [kind, count] = iteration.pick(["type", name]);
        let is_answer = matches!(kind.inner(), b"message" | b"fallback_message");
        let sum = if is_answer { &mut of_answer } else { &mut apart };
        *sum += Count::of(count).valid().unwrap_or(0);
    }
    Count::from(of_answer.max(top_level.valid().unwrap_or(0)) + apart)
}

/// Notes the output in a block, or in a delta to one.
fn note_output(choice: &mut Choice, block: Value<'_>) {
    let [text, thinking, arguments, name, input] =
        block.pick(["text", "thinking", "partial_json", "name", "input"]);
    choice.has_reasoning |= thinking.is_truthy();
    for part in
        [text, thinking, arguments, name, input].into_iter().filter(|value| value.is_truthy())
    {
        choice.output += TokenEstimate::of_value(part);
    }
}

/// A part of a body, and what takes its place.
type Splice = (std::ops::Range<usize>, Vec<u8>);

/// The request's thinking blocks that the upstream would refuse, each with what should stand in its place.
///
/// Thinking blocks without a signature are another upstream's, from earlier in the same conversation. None takes
/// Tacho's own signatures, and one that `signs` takes only its own.
pub(super) fn unsigned_thinking(
    body: &[u8],
    messages_at: usize,
    signs: bool,
) -> Result<Vec<Splice>, JsonError> {
    let is_unsigned = |block: &Value<'_>| {
        let [kind, signature, data] = block.pick(["type", "signature", "data"]);
        match kind.inner() {
            b"thinking" if sealed::is_ours(signature.inner()) => true,
            b"thinking" => {
                signs && (!signature.is_truthy() || sealed::is_from_an_engine(signature.inner()))
            }
            b"redacted_thinking" => sealed::is_ours(data.inner()),
            _ => false,
        }
    };
    let mut scanner = Scanner::for_reply(body).starting_at(messages_at);
    let mut edits = Vec::new();
    scanner.if_array(|scanner| {
        scanner.if_object(|scanner, member| {
            let content = scanner.value()?;
            if *member.name == *b"content" && content.items().any(|block| is_unsigned(&block)) {
                let mut kept = content
                    .items()
                    .filter(|block| !is_unsigned(block))
                    .map(Value::raw)
                    .collect::<Vec<_>>();
                // A turn may not be empty.
                kept.extend(kept.is_empty().then_some(r#"{"type":"text","text":"…"}"#.as_bytes()));
                let end = scanner.position();
                edits.push((end - content.raw().len() + 1..end - 1, kept.join(&b',')));
            }
            Ok::<_, JsonError>(())
        })
    })?;
    Ok(edits)
}
