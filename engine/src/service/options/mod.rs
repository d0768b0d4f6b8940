//! The fields that chat and completions share.

mod sampling;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::error::{Refusal, Result};
use super::fields::Fields;
use crate::checkpoint::Defaults;
use crate::schedule::Sampling;
use crate::text::Vocabulary;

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
    /// It pads events to hide their sizes, and changes no answer.
    #[serde(rename = "include_obfuscation")]
    _include_obfuscation: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Several(Vec<String>),
}

impl Options {
    pub fn take(
        fields: &mut Fields,
        defaults: &Defaults,
        vocabulary: &Vocabulary,
    ) -> Result<Options> {
        fields.resolve_aliases()?;
        fields.drop_hints();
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
        let max_tokens = max_tokens(fields)?;
        let is_stream = fields.take("stream")?;
        let stream_options = fields.take::<StreamOptions>("stream_options")?;
        let choices = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        fields.allow("best_of", &[choices.into()]);
        let seed = fields.within("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
        // llama.cpp, vLLM and Ollama take -1 for no seed.
        let seed = seed.filter(|seed| *seed != -1);
        Ok(Options {
            sampling: sampling::take(fields, defaults, vocabulary)?,
            stops,
            choices,
            seed: seed.map_or_else(|| fastrand::u64(..), |seed| seed as u64),
            max_tokens,
            ignore_eos: fields.take("ignore_eos")?.unwrap_or(false),
            cache_salt: fields.take("cache_salt")?.unwrap_or_default(),
            stream: (is_stream == Some(true)).then(|| stream_options.unwrap_or_default()),
        })
    }
}

/// The lowest of the caps. A negative one is llama.cpp's and Ollama's way to lift any default.
fn max_tokens(fields: &mut Fields) -> Result<Option<usize>> {
    // A request may ask for its prompt alone.
    let only_echoes = fields.is_true("echo");
    let mut caps = Vec::new();
    for name in ["max_completion_tokens", "max_tokens", "n_predict", "num_predict"] {
        caps.extend(match fields.within(name, -2..=i64::from(u32::MAX))? {
            Some(0) if !only_echoes => {
                return Err(Refusal::invalid(name, "may be 0 only with 'echo'"));
            }
            cap => cap.map(|cap| usize::try_from(cap).unwrap_or(usize::MAX)),
        });
    }
    Ok(caps.into_iter().min())
}
