//! The RoPE settings of a Transformers config, which it may give in several places.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::{Value, json};
use tacho_kernels::{QueryGrowth, Rope};

use crate::checkpoint::Family;
use crate::checkpoint::rope::{self, Yarn};
use crate::checkpoint::shape::LayerKind;
use crate::error::{LoadError, Result, refuse};

/// With LongRoPE, also the frequencies for a context of up to so many tokens.
type Ropes = (Rope, Option<(usize, Rope)>);

#[derive(Deserialize)]
struct Parameters {
    rope_theta: Option<f64>,
    rope_type: Option<String>,
    r#type: Option<String>,
    factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    partial_rotary_factor: Option<f64>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    attention_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    truncate: Option<bool>,
    llama_4_scaling_beta: Option<f32>,
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
}

pub(super) fn of_layer(
    config: &Value,
    family: &Family,
    kind: LayerKind,
    head_size: usize,
) -> Result<Ropes> {
    if matches!(kind, LayerKind::WithoutRope | LayerKind::Bidirectional) {
        return Ok((Rope::NONE, None));
    }
    let given =
        if family.is_gemma() { by_layer_kind(config, kind) } else { for_all_layers(config)? };
    let parameters: Parameters = serde_path_to_error::deserialize(given)
        .map_err(|cause| LoadError(format!("its RoPE settings: {cause}")))?;
    match parameters.rope_theta.or(config["rope_theta"].as_f64()) {
        Some(base) => parameters.build(config, base, head_size),
        // Transformers would take a default in its place, which is not the model's.
        None if config["rope_parameters"]["rope_theta"].is_number() => {
            refuse!(
                "its `rope_scaling` replaces `rope_parameters` and has no `rope_theta`; merge the two"
            )
        }
        None => refuse!("it gives no `rope_theta`, by itself or in `rope_parameters`"),
    }
}

/// As in Transformers, `rope_scaling` replaces the whole of `rope_parameters`.
fn for_all_layers(config: &Value) -> Result<Value> {
    let is_given = |key: &&str| !config[key].is_null() && config[key] != json!({});
    let Some(key) = ["rope_scaling", "rope_parameters"].into_iter().find(is_given) else {
        return Ok(json!({}));
    };
    if config[key].as_object().is_some_and(|map| map.values().any(Value::is_object)) {
        refuse!("`{key}` for each type of layer is not supported");
    }
    Ok(config[key].clone())
}

/// Gemma's windowed layers have a base of their own, and are never scaled.
fn by_layer_kind(config: &Value, kind: LayerKind) -> Value {
    let local_base = json!({"rope_theta": config["rope_local_base_freq"]});
    let sources = match kind {
        LayerKind::Windowed => [&local_base, &config["rope_parameters"]["sliding_attention"]],
        _ => [&config["rope_parameters"]["full_attention"], &config["rope_scaling"]],
    };
    Value::Object(sources.into_iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}

impl Parameters {
    fn build(&self, config: &Value, base: f64, head_size: usize) -> Result<Ropes> {
        let kind = self.rope_type.as_deref().or(self.r#type.as_deref());
        let kind = kind.unwrap_or(if self.factor.is_some() { "" } else { "default" });
        let share = self.partial_rotary_factor.or(config["partial_rotary_factor"].as_f64());
        let rotated = (head_size as f64 * share.unwrap_or(1.0)) as usize;
        let mut rope =
            rope::plain(base, if kind == "proportional" { head_size } else { rotated }, head_size)?;

        let outer = |key: &str| config[key].as_f64().map(|number| number as f32);
        let context = outer("max_position_embeddings");
        let original =
            outer("original_max_position_embeddings").or(self.original_max_position_embeddings);
        let needed = |number: Option<f32>| {
            let number = number.filter(|number| *number > 0.0);
            number.ok_or_else(|| LoadError(format!("its {kind} RoPE scaling lacks a factor")))
        };
        let original = needed(original.or(context))?;
        let stretch = || needed(self.factor.or(context.map(|context| context / original)));
        let period = original.max(1.0) as usize;
        rope.query_growth = self.llama_4_scaling_beta.map(|beta| QueryGrowth { beta, period });
        match kind {
            "default" => {}
            "linear" => rope::slow_all(&mut rope, needed(self.factor)?),
            // The frequencies are those of the whole head, and the slow ones are left out.
            "proportional" => {
                rope::slow_all(&mut rope, needed(self.factor.or(Some(1.0)))?);
                rope.frequencies[rotated.min(head_size) / 2..].fill(0.0);
            }
            // Llama 3 slows the waves that are long beside its first context, leaves the short ones, and blends between.
            "llama3" => {
                let factor = needed(self.factor)?;
                let low = needed(self.low_freq_factor)?;
                let high = needed(self.high_freq_factor.filter(|high| *high > low))?;
                for frequency in &mut rope.frequencies {
                    let turns = original * *frequency / TAU;
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    *frequency *= kept + (1.0 - kept) / factor;
                }
            }
            "yarn" => self.apply_yarn(&mut rope, base, stretch()?, original),
            "longrope" | "su" => {
                let usual = (1.0 + stretch()?.max(1.0).ln() / original.ln()).sqrt();
                rope.magnitude = self.attention_factor.unwrap_or(usual);
                let mut short = rope.clone();
                rope::slow_each(&mut short, self.short_factor.as_deref().unwrap_or_default())?;
                rope::slow_each(&mut rope, self.long_factor.as_deref().unwrap_or_default())?;
                return Ok((rope, Some((period, short))));
            }
            _ => return Err(rope::unsupported_scaling(kind)),
        }
        Ok((rope, None))
    }

    fn apply_yarn(&self, rope: &mut Rope, base: f64, factor: f32, original_context: f32) {
        let [fast_turns, slow_turns, above, below] =
            [self.beta_fast, self.beta_slow, self.mscale, self.mscale_all_dim]
                .map(|number| number.filter(|number| *number > 0.0));
        let truncates = self.truncate.unwrap_or(true);
        let yarn = Yarn { factor, original_context, fast_turns, slow_turns, truncates };
        yarn.apply(rope, base);
        rope.magnitude = self.attention_factor.unwrap_or(match above.zip(below) {
            Some((above, below)) => yarn.magnitude(above) / yarn.magnitude(below),
            None => yarn.magnitude(1.0),
        });
    }
}
