//! One set of figures, from the many names that engines have for them. Newer names come first.

use schemars::JsonSchema;
use serde::Serialize;

use super::exposition::Exposition;
use crate::meter::spread::share;
use crate::meter::time::rounded;

const MAX_POSITIONS: usize = 64;

/// Counts and latencies are since the engine's start. Shares are from 0 to 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Figures {
    pub running: Option<u64>,
    pub waiting: Option<u64>,
    pub kv_usage: Option<f64>,
    pub kv_tokens: Option<u64>,
    pub kv_bytes: Option<u64>,
    pub requests: Option<u64>,
    /// With the cached ones.
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub prefix_hit_rate: Option<f64>,
    pub preemptions: Option<u64>,
    pub ttft_ms: Option<Quantiles>,
    pub itl_ms: Option<Quantiles>,
    pub total_ms: Option<Quantiles>,
    pub draft: Option<Draft>,
}

/// The quantiles are interpolated within the engine's buckets, and null beyond the last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Quantiles {
    pub samples: u64,
    pub mean: f64,
    pub p50: Option<f64>,
    pub p95: Option<f64>,
    pub p99: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Draft {
    pub tokens: Option<u64>,
    pub accepted: Option<u64>,
    pub acceptance: f64,
    /// For each place in a draft, the share accepted of those drafts that were right up to it.
    pub positions: Vec<f64>,
    /// Whether a draft that ended before a place counts there as rejected, since the engine does not tell the two apart.
    pub counts_ended_as_rejected: bool,
}

impl Figures {
    /// `None` if it has none of them. `engine` picks one of several that share the text.
    pub fn read(text: &str, engine: Option<&str>) -> Option<Figures> {
        let all = Exposition::of_engine(text, engine);
        let count = |names: &[&str]| all.sum(names).map(|value| value as u64);
        let level = |names: &[&str]| all.level(names).map(|value| value as u64);
        // llama.cpp's count leaves out the cached ones, which older builds do not count at all.
        let input_tokens = count(&["vllm:prompt_tokens_total", "sglang:prompt_tokens_total"])
            .or_else(|| {
                let cached = count(&["llamacpp:prompt_tokens_cached_total"])?;
                cached.checked_add(count(&["llamacpp:prompt_tokens_total"])?)
            });
        let figures = Figures {
            running: level(&[
                "vllm:num_requests_running",
                "llamacpp:requests_processing",
                "sglang:num_running_reqs",
            ]),
            waiting: level(&[
                "vllm:num_requests_waiting",
                "llamacpp:requests_deferred",
                "sglang:num_queue_reqs",
            ]),
            kv_usage: all
                .mean(&[
                    "vllm:kv_cache_usage_perc",
                    "vllm:gpu_cache_usage_perc",
                    "llamacpp:kv_cache_usage_ratio",
                    "sglang:token_usage",
                ])
                .and_then(|value| share(value, 1.0)),
            kv_tokens: count(&[
                "tacho_engine_kv_capacity_tokens",
                "*:kv_cache_max_tokens",
                "sglang:max_total_num_tokens",
            ])
            .or_else(|| blocks_in_tokens(&all)),
            kv_bytes: count(&["tacho_engine_kv_capacity_bytes", "*:kv_cache_max_bytes"]),
            requests: count(&["vllm:request_success_total", "sglang:num_requests_total"]),
            input_tokens,
            output_tokens: count(&[
                "vllm:generation_tokens_total",
                "llamacpp:tokens_predicted_total",
                "sglang:generation_tokens_total",
            ]),
            prefix_hit_rate: prefix_hit_rate(&all, input_tokens),
            preemptions: count(&[
                "vllm:num_preemptions_total",
                "sglang:num_retracted_requests_total",
            ]),
            ttft_ms: Quantiles::read(&all, &["time_to_first_token"]),
            itl_ms: Quantiles::read(&all, &["inter_token_latency", "time_per_output_token"]),
            total_ms: Quantiles::read(&all, &["e2e_request_latency"]),
            draft: Draft::read(&all),
        };
        (figures != Figures::default()).then_some(figures)
    }
}

fn blocks_in_tokens(all: &Exposition<'_>) -> Option<u64> {
    let caches = all.first_of(&["vllm:cache_config_info"]).into_iter().map(|cache| {
        let number = |name| cache.label(name)?.parse::<u64>().ok();
        // In a hybrid model, blocks also hold recurrent state, and their size says little of tokens.
        number("kv_cache_size_tokens")
            .or_else(|| number("num_gpu_blocks")?.checked_mul(number("block_size")?))
    });
    caches.reduce(|a, b| a?.checked_add(b?))?
}

