//! The families of models, each as a row that says how it differs from Llama.

use tacho_kernels::{Activation, Gate};

use crate::error::{Result, refuse};

#[derive(Debug)]
pub(crate) struct Family {
    /// Its `general.architecture` in a GGUF file.
    pub name: &'static str,
    /// Its `model_type`s in a config.json.
    pub model_types: &'static [&'static str],
    /// What Transformers takes for the settings that published configs leave out, as JSON.
    pub config_defaults: &'static str,
    pub layers: LayerPattern,
    pub norms: NormPlacement,
    /// In safetensors, an RMS norm multiplies by one more than its weights.
    pub adds_one_to_norms: bool,
    pub head_norms: HeadNorms,
    pub has_qkv_bias: bool,
    /// Each head of the query projection is followed by a gate on that head's output.
    pub has_attention_gate: bool,
    pub gate: Gate,
    pub has_experts: bool,
    pub quirks: Quirks,
    /// GGUF stores the two rows that RoPE rotates together side by side.
    pub pairs_rope_rows: bool,
}

/// Which layers are of which kind, unless a file lists them. The number is that of the layers in a
/// period, whose last is the different one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LayerPattern {
    Full,
    /// Every layer has the sliding window, if the model has one.
    Windowed,
    WindowedThenFull(usize),
    RecurrentThenFull(usize),
    RopeThenNone(usize),
    Bidirectional,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NormPlacement {
    /// RMS norms on each branch's input.
    Before,
    /// On its output too.
    Around,
    /// LayerNorms on the sum of a branch and the residual.
    AfterResidual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeadNorms {
    None,
    QueriesAndKeys,
    /// Values too, with no weights.
    All,
}

/// What only one maker's models have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quirks {
    None,
    /// A scaled embedding, capped logits, and a RoPE base for each kind of layer.
    Gemma3,
    /// Those, and: unscaled scores, larger heads in full layers, a scale for each layer, and in some
    /// sizes shared keys, an embedding for each layer, or experts beside the dense MLP.
    Gemma4,
    /// Attention sinks, and experts with biases that are published in MXFP4.
    GptOss,
    /// Scales on the embedding, the scores, the branches and the logits.
    Granite,
}

pub(super) const LLAMA: Family = Family {
    name: "llama",
    model_types: &["llama"],
    config_defaults: "{}",
    layers: LayerPattern::Full,
    norms: NormPlacement::Before,
    adds_one_to_norms: false,
    head_norms: HeadNorms::None,
    has_qkv_bias: false,
    has_attention_gate: false,
    gate: Gate::SILU,
    has_experts: false,
    quirks: Quirks::None,
    pairs_rope_rows: true,
};

const QWEN_3: Family = Family {
    name: "qwen3",
    model_types: &["qwen3"],
    head_norms: HeadNorms::QueriesAndKeys,
    pairs_rope_rows: false,
    ..LLAMA
};

const QWEN_35: Family = Family {
    name: "qwen35",
    model_types: &["qwen3_5_text"],
    config_defaults: r#"{"partial_rotary_factor": 0.25, "head_dim": 256}"#,
    layers: LayerPattern::RecurrentThenFull(4),
    adds_one_to_norms: true,
    has_attention_gate: true,
    ..QWEN_3
};

const GEMMA_3: Family = Family {
    name: "gemma3",
    model_types: &["gemma3_text"],
    config_defaults: r#"{
        "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6, "rope_local_base_freq": 1e4
    }"#,
    layers: LayerPattern::WindowedThenFull(6),
    norms: NormPlacement::Around,
    adds_one_to_norms: true,
    gate: Gate::Plain(Activation::GeluTanh),
    quirks: Quirks::Gemma3,
    ..QWEN_3
};

const GEMMA_4: Family = Family {
    name: "gemma4",
    model_types: &["gemma4_text"],
    config_defaults: r#"{
        "head_dim": 256, "global_head_dim": 512, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        "sliding_window": 512, "hidden_size_per_layer_input": 256, "enable_moe_block": false
    }"#,
    adds_one_to_norms: false,
    head_norms: HeadNorms::All,
    has_experts: true,
    quirks: Quirks::Gemma4,
    ..GEMMA_3
};

