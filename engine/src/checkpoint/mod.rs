//! A model's files, read as far as their headers and checked. The weights stay on disk until loaded.

mod gguf;
mod random;
mod rope;
mod safetensors;
mod tensors;
mod transformers;

use serde::Deserialize;
use tacho_kernels::Attention;

pub use self::random::RandomShape;
pub(crate) use self::tensors::{Tensor, Weights};
use crate::error::{Result, refuse};
use crate::source::Source;
use crate::text::{TemplateSources, Vocabulary};

/// Far beyond any real model's, and small enough that no product of two overflows.
const MAX_DIMENSION: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 10;

const NOT_A_GENERATOR: &str = "this engine only generates text";

pub(crate) struct Checkpoint {
    pub shape: Shape,
    pub weights: Weights,
    pub vocabulary: Vocabulary,
    pub templates: TemplateSources,
    pub defaults: Defaults,
}

#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub architecture: Architecture,
    pub attention: Attention,
    pub hidden: usize,
    pub feed_forward: usize,
    /// The rows of the embedding table, which may be more than the tokeniser has tokens.
    pub vocabulary: usize,
    pub context: usize,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
}

/// How the model's makers say it should be sampled.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(crate) struct Defaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl Checkpoint {
    pub fn open(source: Source) -> Result<Checkpoint> {
        match source {
            Source::Gguf(path) => gguf::open(&path),
            Source::Folder(folder) => transformers::open(folder),
        }
    }
}

impl Architecture {
    fn named(name: &str) -> Result<Architecture> {
        match name.parse() {
            Ok(architecture) => Ok(architecture),
            Err(_) => {
                refuse!("the architecture {name:?} is not supported; llama, qwen2 and qwen3 are")
            }
        }
    }
}

impl Shape {
    /// Checks it, and gives it the frequencies of plain RoPE.
    fn with_rope_base(mut self, base: f64) -> Result<Shape> {
        let Attention { layers, heads, kv_heads, head_size, .. } = self.attention;
        let sizes =
            [self.hidden, self.feed_forward, self.vocabulary, self.context, heads, kv_heads];
        let is_sane = sizes.iter().all(|size| (1..=MAX_DIMENSION).contains(size))
            && (1..=MAX_LAYERS).contains(&layers)
            && (0.0..1.0).contains(&self.epsilon)
            && (1.0..1e15).contains(&base);
        if !is_sane {
            refuse!("a size, the RoPE base or the norm's epsilon is zero or absurd");
        } else if !self.attention.is_supported() {
            refuse!(
                "{heads} heads of size {head_size} on {kv_heads} for keys and values are not supported: \
                 they must divide evenly, and the size be a multiple of 8 up to {}",
                Attention::MAX_HEAD_SIZE
            );
        }
        // Frequencies are computed in 32 bits, as they were when the model was trained.
        let frequency = |at: usize| (base as f32).powf(2.0 * at as f32 / head_size as f32).recip();
        self.attention.frequencies = (0..head_size / 2).map(frequency).collect();
        Ok(self)
    }
}

#[cfg(test)]
mod tests;
