//! Reads a model's shape from its config.json.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tacho_kernels::{Activation, Attention, Gate, Recurrence, Routing, Weighting};

use super::rope;
use crate::checkpoint::family::{LayerPattern, Quirks};
use crate::checkpoint::shape::{ExpertShape, LayerKind, MAX_DIMENSION, MAX_LAYERS, Scales};
use crate::checkpoint::{Family, Shape};
use crate::error::{LoadError, Result, refuse};

/// Models that also see or hear. The text model's settings are under `text_config`.
const WITH_OTHER_SENSES: [&str; 6] =
    ["gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe"];

/// The text model's settings, over its family's defaults.
pub(super) struct Config {
    pub family: &'static Family,
    pub json: Value,
}

impl Config {
    pub fn new(file: &Value) -> Result<Config> {
        let is_wrapped = WITH_OTHER_SENSES.iter().any(|kind| file["model_type"] == *kind);
        let own = if is_wrapped { &file["text_config"] } else { file };
        let Some(model_type) = own["model_type"].as_str().or(file["model_type"].as_str()) else {
            refuse!("it has no `model_type`")
        };
        let family = Family::of_model_type(model_type)?;
        let mut merged: Map<String, Value> =
            serde_json::from_str(family.config_defaults).expect("the defaults are JSON");
        merged.extend(own.as_object().cloned().unwrap_or_default());
        for key in ["architectures", "quantization_config", "tie_word_embeddings"] {
            merged.extend(file.get(key).map(|value| (key.into(), value.clone())));
        }
        let config = Config { family, json: merged.into() };
        config.refuse_unusual_settings()?;
        Ok(config)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde_path_to_error::deserialize(&self.json[key])
            .map_err(|cause| LoadError(format!("`{key}`: {cause}")))
    }

    pub fn shape(&self) -> Result<Shape> {
        let family = self.family;
        let epsilon =
            self.require(if family.is_encoder() { "layer_norm_eps" } else { "rms_norm_eps" })?;
        let positions: usize = self.require("max_position_embeddings")?;
        // RoBERTa's positions start after its padding token's id.
        let is_roberta = self.json["model_type"] == "xlm-roberta";
        let first_position = if is_roberta { self.size(&["pad_token_id"])? + 1 } else { 0 };
        let context = positions.saturating_sub(first_position);
        let hidden = self.size(&["hidden_size"])?;
        let mut shape = Shape::new(family, hidden, self.size(&["vocab_size"])?, context, epsilon);
        shape.first_position = first_position;
        shape.gate = self.gate()?;
        shape.experts = self.experts()?;
        shape.scales = self.scales(shape.scales)?;
        if family.quirks == Quirks::Gemma4 {
            shape.per_layer_input =
                self.optional_size(&["hidden_size_per_layer_input"])?.unwrap_or(0);
        }

        let kinds = self.layer_kinds()?;
        let unshared = kinds.len().saturating_sub(self.get("num_kv_shared_layers")?.unwrap_or(0));
        for (number, kind) in kinds.into_iter().enumerate() {
            let shares_keys = number >= unshared;
            let feed_forward = match shape.experts {
                Some(_) if !family.is_gemma() => 0,
                _ => self.size(&["shared_intermediate_size", "intermediate_size"])?,
            };
            let is_doubled = shares_keys && self.json["use_double_wide_mlp"] == true;
            let feed_forward = feed_forward * if is_doubled { 2 } else { 1 };
            if kind == LayerKind::Recurrent {
                shape.add_recurrent(self.recurrence()?, feed_forward);
            } else {
                let attention = self.attention(&mut shape, number, kind)?;
                shape.add_attention(attention, shares_keys, feed_forward)?;
            }
        }
        Ok(shape)
    }

