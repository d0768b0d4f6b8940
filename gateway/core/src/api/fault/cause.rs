//! Classifies an upstream's error by its cause. The phrases that are matched here are all in lower case.

use super::Fault;
use crate::api::dialect::Dialect;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cause {
    /// The request is at fault, and would fail anywhere.
    Client,
    /// The operator's key, credit, permission or model name.
    Account,
    RateLimit,
    #[default]
    Engine,
    /// The prompt alone does not fit the context.
    Overflow,
    /// The prompt and the output cap together do not fit the context.
    NoRoomForCap,
    /// The output cap is above what the model can generate.
    CapTooLarge,
}

/// Error codes and types that mean the account, whatever the status.
const ACCOUNT_NAMES: [&str; 11] = [
    "insufficient_quota",
    "billing_error",
    "billing_hard_limit_reached",
    "billing_not_active",
    "invalid_api_key",
    "account_deactivated",
    "organization_restricted",
    "model_not_found",
    "model_decommissioned",
    "deploymentnotfound",
    "invalid_model",
];

/// How providers begin a 400 or a 429 about the account. Only the start counts, since a message may
/// go on to quote the request, and a tenant must not be able to get an upstream ejected.
const ACCOUNT_OPENINGS: [&str; 12] = [
    "credit balance is too low",
    "insufficient balance",
    "insufficient credits",
    "api key not valid",
    "api key expired",
    "incorrect api key",
    "organization has been disabled",
    "you have reached your specified",
    "model not exist",
    "invalid model",
    "provided model identifier is invalid",
    "user location is not supported",
];

/// A 403 or a 404 that is about something in the request.
const REQUEST_NOT_SERVED: [&str; 12] = [
    "flagged",
    "moderation",
    "content policy",
    "previous response",
    "previous_response",
    "item with id",
    "response with id",
    "file not found",
    "no such file",
    "container",
    "no endpoints found that",
    "no allowed providers",
];

/// Wordings that mean a long prompt under any status.
const PLAIN_OVERFLOW: [&str; 9] = [
    "prompt is too long",
    "input is too long",
    "available context size",
    "larger than the max context size",
    "is too large to process",
    "exceeds the context length",
    "exceeds the maximum allowed length",
    "exceeds the maximum number of tokens allowed",
    "is longer than the model's context length",
];

/// Wordings that mean a long prompt in a refusal. In a 500 they may mean a cache that others have filled.
const OVERFLOW_IN_A_REFUSAL: [&str; 19] = [
    "context length",
    "context size",
    "context window",
    "context limit",
    "maximum model length",
    "maximum allowed length",
    "maximum prompt length",
    "maximum input length",
    "prompt too long",
    "input too long",
    "too many input tokens",
    "too many tokens",
    "input tokens exceed",
    "`inputs` must have less than",
    "`inputs` tokens + `max_new_tokens`",
    "while limit is",
    "reduce the length of the messages",
    "exceeded model token limit",
    "range of input length",
];

const CAP_NAMES: [&str; 8] = [
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "maxoutputtokens",
    "maximum tokens you requested",
    "completion tokens",
    "output tokens and",
];

/// How an overflow says that it counted the output too.
const OUTPUT_SHARES: [&str; 3] = ["for the completion", "in the completion", "in the output"];

const EXCESSES: [&str; 10] = [
    "too large",
    "at most",
    "less than",
    "exceed",
    "maximum",
    "range",
    "limit",
    "between 1 and",
    " > ",
    "<=",
];

/// Other fields that a cap is checked against. These refusals mean that it is too small.
const LOWER_BOUNDS: [&str; 6] =
    ["min_tokens", "min_new_tokens", "minimum", "thinking", "budget", "reasoning"];

pub(super) fn classify(fault: &Fault, dialect: &Dialect) -> Cause {
    let is_named = |names: &[&str]| names.iter().any(|name| fault.is_named(name));
    let status = fault.status.map(u16::from);
    let is_refusal = matches!(status, Some(400..500));
    let is_overflow = is_named(&["context_length_exceeded", "exceed_context_size_error"])
        || fault.mentions(&PLAIN_OVERFLOW)
        || (is_refusal && fault.mentions(&OVERFLOW_IN_A_REFUSAL));
    match status {
        _ if is_named(&ACCOUNT_NAMES) || is_about_the_account(&fault.text) => Cause::Account,
        Some(403 | 404) if fault.mentions(&REQUEST_NOT_SERVED) => Cause::Client,
        Some(401..=404 | 407) => Cause::Account,
        Some(429) => Cause::RateLimit,
        Some(408) => Cause::Engine,
        _ if is_overflow && counts_the_cap(fault) => Cause::NoRoomForCap,
        _ if is_overflow => Cause::Overflow,
        _ if is_refusal && is_cap_too_large(fault) => Cause::CapTooLarge,
        _ if is_refusal => Cause::Client,
        None | Some(500 | 501) if fault.mentions(dialect.input_errors) => Cause::Client,
        _ => Cause::Engine,
    }
}

/// Whether an overflow is worded so that the prompt alone is surely too long.
pub(super) fn is_about_the_prompt_alone(fault: &Fault) -> bool {
    // A wording that names the cap's share is an `Overflow` only if its numbers say so.
    fault.mentions(&PLAIN_OVERFLOW) || fault.mentions(&CAP_NAMES) || fault.mentions(&OUTPUT_SHARES)
}

fn is_about_the_account(text: &str) -> bool {
    let rest = ["your ", "the ", "this "].iter().find_map(|article| text.strip_prefix(article));
    ACCOUNT_OPENINGS.iter().any(|opening| rest.unwrap_or(text).starts_with(opening))
}

/// Some wordings name the cap's share even when the prompt alone is too long, so their numbers decide.
fn counts_the_cap(fault: &Fault) -> bool {
    if !fault.mentions(&CAP_NAMES) && !fault.mentions(&OUTPUT_SHARES) {
        return false;
    }
    let number_before = |words: &str| {
        let start = fault.text.split_once(words)?.0;
        start.rsplit(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok()
    };
    let prompt_marks = [
        " in the messages",
        " in your prompt",
        " of text input",
        " tokens from the input",
        " input tokens",
    ];
    let prompt = prompt_marks.into_iter().find_map(number_before);
    let context = fault.number_after("context length is ");
    prompt.zip(context).is_none_or(|(prompt, context)| prompt < context)
}

fn is_cap_too_large(fault: &Fault) -> bool {
    fault.mentions(&CAP_NAMES) && fault.mentions(&EXCESSES) && !fault.mentions(&LOWER_BOUNDS)
}
