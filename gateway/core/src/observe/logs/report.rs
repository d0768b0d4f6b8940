//! What a log came to. Unknown is `None`.

use serde::Serialize;

use crate::meter::spread::{Prefill, Spread};

#[derive(Serialize)]
pub struct LogReport {
    pub lines: LineCounts,
    /// The likely cause, if the log has no timings.
    pub no_timings: Option<&'static str>,
    pub restarts: Option<u64>,
    pub runs_left_out: u64,
    pub runs: Vec<RunReport>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct LineCounts {
    pub used: u64,
    pub unknown: u64,
    /// Cut, interleaved or too long.
    pub damaged: u64,
}

#[derive(Serialize)]
pub struct RunReport {
    pub run: u64,
    pub engine: Option<Engine>,
    /// The requests that finished. One with `n` > 1 counts once, and gives a decode rate for each choice.
    pub requests: u64,
    pub cancelled_tasks: Option<u64>,
    pub failed_tasks: Option<u64>,
    pub decode_tokens_per_second: Option<Spread>,
    pub tg_3s: Option<Spread>,
    pub prefill: Option<Prefill>,
    pub draft_acceptance: Option<Spread>,
    pub tokens_per_draft_round: Option<Spread>,
    pub prefix_reuse: Option<PrefixReuse>,
    #[serde(flatten)]
    pub setup: Setup,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(into = "&str")]
pub enum Engine {
    LlamaCpp,
    Halogen,
}

/// Over the requests whose prompt's length is known.
#[derive(Clone, Copy, Default, Serialize)]
pub struct PrefixReuse {
    pub requests: u64,
    pub requests_with_reuse: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub share: Option<f64>,
    /// A reply that stops within a draft leaves the rest in the slot, where it passes for prompt.
    pub is_upper_bound: bool,
}

/// Each figure as it was logged: none is a sum or a product of others.
#[derive(Clone, Default, Serialize)]
pub struct Setup {
    pub slots: Option<u64>,
    pub context_per_slot: Option<u64>,
    pub context: Option<u64>,
    /// A model with a sliding window or a draft model has more than one cache.
    pub kv_cache_mib: Option<Vec<f64>>,
    pub vram: Option<Vec<Buffer>>,
}

#[derive(Clone, Serialize)]
pub struct Buffer {
    pub device: String,
    pub holds: BufferKind,
    pub mib: f64,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(into = "&str")]
pub enum BufferKind {
    Model,
    KvCache,
    RecurrentState,
    Compute,
    /// The compute buffer of the encoder of images or sound.
    EncoderCompute,
    Output,
}

impl From<Engine> for &str {
    fn from(engine: Engine) -> Self {
        match engine {
            Engine::LlamaCpp => "llama.cpp",
            Engine::Halogen => "halogen-flash-server",
        }
    }
}

impl From<BufferKind> for &str {
    fn from(holds: BufferKind) -> Self {
        match holds {
            BufferKind::Model => "model",
            BufferKind::KvCache => "kv_cache",
            BufferKind::RecurrentState => "recurrent_state",
            BufferKind::Compute => "compute",
            BufferKind::EncoderCompute => "encoder_compute",
            BufferKind::Output => "output",
        }
    }
}
