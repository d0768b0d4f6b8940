//! Fill-in-the-middle in Mistral's form and in llama.cpp's. Both become a completion with a `suffix`.

use serde_json::{Map, Value as Json, json};

use super::reply::Turn;
use super::{Draft, note_ignored};
use crate::api::endpoint::Route;
use crate::api::error::Code;
use crate::api::node::{Members, Result};
use crate::api::write::string;
use crate::meter::receipt::Receipt;

const STANDARD: [&str; 9] = [
    "stream",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "n",
    "user",
];

/// What llama.cpp would put in members that the conversion of its reply does not carry.
const UNANSWERED: [&str; 4] =
    ["n_probs", "post_sampling_probs", "return_tokens", "return_progress"];

const MAX_RESPONSE_FIELDS: usize = 64;

pub(super) fn from_mistral(mut fields: Members<'_>, draft: &mut Draft) -> Result<Route> {
    draft.body.add("prompt", string(fields.text("prompt")?));
    draft.body.add("suffix", string(fields.text_or("suffix", "")?));
    draft.body.add_some("seed", fields.take("random_seed"));
    set_cap(&mut fields, &["max_tokens"], draft);
    draft.copy(&mut fields, &STANDARD);
    if let Some(least) = fields.take("min_tokens") {
        draft.add_engine_field("min_tokens".into(), least);
    }
    draft.ignore_all(fields);
    draft.origin.is_fim = true;
    Ok(Route::Completions)
}

pub(super) fn from_infill(mut fields: Members<'_>, draft: &mut Draft) -> Result<Route> {
    // llama.cpp puts `prompt` straight after the prefix.
    let (prefix, line) = (fields.text("input_prefix")?, fields.text_or("prompt", "")?);
    draft.body.add("prompt", string(format_args!("{prefix}{line}")));
    draft.origin.infill_prompt_bytes =
        serde_json::from_str::<String>(&string(line)).map_or(0, |line| line.len());
    draft.body.add("suffix", string(fields.text("input_suffix")?));
    set_cap(&mut fields, &["n_predict", "max_tokens"], draft);
    draft.copy(&mut fields, &STANDARD);
    if let Some(names) = fields.take("response_fields") {
        let names =
            names.items()?.take(MAX_RESPONSE_FIELDS).map(|name| name.text().map(str::to_owned));
        draft.origin.response_fields =
            Some(names.collect::<Result<Vec<_>>>()?).filter(|names| !names.is_empty());
    }
    for (name, value) in fields.into_rest() {
        match name.as_str() {
            "suffix" => {
                return Err(value.error(Code::InvalidValue, "is 'input_suffix' on this route"));
            }
            name if UNANSWERED.contains(&name) => note_ignored(&mut draft.origin.ignored, name),
            _ => draft.add_engine_field(name, value),
        }
    }
    draft.origin.is_fim = true;
    Ok(Route::Completions)
}

/// These APIs have no default cap, and OpenAI's completions have one of 16 unless it is null. A negative cap is none.
pub(super) fn set_cap(fields: &mut Members<'_>, names: &[&str], draft: &mut Draft) {
    let given = names.iter().filter_map(|name| fields.take(name)).reduce(|first, _| first);
    let cap = given.filter(|cap| cap.value.as_f64().is_none_or(|tokens| tokens >= 0.0));
    draft.body.add("max_tokens", cap.map_or("null".into(), |cap| cap.to_string()));
}

/// Mistral answers in the form of a chat. `receipt` is given for the last chunk and for a whole reply.
pub(super) fn to_mistral(turn: &Turn, is_chunk: bool, receipt: Option<&Receipt>) -> Json {
    let (object, place) =
        if is_chunk { ("chat.completion.chunk", "delta") } else { ("chat.completion", "message") };
    let finish_reason = receipt.map(|_| if turn.is_cut() { "length" } else { "stop" });
    let choice = json!({"index": 0, place: {"role": "assistant", "content": turn.text}, "finish_reason": finish_reason});
    let created = turn.created.unix_us() / 1_000_000;
    let mut reply = json!({"id": turn.id, "object": object, "created": created, "model": turn.model, "choices": [choice]});
    if let Some(Receipt { tokens, .. }) = receipt {
        let [input, output] = [tokens.input, tokens.output].map(Option::unwrap_or_default);
        reply["usage"] = json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
    }
    reply
}

pub(super) fn to_infill(turn: &Turn, receipt: Option<&Receipt>, wanted: Option<&[String]>) -> Json {
    let mut reply = json!({"index": 0, "content": turn.text, "stop": receipt.is_some()});
    let Some(receipt) = receipt else { return reply };
    let [input, cached, output] =
        [receipt.tokens.input, receipt.tokens.cached_input, receipt.tokens.output]
            .map(Option::unwrap_or_default);
    let mut timings = json!({"cache_n": cached});
    let phases = [
        ("prompt", input.saturating_sub(cached), receipt.prefill_ms()),
        ("predicted", output, receipt.decode_ms()),
    ];
    for (phase, tokens, ms) in phases {
        timings[format!("{phase}_n")] = tokens.into();
        if let Some(ms) = ms.filter(|&ms| ms > 0.0 && tokens > 0) {
            timings[format!("{phase}_ms")] = ms.into();
            timings[format!("{phase}_per_token_ms")] = (ms / tokens as f64).into();
            timings[format!("{phase}_per_second")] = (tokens as f64 * 1_000.0 / ms).into();
        }
    }
    for (name, value) in [
        ("model", json!(turn.model)),
        ("tokens_predicted", json!(output)),
        ("tokens_evaluated", json!(input)),
        ("tokens_cached", json!(input + output)),
        ("stop_type", json!(if turn.is_cut() { "limit" } else { "eos" })),
        ("stopping_word", json!("")),
        ("truncated", json!(false)),
        ("timings", timings),
    ] {
        reply[name] = value;
    }
    for (name, value) in turn.engine_ending.as_object().into_iter().flatten() {
        reply[name] = value.clone();
    }
    let pick = |path: &String| Some((path.clone(), reply.pointer(&format!("/{path}"))?.clone()));
    match wanted {
        Some(paths) => paths.iter().filter_map(pick).collect::<Map<_, _>>().into(),
        None => reply,
    }
}