    fn refuse_unusual_settings(&self) -> Result<()> {
        let is_mxfp4 = self.json["quantization_config"]["quant_method"] == "mxfp4";
        if self.family.quirks == Quirks::GptOss && !is_mxfp4 {
            refuse!(
                "gpt-oss is supported with its experts in MXFP4, as it is published, or as a GGUF file"
            );
        }
        let quantisation = if self.family.quirks == Quirks::GptOss {
            &self.json["quantization_config"]
        } else {
            &Value::Null
        };
        let positions = if self.family.is_encoder() { "absolute" } else { "rope" };
        let usual = [
            ("is_causal", json!([!self.family.is_encoder()])),
            ("is_decoder", json!([false, !self.family.is_encoder()])),
            ("use_bidirectional_attention", json!([false, "vision"])),
            ("use_sliding_window", json!([false])),
            ("rope_interleaved", json!([false])),
            ("quantization_config", json!([quantisation])),
            ("attn_logit_softcapping", json!([])),
            ("attn_output_gate", json!([self.family.has_attention_gate])),
            ("output_gate_type", json!(["swish", "silu"])),
            ("position_embedding_type", json!([positions])),
            ("normalization_function", json!(["rmsnorm"])),
            ("decoder_sparse_step", json!([1])),
            ("mlp_only_layers", json!([[]])),
        ];
        let is_unusual = |(key, allowed): &&(&str, Value)| {
            !self.json[key].is_null()
                && !allowed.as_array().is_some_and(|all| all.contains(&self.json[key]))
        };
        match usual.iter().find(is_unusual) {
            Some((setting, _)) => refuse!("a model with this `{setting}` is not supported"),
            None => Ok(()),
        }
    }

    fn layer_kinds(&self) -> Result<Vec<LayerKind>> {
        let pattern = self.family.layers;
        let count = self.size(&["num_hidden_layers"])?;
        if count > MAX_LAYERS {
            refuse!("`num_hidden_layers` is absurd");
        }
        let period = self.optional_size(&[
            "sliding_window_pattern",
            "full_attention_interval",
            "no_rope_layer_interval",
        ])?;
        let types: Option<Vec<String>> = self.get("layer_types")?;
        // Despite its name, this has a 1 for each layer that has RoPE.
        let has_rope: Option<Vec<u8>> = self.get("no_rope_layers")?;
        let is_granite_hybrid = self.json["model_type"] == "granitemoehybrid";
        if is_granite_hybrid && types.is_none() {
            refuse!("layers of the type \"mamba\" are not supported");
        }
        let kind = |number: usize| {
            let listed =
                types.as_ref().map(|types| types.get(number).map_or("missing", String::as_str));
            Ok(match (listed, pattern) {
                (None | Some("full_attention"), LayerPattern::RopeThenNone(_)) => {
                    match has_rope.as_ref().and_then(|flags| flags.get(number)) {
                        Some(0) => LayerKind::WithoutRope,
                        Some(_) => LayerKind::Full,
                        None => pattern.kind(number, period),
                    }
                }
                (None, _) | (Some(_), LayerPattern::Bidirectional) => pattern.kind(number, period),
                (Some("full_attention" | "attention"), _) => {
                    let lacks_rope =
                        is_granite_hybrid && self.json["position_embedding_type"].is_null();
                    if lacks_rope { LayerKind::WithoutRope } else { LayerKind::Full }
                }
                (Some("sliding_attention"), LayerPattern::WindowedThenFull(_)) => {
                    LayerKind::Windowed
                }
                (Some("linear_attention"), LayerPattern::RecurrentThenFull(_)) => {
                    LayerKind::Recurrent
                }
                (Some(other), _) => refuse!(
                    "layers of the type {other:?} are not supported in {}",
                    self.family.name
                ),
            })
        };
        (0..count).map(kind).collect()
    }

    fn attention(&self, shape: &mut Shape, number: usize, kind: LayerKind) -> Result<Attention> {
        let own = self.for_layer(number, kind)?;
        let heads = own.size(&["num_attention_heads"])?;
        let kv_heads = own.optional_size(&["num_key_value_heads"])?.unwrap_or(heads);
        let head_size = own.optional_size(&["head_dim"])?.unwrap_or(shape.hidden / heads.max(1));
        let (rope, short_rope) = rope::of_layer(&self.json, self.family, kind, head_size)?;
        shape.short_rope = short_rope;
        let mut attention = Attention::new(heads, kv_heads, head_size, rope);
        attention.mask = shape.mask(kind, self.get("sliding_window")?);
        if self.family.quirks == Quirks::Gemma4 {
            attention.scale = 1.0;
        } else if self.family.is_gemma() {
            attention.scale = self.require::<f32>("query_pre_attn_scalar")?.sqrt().recip();
        } else if self.family.quirks == Quirks::Granite {
            attention.scale = self.require("attention_multiplier")?;
        }
        Ok(attention)
    }

