//! What an engine's metrics say of its process and its prefix cache, which tell the causes of cache misses apart.

use super::exposition::Exposition;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProcessFacts {
    /// In Unix seconds, by the engine's clock.
    pub start_time: Option<f64>,
    pub cache_block_tokens: Option<u64>,
    pub is_cache_off: bool,
}

impl ProcessFacts {
    /// `engine` picks one of several that share the text.
    pub fn read(text: &str, engine: Option<&str>) -> ProcessFacts {
        let all = Exposition::of_engine(text, engine);
        let caches = all.first_of(&["vllm:cache_config_info"]);
        let labels = ["block_size", "cache_hit_alignment_tokens"];
        let sizes =
            caches.iter().flat_map(|cache| labels.map(|name| cache.label(name)?.parse().ok()));
        ProcessFacts {
            start_time: all
                .mean(&["tacho_engine_start_time_seconds", "process_start_time_seconds"]),
            cache_block_tokens: sizes
                .flatten()
                .max()
                .or(all.mean(&["sglang:page_size"]).map(|size| size as u64)),
            is_cache_off: caches
                .iter()
                .any(|cache| cache.label("enable_prefix_caching") == Some("False"))
                || all.mean(&["tacho_engine_cache_expiry_seconds"]) == Some(0.0),
        }
    }
}
