//! OpenAI's Responses, as an upstream speaks it.

mod accumulate;
pub mod continuation;
pub mod kept;
mod progress;

use std::ops::Range;

pub(super) use self::accumulate::ResponseAccumulator;
pub use self::progress::ResponseProgress;
use super::counts::{Count, Timings, Usage};
use super::estimate::TokenEstimate;
use super::reply::{Choice, Malformed, Reply};
use super::sealed;
use super::usage_details::{BillingMembers, OutputItems};
use crate::wire::json::{JsonError, Scanner, Value};

/// Reads an event, or a whole response.
pub(super) fn read(json: &[u8]) -> Result<Reply<'_>, Malformed> {
    let whole = Value::object_in(json)?;
    let [kind, delta, item, response, timings, error, output] =
        whole.pick(["type", "delta", "item", "response", "timings", "error", "output"]);
    let mut reply = Reply::default();
    let mut choice = Choice::default();
    match kind.inner() {
        _ if error.is_truthy() => reply.error = Some(whole),
        b"error" | b"response.failed" | b"response.cancelled" => reply.error = Some(whole),
        b"response.completed" | b"response.incomplete" => {
            let [status, counts] = response.pick(["status", "usage"]);
            // vLLM ends a generation that it gave up with this event too.
            reply.error = matches!(status.inner(), b"failed" | b"cancelled").then_some(whole);
            choice.finished = true;
            reply.is_last = true;
            reply.usage = usage(counts);
            reply.billing = billing_members(response);
        }
        b"response.created" => reply.billing = billing_members(response),
        b"response.output_item.done" => reply.billing.items = Some(OutputItems::OneMore(item)),
        b"response.output_item.added" => {
            let [kind, name] = item.pick(["type", "name"]);
            reply.begins_reasoning = Some(matches!(kind.inner(), b"reasoning" | b"compaction"));
            choice.output = TokenEstimate::of_value(name);
        }
        // Output, though its length says nothing about tokens.
        b"response.audio.delta" => choice.output = TokenEstimate::ONE_TOKEN,
        kind if kind.ends_with(b".delta") && delta.is_truthy() => {
            choice.output = TokenEstimate::of_value(delta);
            choice.has_reasoning = kind.starts_with(b"response.reasoning");
        }
        b"" if !output.is_null() => {
            let [status, counts] = whole.pick(["status", "usage"]);
            choice.finished =
                status.is_null() || matches!(status.inner(), b"completed" | b"incomplete");
            choice.output =
                output.items().map(estimate_item).fold(TokenEstimate::NONE, |sum, more| sum + more);
            reply.usage = usage(counts);
            reply.billing = billing_members(whole);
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

/// Where the reasoning items lie that the upstream would refuse, each with one of its commas.
///
/// Such reasoning items are another upstream's, from earlier in the same conversation. None takes what Tacho has
/// sealed, and one that `signs` takes only its own.
pub(super) fn foreign_reasoning(
    body: &[u8],
    input_at: usize,
    signs: bool,
) -> Result<Vec<Range<usize>>, JsonError> {
    let is_foreign = |item: Value<'_>| {
        let [kind, content, encrypted] = item.pick(["type", "content", "encrypted_content"]);
        let is_unsigned = (content.is_truthy() && !encrypted.is_truthy())
            || sealed::is_from_an_engine(encrypted.inner());
        kind.inner() == b"reasoning"
            && (sealed::is_ours(encrypted.inner()) || (signs && is_unsigned))
    };
    let mut items = Vec::new();
    Scanner::for_reply(body).starting_at(input_at).if_array(|scanner| {
        let item = scanner.value()?;
        items.push((scanner.position() - item.raw().len()..scanner.position(), is_foreign(item)));
        Ok::<_, JsonError>(())
    })?;
    let Some(first_kept) = items.iter().position(|(_, is_foreign)| !is_foreign) else {
        return Ok(Vec::new());
    };
    let leading = items[0].0.start..items[first_kept].0.start;
    let later = items[first_kept..].windows(2).filter(|pair| pair[1].1);
    let later = later.map(|pair| pair[0].0.end..pair[1].0.end);
    Ok(std::iter::once(leading).filter(|range| !range.is_empty()).chain(later).collect())
}

fn billing_members(response: Value<'_>) -> BillingMembers<'_> {
    let [model, service_tier, usage, output] =
        response.pick(["model", "service_tier", "usage", "output"]).map(Some);
    BillingMembers { model, service_tier, usage, items: output.map(OutputItems::All) }
}

fn estimate_item(item: Value<'_>) -> TokenEstimate {
    let [content, name, arguments, input] = item.pick(["content", "name", "arguments", "input"]);
    let texts = content.items().flat_map(|part| part.pick(["text", "refusal"]));
    texts
        .chain([name, arguments, input])
        .map(TokenEstimate::of_value)
        .fold(TokenEstimate::NONE, |sum, more| sum + more)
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
