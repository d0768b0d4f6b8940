//! The fields that chat and completions share.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::error::{Refusal, Result};
use super::fields::Fields;
use crate::checkpoint::Defaults;
use crate::schedule::Sampling;

/// Over all of a request's prompts.
pub(super) const MAX_CHOICES: usize = 128;
pub(super) const MAX_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;

pub(super) struct Options {
    pub sampling: Sampling,
    pub stops: Vec<String>,
    /// How many choices there are for each prompt.
    pub choices: usize,
    pub seed: u64,
    pub max_tokens: Option<usize>,
    pub ignore_eos: bool,
    pub cache_salt: String,
    /// `None` for a blocking reply.
    pub stream: Option<StreamOptions>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct StreamOptions {
    pub include_usage: Option<bool>,
    /// Each chunk counts its own choice so far.
    pub continuous_usage_stats: Option<bool>,
    include_obfuscation: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Several(Vec<String>),
}

impl Options {
    pub fn take(fields: &mut Fields, defaults: &Defaults, vocabulary: usize) -> Result<Options> {
        let mut stops = match fields.take("stop")? {
            Some(Stops::One(stop)) => vec![stop],
            Some(Stops::Several(stops)) => stops,
            None => Vec::new(),
        };
        stops.retain(|stop| !stop.is_empty());
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(Refusal::invalid(
                "stop",
                format_args!("may have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes at most"),
            ));
        }
        let caps = 1..=u32::MAX as usize;
        let caps = [
            fields.within("max_completion_tokens", caps.clone())?,
            fields.within("max_tokens", caps)?,
        ];
        let is_stream = fields.take("stream")?;
        let stream_options = fields.take::<StreamOptions>("stream_options")?;
        if stream_options.is_some_and(|options| options.include_obfuscation == Some(true)) {
            return Err(Refusal::unsupported(
                "stream_options.include_obfuscation",
                "is not implemented",
            ));
        }
        fields.allow("functions", &[serde_json::json!([])]);
        fields.allow("prompt_cache_retention", &["in_memory".into(), "in-memory".into()]);
        let choices = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        fields.allow("best_of", &[choices.into()]);
        fields.allow("store", &[false.into()]);
        fields.allow("service_tier", &["auto".into(), "default".into()]);
        let seed = fields.within("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
        Ok(Options {
            sampling: sampling(fields, defaults, vocabulary)?,
            stops,
            choices,
            seed: seed.map_or_else(|| fastrand::u64(..), |seed| seed as u64),
            max_tokens: caps.into_iter().flatten().min(),
            ignore_eos: fields.take("ignore_eos")?.unwrap_or(false),
            cache_salt: fields.take("cache_salt")?.unwrap_or_default(),
            stream: (is_stream == Some(true)).then(|| stream_options.unwrap_or_default()),
        })
    }
}

fn sampling(fields: &mut Fields, defaults: &Defaults, vocabulary: usize) -> Result<Sampling> {
    let biased = |(token, bias): (String, f32)| {
        let token = token.parse().ok().filter(|token: &u32| (*token as usize) < vocabulary);
        token.filter(|_| (-100.0..=100.0).contains(&bias)).map(|token| (token, bias)).ok_or_else(
            || {
                Refusal::invalid(
                    "logit_bias",
                    format_args!(
                        "must map token ids below {vocabulary} to numbers from -100 to 100"
                    ),
                )
            },
        )
    };
    let bias = fields
        .take::<BTreeMap<_, _>>("logit_bias")?
        .into_iter()
        .flatten()
        .map(biased)
        .collect::<Result<_>>()?;
    let top_k = fields.within("top_k", -1..=i64::MAX)?.or(defaults.top_k).unwrap_or(0);
    let mut number = |name, range: std::ops::RangeInclusive<f32>, advised: Option<f32>, usual| {
        let advised = advised.filter(|advised| range.contains(advised));
        Ok(fields.within(name, range)?.or(advised).unwrap_or(usual))
    };
    let usual = Sampling::default();
    Ok(Sampling {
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
    })
}