    /// Gemma 4's full layers have heads of their own, which its configs give in one of two ways.
    fn for_layer(&self, number: usize, kind: LayerKind) -> Result<Config> {
        let mut json = self.json.clone();
        if let Some(layers) = self.get::<Map<String, Value>>("per_layer_config")? {
            let own = layers.iter().find(|(layer, _)| layer.parse() == Ok(number));
            for (key, value) in own.and_then(|(_, own)| own.as_object()).into_iter().flatten() {
                if !["head_dim", "num_key_value_heads"].contains(&&**key) {
                    refuse!("`{key}` in `per_layer_config` is not supported");
                }
                json[key] = value.clone();
            }
        } else if self.family.quirks == Quirks::Gemma4 && kind == LayerKind::Full {
            json["head_dim"] = json["global_head_dim"].clone();
            if json["attention_k_eq_v"] == true && !json["num_global_key_value_heads"].is_null() {
                json["num_key_value_heads"] = json["num_global_key_value_heads"].clone();
            }
        }
        Ok(Config { json, family: self.family })
    }

    fn recurrence(&self) -> Result<Recurrence> {
        Ok(Recurrence {
            layers: 0,
            key_heads: self.size(&["linear_num_key_heads"])?,
            value_heads: self.size(&["linear_num_value_heads"])?,
            key_size: self.size(&["linear_key_head_dim"])?,
            value_size: self.size(&["linear_value_head_dim"])?,
            taps: self.size(&["linear_conv_kernel_dim"])?,
            is_tiled: false,
        })
    }

    fn experts(&self) -> Result<Option<ExpertShape>> {
        let experts = self.optional_size(&["num_local_experts", "num_experts"])?.unwrap_or(0);
        if experts == 0 || self.json["enable_moe_block"] == false {
            return Ok(None);
        } else if !self.family.has_experts {
            refuse!("experts are not supported in {}", self.json["model_type"]);
        }
        let used = self.size(&["num_experts_per_tok", "top_k_experts"])?;
        let keeps_weights = self.family.name == "qwen3moe" && self.json["norm_topk_prob"] != true;
        let weighting =
            if keeps_weights { Weighting::SoftmaxOfAll } else { Weighting::SoftmaxOfChosen };
        Ok(Some(ExpertShape {
            routing: Routing { experts, used, weighting },
            width: self.size(&[
                "moe_intermediate_size",
                "expert_intermediate_size",
                "intermediate_size",
            ])?,
            shared_width: self.optional_size(&["shared_expert_intermediate_size"])?.unwrap_or(0),
        }))
    }

    fn gate(&self) -> Result<Gate> {
        if let Gate::Clamped { limit, alpha } = self.family.gate {
            let limit = self.get("swiglu_limit")?.unwrap_or(limit);
            return Ok(Gate::Clamped { limit, alpha: self.get("swiglu_alpha")?.unwrap_or(alpha) });
        }
        let key = if self.family.is_gemma() { "hidden_activation" } else { "hidden_act" };
        Ok(match self.get::<String>(key)?.as_deref() {
            None => self.family.gate,
            Some("silu" | "swish") => Gate::SILU,
            Some("gelu") => Gate::Plain(Activation::Gelu),
            Some("gelu_pytorch_tanh" | "gelu_new") => Gate::Plain(Activation::GeluTanh),
            Some(other) => refuse!("a model whose `{key}` is {other:?} is not supported"),
        })
    }

    fn scales(&self, mut scales: Scales) -> Result<Scales> {
        if self.family.is_gemma() {
            scales.logit_cap = self.get("final_logit_softcapping")?;
        } else if self.family.quirks == Quirks::Granite {
            scales.embedding = self.get("embedding_multiplier")?.unwrap_or(1.0);
            scales.branch = self.get("residual_multiplier")?.unwrap_or(1.0);
            scales.logit_divisor = self.get("logits_scaling")?.unwrap_or(1.0);
        }
        Ok(scales)
    }

    fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| LoadError(format!("`{key}` is missing")))
    }

    /// The first of these settings that is given.
    fn optional_size(&self, keys: &[&str]) -> Result<Option<usize>> {
        let Some(key) = keys.iter().find(|key| !self.json[key].is_null()) else { return Ok(None) };
        match self.require(key)? {
            size @ ..=MAX_DIMENSION => Ok(Some(size)),
            _ => refuse!("`{key}` is absurd"),
        }
    }

    fn size(&self, keys: &[&str]) -> Result<usize> {
        self.optional_size(keys)?
            .ok_or_else(|| LoadError(format!("`{}` is missing", keys[keys.len() - 1])))
    }
}
