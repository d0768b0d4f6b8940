//! The fields that say how tokens are chosen.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::Value;

use crate::checkpoint::Defaults;
use crate::schedule::Sampling;
use crate::service::error::{Refusal, Result};
use crate::service::fields::Fields;
use crate::text::Vocabulary;

const MAX_BIAS: f64 = 100.0;

pub(super) fn take(
    fields: &mut Fields,
    defaults: &Defaults,
    vocabulary: &Vocabulary,
) -> Result<Sampling> {
    let bias = logit_bias(fields, vocabulary)?;
    let top_k = fields.within("top_k", -1..=i64::MAX)?.or(defaults.top_k).unwrap_or(0);
    let penalty_window = fields.within("repeat_last_n", -1..=i64::MAX)?;
    let mut number = |name, range: RangeInclusive<f32>, advised: Option<f32>, usual| {
        let advised = advised.filter(|advised| range.contains(advised));
        Ok(fields.within(name, range)?.or(advised).unwrap_or(usual))
    };
    let usual = Sampling::default();
    let mut sampling = Sampling {
        temperature: number("temperature", 0.0..=100.0, defaults.temperature, usual.temperature)?,
        top_k: top_k.try_into().unwrap_or(0),
        top_p: number("top_p", 0.0..=1.0, defaults.top_p, usual.top_p)?,
        min_p: number("min_p", 0.0..=1.0, defaults.min_p, usual.min_p)?,
        presence_penalty: number("presence_penalty", -2.0..=2.0, None, usual.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, None, usual.frequency_penalty)?,
        repetition_penalty: number(
            "repetition_penalty",
            0.01..=10.0,
            defaults.repetition_penalty,
            usual.repetition_penalty,
        )?,
        bias,
    };
    let penalties = |sampling: &Sampling| {
        [sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty]
    };
    match penalty_window {
        Some(0) => {
            sampling.repetition_penalty = usual.repetition_penalty;
            sampling.presence_penalty = usual.presence_penalty;
            sampling.frequency_penalty = usual.frequency_penalty;
        }
        Some(1..) if penalties(&sampling) != penalties(&usual) => {
            let problem =
                "must be -1 or 0 where there is a penalty, since penalties here count every token";
            return Err(Refusal::unsupported("repeat_last_n", problem));
        }
        _ => {}
    }
    Ok(sampling)
}

/// OpenAI's map from ids to biases, or llama.cpp's list of pairs, in which a text stands for each of its
/// tokens and `false` for the lowest bias.
fn logit_bias(fields: &mut Fields, vocabulary: &Vocabulary) -> Result<Vec<(u32, f32)>> {
    let size = vocabulary.size();
    let id = |id: u64| (id < size as u64).then(|| vec![id as u32]);
    let pair = |pair: &Value| {
        let [token, bias] = &pair.as_array()?[..] else { return None };
        let text = token.as_str().filter(|text| text.len() <= 256);
        let tokens = text.map(|text| vocabulary.encode_plain(text));
        Some((tokens.or_else(|| id(token.as_u64()?))?, bias.clone()))
    };
    let entries: Option<Vec<_>> = match fields.take("logit_bias")? {
        None => Some(Vec::new()),
        Some(Value::Object(map)) => {
            map.into_iter().map(|(token, bias)| Some((id(token.parse().ok()?)?, bias))).collect()
        }
        Some(Value::Array(pairs)) if pairs.len() <= size => pairs.iter().map(pair).collect(),
        Some(_) => None,
    };
    let invalid = || {
        let problem =
            format!("must map token ids below {size} to numbers from -{MAX_BIAS} to {MAX_BIAS}");
        Refusal::invalid("logit_bias", problem)
    };
    let mut biases = BTreeMap::new();
    for (tokens, bias) in entries.ok_or_else(invalid)? {
        let bias = if bias == false { Some(-MAX_BIAS) } else { bias.as_f64() };
        let bias = bias.filter(|bias| bias.abs() <= MAX_BIAS).ok_or_else(invalid)?;
        biases.extend(tokens.into_iter().map(|token| (token, bias as f32)));
    }
    Ok(biases.into_iter().collect())
}
