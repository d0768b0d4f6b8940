//! Models that need no file: the shapes of real ones, with weights that are noise.

use std::collections::HashMap;
use std::sync::Arc;

use tacho_kernels::Attention;
use tacho_kernels::formats::{Format, Layout, encode};

use super::tensors::Layer;
use super::{Architecture, Shape, Tensor, Weights};

/// A matrix goes round so many different rows. A device cannot tell, since it stores every one.
const DIFFERENT_ROWS: usize = 509;

/// The shapes of Llama 3.2 1B and Llama 3.1 8B.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames,
)]
pub enum RandomShape {
    #[strum(serialize = "1b")]
    OneBillion,
    #[strum(serialize = "8b")]
    EightBillion,
}

impl RandomShape {
    pub(crate) fn build(self, outer: Format, inner: Format) -> (Shape, Weights) {
        let shape = match self {
            RandomShape::OneBillion => llama([16, 32, 8, 64], 2_048, 8_192, 128_256),
            RandomShape::EightBillion => llama([32, 32, 8, 128], 4_096, 14_336, 128_256),
        };
        let weights = Weights::random(&shape, self == RandomShape::OneBillion, outer, inner);
        (shape, weights)
    }
}

impl Shape {
    pub fn for_self_tests() -> Shape {
        llama([2, 3, 1, 64], 160, 288, 301)
    }
}

fn llama(
    [layers, heads, kv_heads, head_size]: [usize; 4],
    hidden: usize,
    feed_forward: usize,
    vocabulary: usize,
) -> Shape {
    let attention = Attention { layers, heads, kv_heads, head_size, frequencies: Vec::new() };
    let shape = Shape {
        architecture: Architecture::Llama,
        attention,
        hidden,
        feed_forward,
        vocabulary,
        context: 1 << 17,
        epsilon: 1e-5,
    };
    shape.with_rope_base(5e5).expect("these shapes are sound")
}

impl Weights {
    /// Each matrix leaves activations about as large as it finds them.
    pub fn random(shape: &Shape, is_tied: bool, outer: Format, inner: Format) -> Weights {
        let (mut random, mut pools) = (fastrand::Rng::with_seed(1), HashMap::<_, Arc<[u8]>>::new());
        let mut matrix = |format: Format, rows, width: usize| {
            let pool = pools.entry((format as u8, width)).or_insert_with(|| {
                let most = (3.0 / width as f32).sqrt();
                encode(
                    format,
                    &(0..DIFFERENT_ROWS * width)
                        .map(|_| (2.0 * random.f32() - 1.0) * most)
                        .collect::<Vec<_>>(),
                )
                .into()
            });
            Tensor::repeating(
                Layout { format, rows, width },
                pool.clone(),
                random.usize(..DIFFERENT_ROWS),
            )
        };
        let Shape {
            hidden,
            feed_forward,
            vocabulary,
            attention: Attention { layers, heads, kv_heads, head_size, .. },
            ..
        } = *shape;
        let ones = encode(Format::F32, &vec![1.0; hidden]).into();
        let norm =
            Tensor::repeating(Layout { format: Format::F32, rows: 1, width: hidden }, ones, 0);
        let layer = |_| Layer {
            attention_norm: norm.clone(),
            qkv: [heads, kv_heads, kv_heads].map(|heads| matrix(inner, heads * head_size, hidden)),
            qkv_bias: None,
            head_norms: None,
            attention_out: matrix(inner, hidden, heads * head_size),
            feed_forward_norm: norm.clone(),
            gate_and_up: [(); 2].map(|()| matrix(inner, feed_forward, hidden)),
            down: matrix(inner, hidden, feed_forward),
        };
        Weights {
            layers: (0..layers).map(layer).collect(),
            embedding: matrix(outer, vocabulary, hidden),
            norm,
            head: (!is_tied).then(|| matrix(outer, vocabulary, hidden)),
        }
    }
}