const FAMILIES: &[Family] = &[
    LLAMA,
    Family {
        name: "qwen2",
        model_types: &["qwen2"],
        has_qkv_bias: true,
        pairs_rope_rows: false,
        ..LLAMA
    },
    QWEN_3,
    Family {
        name: "qwen3moe",
        model_types: &["qwen3_moe"],
        config_defaults: r#"{"norm_topk_prob": false}"#,
        has_experts: true,
        ..QWEN_3
    },
    QWEN_35,
    Family { name: "qwen35moe", model_types: &["qwen3_5_moe_text"], has_experts: true, ..QWEN_35 },
    GEMMA_3,
    GEMMA_4,
    Family {
        model_types: &["gemma4_unified_text"],
        config_defaults: r#"{
            "head_dim": 256, "global_head_dim": 512, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
            "sliding_window": 1024, "enable_moe_block": false
        }"#,
        ..GEMMA_4
    },
    Family {
        name: "gpt-oss",
        model_types: &["gpt_oss"],
        layers: LayerPattern::WindowedThenFull(2),
        has_qkv_bias: true,
        quirks: Quirks::GptOss,
        gate: Gate::Clamped { limit: 7.0, alpha: 1.702 },
        has_experts: true,
        pairs_rope_rows: false,
        ..LLAMA
    },
    Family {
        name: "granite",
        model_types: &["granite", "granitemoehybrid"],
        config_defaults: r#"{"attention_multiplier": 1}"#,
        quirks: Quirks::Granite,
        ..LLAMA
    },
    Family {
        name: "granitemoe",
        model_types: &["granitemoe"],
        config_defaults: r#"{"attention_multiplier": 1}"#,
        quirks: Quirks::Granite,
        has_experts: true,
        ..LLAMA
    },
    Family {
        name: "mistral",
        model_types: &["mistral"],
        config_defaults: r#"{"sliding_window": 4096}"#,
        layers: LayerPattern::Windowed,
        ..LLAMA
    },
    Family {
        name: "mistral3",
        model_types: &["ministral3"],
        layers: LayerPattern::Windowed,
        ..LLAMA
    },
    Family {
        name: "phi3",
        model_types: &["phi3"],
        layers: LayerPattern::Windowed,
        pairs_rope_rows: false,
        ..LLAMA
    },
    Family {
        name: "smollm3",
        model_types: &["smollm3"],
        config_defaults: r#"{"tie_word_embeddings": true}"#,
        layers: LayerPattern::RopeThenNone(4),
        ..LLAMA
    },
    Family {
        name: "bert",
        model_types: &["bert", "xlm-roberta"],
        config_defaults: r#"{"layer_norm_eps": 1e-12, "pad_token_id": 1}"#,
        layers: LayerPattern::Bidirectional,
        norms: NormPlacement::AfterResidual,
        has_qkv_bias: true,
        gate: Gate::Plain(Activation::Gelu),
        pairs_rope_rows: false,
        ..LLAMA
    },
];

impl Family {
    pub fn of_architecture(name: &str) -> Result<&'static Family> {
        Family::find(name, |family| std::slice::from_ref(&family.name))
    }

    pub fn of_model_type(name: &str) -> Result<&'static Family> {
        Family::find(name, |family| family.model_types)
    }

    pub fn is_gemma(&self) -> bool {
        matches!(self.quirks, Quirks::Gemma3 | Quirks::Gemma4)
    }

    pub fn is_encoder(&self) -> bool {
        self.layers == LayerPattern::Bidirectional
    }

    fn find(name: &str, names: fn(&Family) -> &[&'static str]) -> Result<&'static Family> {
        let Some(family) = FAMILIES.iter().find(|family| names(family).contains(&name)) else {
            let mut known = FAMILIES.iter().flat_map(names).copied().collect::<Vec<_>>();
            known.dedup();
            refuse!("the architecture {name:?} is not supported; these are: {}", known.join(", "))
        };
        Ok(family)
    }
}
