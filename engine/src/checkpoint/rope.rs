//! The RoPE settings of a Transformers config, which it may give in several places.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{LoadError, Result, refuse};

pub(super) struct Rope {
    pub base: f64,
    scaling: Scaling,
}

enum Scaling {
    None,
    Linear { factor: f32 },
    Llama3 { factor: f32, low: f32, high: f32, original_context: f32 },
}

#[derive(Default, Deserialize)]
struct Parameters {
    rope_theta: Option<f64>,
    rope_type: Option<String>,
    r#type: Option<String>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    partial_rotary_factor: Option<f32>,
}

impl Rope {
    /// As in Transformers, `rope_scaling` replaces the whole of `rope_parameters`.
    pub fn of(config: &Value) -> Result<Rope> {
        let is_given = |key: &&str| {
            !config[key].is_null() && config[key].as_object().is_none_or(|map| !map.is_empty())
        };
        let key = ["rope_scaling", "rope_parameters"].into_iter().find(is_given);
        let parameters = key.map(|key| Parameters::read(config, key)).transpose()?;
        let parameters = parameters.unwrap_or_default();
        let scaling = parameters.scaling(config)?;
        match parameters.rope_theta.or(config["rope_theta"].as_f64()) {
            Some(base) => Ok(Rope { base, scaling }),
            // Transformers would take a default in its place, which is not the model's.
            None if config["rope_parameters"]["rope_theta"].is_number() => refuse!(
                "its `rope_scaling` replaces `rope_parameters` and has no `rope_theta`; merge the two"
            ),
            None => refuse!("it gives no `rope_theta`, by itself or in `rope_parameters`"),
        }
    }

    pub fn scale(&self, frequencies: &mut [f32]) {
        for frequency in frequencies {
            match self.scaling {
                Scaling::None => {}
                Scaling::Linear { factor } => *frequency /= factor,
                // Llama 3 slows the waves that are long beside its first context, leaves the short ones, and blends between.
                Scaling::Llama3 { factor, low, high, original_context } => {
                    let turns = original_context * *frequency / TAU;
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    *frequency *= kept + (1.0 - kept) / factor;
                }
            }
        }
    }
}

impl Parameters {
    fn read(config: &Value, key: &str) -> Result<Parameters> {
        if config[key].as_object().is_some_and(|map| map.values().any(Value::is_object)) {
            refuse!("`{key}` for each type of layer is not supported");
        }
        let parameters: Parameters = serde_path_to_error::deserialize(&config[key])
            .map_err(|cause| LoadError(format!("`{key}`: {cause}")))?;
        if parameters.partial_rotary_factor.is_some_and(|part| part != 1.0) {
            refuse!("a model with this `partial_rotary_factor` is not supported");
        }
        Ok(parameters)
    }

    fn scaling(&self, config: &Value) -> Result<Scaling> {
        let outer = |key: &str| config[key].as_f64().map(|number| number as f32);
        let original_context = outer("original_max_position_embeddings")
            .or(self.original_max_position_embeddings)
            .or(outer("max_position_embeddings"));
        let given = [self.factor, self.low_freq_factor, self.high_freq_factor, original_context];
        let given = given.map(|number| number.filter(|number| *number > 0.0));
        match (self.rope_type.as_deref().or(self.r#type.as_deref()), given) {
            (Some("default"), _) | (None, [None, ..]) => Ok(Scaling::None),
            (Some("linear"), [Some(factor), ..]) => Ok(Scaling::Linear { factor }),
            (Some("llama3"), [Some(factor), Some(low), Some(high), Some(original_context)])
                if high > low =>
            {
                Ok(Scaling::Llama3 { factor, low, high, original_context })
            }
            (Some(kind @ ("linear" | "llama3")), _) => {
                refuse!("its {kind} RoPE scaling lacks a factor")
            }
            (kind, _) => Err(unsupported_scaling(kind.unwrap_or_default())),
        }
    }
}

pub(super) fn unsupported_scaling(kind: &str) -> LoadError {
    LoadError(format!("RoPE scaling of type {kind:?} is not supported; linear and llama3 are"))
}
