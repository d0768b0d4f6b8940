//! Fields that clients send to other servers, and that change no answer here.

use serde_json::{Value, json};

use super::{Fields, is_same};

/// These say how to cache, keep, load or report, whatever their value.
const HINTS: [&str; 28] = [
    // OpenAI's.
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
    // llama.cpp's.
    "backend_sampling",
    "cache_prompt",
    "id_slot",
    "n_cache_reuse",
    "return_progress",
    "sse_ping_interval",
    "timings_per_token",
    // Ollama's.
    "f16_kv",
    "keep_alive",
    "low_vram",
    "main_gpu",
    "num_batch",
    "num_gpu",
    "num_thread",
    "numa",
    "use_mlock",
    "use_mmap",
    // These say what to keep when a prompt is cut, and here none is.
    "n_discard",
    "n_keep",
    "num_ctx",
    "num_keep",
    // The speed of drafting.
    "speculative.n_max",
    "speculative.n_min",
];

/// These tune a sampler that the engine lacks. It is refused if it is turned on.
const TUNING: [&str; 10] = [
    "adaptive_decay",
    "dry_allowed_length",
    "dry_base",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "dynatemp_exponent",
    "mirostat_eta",
    "mirostat_tau",
    "xtc_threshold",
    "grammar_lazy",
];

impl Fields {
    pub fn drop_hints(&mut self) {
        self.0.retain(|name, value| !is_hint(name, value));
    }
}

pub(super) fn is_hint(name: &str, value: &Value) -> bool {
    HINTS.contains(&name)
        || TUNING.contains(&name)
        || neutral_values(name).iter().any(|neutral| is_same(neutral, value))
}

/// The values at which a field that is not implemented asks for what the engine does anyway.
fn neutral_values(name: &str) -> Vec<Value> {
    match name {
        "typical_p" | "tfs_z" | "length_penalty" => vec![json!(1)],
        "mirostat" | "dry_multiplier" | "dynatemp_range" | "xtc_probability" | "top_a"
        | "min_tokens" | "n_indent" => vec![json!(0)],
        "top_n_sigma" | "t_max_predict_ms" => vec![json!(-1), json!(0)],
        "adaptive_target" | "thinking_budget_tokens" | "reasoning_budget_tokens" => vec![json!(-1)],
        "min_keep" => vec![json!(0), json!(1)],
        "use_beam_search"
        | "continue_final_message"
        | "include_stop_str_in_output"
        | "post_sampling_probs"
        | "return_tokens" => {
            vec![json!(false)]
        }
        "add_generation_prompt" | "skip_special_tokens" | "penalize_newline" => vec![json!(true)],
        "functions" | "lora" | "stop_token_ids" => vec![json!([])],
        "grammar" => vec![json!("")],
        "modalities" => vec![json!(["text"])],
        "reasoning_format" => vec![json!("auto"), json!("deepseek")],
        "verbosity" => vec![json!("medium")],
        _ => Vec::new(),
    }
}
