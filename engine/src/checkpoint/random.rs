//! Models that need no file: the shapes of real ones, with weights that are noise.

use std::collections::HashMap;
use std::sync::Arc;

use tacho_kernels::formats::{Format, Layout, encode};
use tacho_kernels::{Attention, Rope};

use super::family::LLAMA;
use super::index::Index;
use super::{Naming, Shape, Tensor, Tensors};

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

struct Llama {
    layers: usize,
    /// The heads, those for keys and values, and their size.
    heads: [usize; 3],
    hidden: usize,
    feed_forward: usize,
    vocabulary: usize,
    is_tied: bool,
}

impl RandomShape {
    pub(crate) fn build(self, outer: Format, inner: Format) -> Tensors {
        let vocabulary = 128_256;
        let llama = match self {
            RandomShape::OneBillion => Llama {
                layers: 16,
                heads: [32, 8, 64],
                hidden: 2_048,
                feed_forward: 8_192,
                vocabulary,
                is_tied: true,
            },
            RandomShape::EightBillion => Llama {
                layers: 32,
                heads: [32, 8, 128],
                hidden: 4_096,
                feed_forward: 14_336,
                vocabulary,
                is_tied: false,
            },
        };
        llama.build(outer, inner)
    }
}

impl Tensors {
    pub fn for_self_tests() -> Tensors {
        let llama = Llama {
            layers: 2,
            heads: [3, 1, 64],
            hidden: 160,
            feed_forward: 288,
            vocabulary: 301,
            is_tied: false,
        };
        llama.build(Format::BF16, Format::Q8_0)
    }
}

impl Llama {
    /// Each matrix leaves activations about as large as it finds them.
    fn build(self, outer: Format, inner: Format) -> Tensors {
        let Llama {
            layers,
            heads: [heads, kv_heads, head_size],
            hidden,
            feed_forward,
            vocabulary,
            is_tied,
        } = self;
        let mut random = fastrand::Rng::with_seed(1);
        let mut pools = HashMap::<_, Arc<[u8]>>::new();
        let mut matrix = |format: Format, rows, width: usize| {
            let pool = pools.entry((format as u8, width)).or_insert_with(|| {
                let most = (3.0 / width as f32).sqrt();
                let values = (0..DIFFERENT_ROWS * width).map(|_| (2.0 * random.f32() - 1.0) * most);
                encode(format, &values.collect::<Vec<_>>()).into()
            });
            Tensor::repeating(
                Layout { format, rows, width },
                pool.clone(),
                random.usize(..DIFFERENT_ROWS),
            )
        };
        let ones = encode(Format::F32, &vec![1.0; hidden]).into();
        let norm =
            Tensor::repeating(Layout { format: Format::F32, rows: 1, width: hidden }, ones, 0);

        let mut shape = Shape::new(&LLAMA, hidden, vocabulary, 1 << 17, 1e-5);
        let mut index = Index::default();
        for number in 0..layers {
            let attention = Attention::new(heads, kv_heads, head_size, Rope::plain(5e5, head_size));
            shape.add_attention(attention, false, feed_forward).expect("no layer shares keys");
            for (name, tensor) in [
                ("attn_norm", norm.clone()),
                ("attn_q", matrix(inner, heads * head_size, hidden)),
                ("attn_k", matrix(inner, kv_heads * head_size, hidden)),
                ("attn_v", matrix(inner, kv_heads * head_size, hidden)),
                ("attn_output", matrix(inner, hidden, heads * head_size)),
                ("ffn_norm", norm.clone()),
                ("ffn_gate", matrix(inner, feed_forward, hidden)),
                ("ffn_up", matrix(inner, feed_forward, hidden)),
                ("ffn_down", matrix(inner, hidden, feed_forward)),
            ] {
                index.insert(format!("blk.{number}.{name}.weight"), tensor);
            }
        }
        index.insert("token_embd.weight".into(), matrix(outer, vocabulary, hidden));
        index.insert("output_norm.weight".into(), norm);
        if !is_tied {
            index.insert("output.weight".into(), matrix(outer, vocabulary, hidden));
        }
        Tensors { shape, index, naming: Naming::Gguf }
    }
}