fn prefix_hit_rate(all: &Exposition<'_>, input_tokens: Option<u64>) -> Option<f64> {
    let hits = all.sum(&["vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"]);
    let asked =
        all.sum(&["vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"]);
    let cached = all.sum(&["llamacpp:prompt_tokens_cached_total", "sglang:cached_tokens_total"]);
    match hits.zip(asked).or(cached.zip(input_tokens.map(|tokens| tokens as f64))) {
        Some((part, whole)) => share(part, whole),
        // Before the first prompt, a gauge's zero is no rate.
        None if input_tokens == Some(0) => None,
        None => share(all.mean(&["vllm:gpu_prefix_cache_hit_rate", "sglang:cache_hit_rate"])?, 1.0),
    }
}

impl Quantiles {
    fn read(all: &Exposition<'_>, names: &[&str]) -> Option<Quantiles> {
        let families = names
            .iter()
            .flat_map(|name| ["vllm", "sglang"].map(|prefix| format!("{prefix}:{name}_seconds")));
        families.into_iter().find_map(|family| {
            let samples = all.sum(&[&format!("{family}_count")]).filter(|&count| count >= 1.0)?;
            let mean = rounded(all.sum(&[&format!("{family}_sum")])? * 1000.0 / samples);
            let buckets = all.by("le", &[&format!("{family}_bucket")]);
            let [p50, p95, p99] =
                [0.5, 0.95, 0.99].map(|quantile| at_rank(&buckets, quantile * samples));
            Some(Quantiles { samples: samples as u64, mean, p50, p95, p99 })
        })
    }
}

/// The quantile of a histogram at `rank`, in milliseconds. Each bucket is a bound in seconds, with the count up to it.
fn at_rank(buckets: &[(f64, f64)], rank: f64) -> Option<f64> {
    let place = buckets.iter().position(|&(_, count)| count >= rank)?;
    let (bound, count) = buckets[place];
    let (floor, below) = place.checked_sub(1).map_or((0.0, 0.0), |before| buckets[before]);
    let seconds = floor + (bound - floor) * (rank - below) / (count - below);
    seconds.is_finite().then(|| rounded(seconds * 1000.0))
}

impl Draft {
    fn read(all: &Exposition<'_>) -> Option<Draft> {
        let tokens = all.sum(&[
            "*:spec_decode_num_draft_tokens_total",
            "*:draft_tokens_total",
            "tacho_engine_draft_tokens_total",
        ]);
        let accepted = all.sum(&[
            "*:spec_decode_num_accepted_tokens_total",
            "*:draft_accepted_total",
            "tacho_engine_draft_accepted_total",
        ]);
        let acceptance = match accepted.zip(tokens) {
            Some((accepted, tokens)) => share(accepted, tokens)?,
            // SGLang has the gauge even when it does not speculate.
            None => share(all.mean(&["sglang:spec_accept_rate"]).filter(|&rate| rate > 0.0)?, 1.0)?,
        };
        let [tokens, accepted] = [tokens, accepted].map(|total| total.map(|count| count as u64));
        let (positions, counts_ended_as_rejected) = positions(all);
        Some(Draft { tokens, accepted, acceptance, positions, counts_ended_as_rejected })
    }
}

/// The curve, and whether it counts a draft that ended as rejected.
fn positions(all: &Exposition<'_>) -> (Vec<f64>, bool) {
    let by_position = |names: &[&str]| {
        all.by("position", names).into_iter().map(|(_, value)| value).collect::<Vec<_>>()
    };
    let accepted = by_position(&[
        "*:spec_decode_num_accepted_tokens_per_pos_total",
        "*:draft_position_accepted_total",
        "tacho_engine_draft_accepted_total",
    ]);
    let mut reached =
        by_position(&["*:draft_position_reached_total", "tacho_engine_draft_reached_total"]);
    let drafts = all.sum(&["*:spec_decode_num_drafts_total"]).filter(|_| reached.is_empty());
    if let Some(drafts) = drafts {
        // These engines do not tell a draft that ended from one that went wrong.
        reached = std::iter::once(drafts).chain(accepted.iter().copied()).collect();
    }
    let shares = accepted.into_iter().zip(reached).map_while(|(part, whole)| share(part, whole));
    (shares.take(MAX_POSITIONS).collect(), drafts.is_some())
}
