//! OpenAI's Responses, as an upstream speaks it.

use super::counts::{Count, Timings, Usage};
use super::estimate::Weight;
use super::json::{Scanner, Value};
use super::reply::{Choice, Malformed, Reply};

/// Reads an event, or a whole response.
pub(super) fn read(json: &[u8]) -> Result<Reply<'_>, Malformed> {
    let whole = Value::object_in(json)?;
    let [kind, delta, item, response, timings, error, output] =
        whole.pick(["type", "delta", "item", "response", "timings", "error", "output"]);
    let (mut reply, mut choice) = (Reply::default(), Choice::default());
    match kind.inner() {
        _ if error.is_truthy() => reply.error = Some(whole),
        b"error" | b"response.failed" | b"response.cancelled" => reply.error = Some(whole),
        b"response.completed" | b"response.incomplete" => {
            (choice.finished, reply.is_last, reply.usage) =
                (true, true, usage(response.get("usage")));
        }
        b"response.output_item.added" => choice.output = Weight::of_value(item.get("name")),
        // Output, though its length says nothing about tokens.
        b"response.audio.delta" => choice.output = Weight::ONE_TOKEN,
        kind if kind.ends_with(b".delta") && delta.is_truthy() => {
            choice.output = Weight::of_value(delta);
            choice.has_reasoning = kind.starts_with(b"response.reasoning");
        }
        b"" if !output.is_null() => {
            let [status, counts] = whole.pick(["status", "usage"]);
            choice.finished =
                status.is_null() || matches!(status.inner(), b"completed" | b"incomplete");
            choice.output =
                output.items().map(weigh_item).fold(Weight::NONE, |sum, more| sum + more);
            reply.usage = usage(counts);
            reply.error = (!choice.finished).then_some(whole);
        }
        _ => {}
    }
    if reply.is_last {
        reply.timings = Timings::read(&mut Scanner::for_reply(timings.raw()))?;
    }
    reply.choices.extend((choice != Choice::default()).then_some(choice));
    Ok(reply)
}

/// The whole response, if this is the event that ends a stream.
pub(super) fn whole_in(json: &[u8]) -> Option<&[u8]> {
    let [kind, response] = Value::object_in(json).ok()?.pick(["type", "response"]);
    matches!(kind.inner(), b"response.completed" | b"response.incomplete").then(|| response.raw())
}

fn weigh_item(item: Value<'_>) -> Weight {
    let [content, name, arguments, input] = item.pick(["content", "name", "arguments", "input"]);
    let texts = content.items().flat_map(|part| part.pick(["text", "refusal"]));
    texts
        .chain([name, arguments, input])
        .map(Weight::of_value)
        .fold(Weight::NONE, |sum, more| sum + more)
}

fn usage(usage: Value<'_>) -> Option<Usage> {
    let [input, output, total, of_input, of_output] = usage.pick([
        "input_tokens",
        "output_tokens",
        "total_tokens",
        "input_tokens_details",
        "output_tokens_details",
    ]);
    let [cached, cache_write] =
        of_input.pick(["cached_tokens", "cache_write_tokens"]).map(Count::of);
    (!usage.is_null()).then(|| Usage {
        prompt: Count::of(input),
        completion: Count::of(output),
        total: Count::of(total),
        cached,
        cache_write,
        reasoning: Count::of(of_output.get("reasoning_tokens")),
    })
}
