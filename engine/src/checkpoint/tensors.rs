//! Where each of a model's tensors lies in its files.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::slice::from_ref;
use std::sync::Arc;

use tacho_kernels::formats::{Format, Layout, Rows};

use super::{Architecture, Shape};
use crate::error::{LoadError, Result, refuse};

#[derive(Clone)]
pub(crate) struct Tensor {
    origin: Origin,
    layout: Layout,
    /// The size of a head whose rows are stored with the two that RoPE rotates together side by side.
    paired_heads: Option<usize>,
}

#[derive(Clone)]
enum Origin {
    /// The file is read, not mapped, so one that changes meanwhile gives an error and not a crash.
    File { file: Arc<File>, offset: u64 },
    /// A few rows, repeated to fill the tensor.
    Repeating { rows: Arc<[u8]>, first: usize },
}

pub(crate) struct Weights {
    pub embedding: Tensor,
    pub layers: Vec<Layer>,
    pub norm: Tensor,
    /// `None` where it is the embedding.
    pub head: Option<Tensor>,
}

pub(crate) struct Layer {
    pub attention_norm: Tensor,
    pub qkv: [Tensor; 3],
    pub qkv_bias: Option<[Tensor; 3]>,
    pub head_norms: Option<[Tensor; 2]>,
    pub attention_out: Tensor,
    pub feed_forward_norm: Tensor,
    pub gate_and_up: [Tensor; 2],
    pub down: Tensor,
}

/// A file's tensors by name.
#[derive(Default)]
pub(super) struct Index(pub HashMap<String, Tensor>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Naming {
    Transformers,
    Gguf,
}

impl Index {
    /// `dimensions` go from the outermost in.
    pub fn add(
        &mut self,
        name: String,
        (file, file_size): (&Arc<File>, u64),
        offset: u64,
        format: Format,
        dimensions: &[u64],
    ) -> Result<u64> {
        let (rows, width) = match *dimensions {
            [width] => (1, width),
            [rows, width] => (rows, width),
            _ => refuse!(
                "the tensor {name:?} has {} dimensions, which no supported model's has",
                dimensions.len()
            ),
        };
        let (weights, bytes) = format.unit();
        let size = (width / weights as u64)
            .checked_mul(bytes as u64)
            .and_then(|row| row.checked_mul(rows));
        let Some(size) =
            size.filter(|size| offset.checked_add(*size).is_some_and(|end| end <= file_size))
        else {
            refuse!(
                "the file is cut short or corrupt: the tensor {name:?} lies beyond its {file_size} bytes"
            )
        };
        if size == 0 || !width.is_multiple_of(weights as u64) {
            refuse!("the file is corrupt: the tensor {name:?} has rows of {width}, in {format}");
        }
        let layout = Layout { format, rows: rows as usize, width: width as usize };
        let origin = Origin::File { file: file.clone(), offset };
        self.0.insert(name, Tensor { origin, layout, paired_heads: None });
        Ok(size)
    }

    /// Fails if a tensor is missing, has the wrong size, or is left over.
    pub fn into_weights(mut self, shape: &Shape, naming: Naming, is_tied: bool) -> Result<Weights> {
        let hidden = shape.hidden;
        let inner = shape.feed_forward;
        let size = shape.attention.head_size;
        let [queries, keys] =
            [shape.attention.heads, shape.attention.kv_heads].map(|heads| heads * size);
        let is_paired = naming == Naming::Gguf && shape.architecture == Architecture::Llama;
        let mut layers = Vec::new();
        for number in 0..shape.attention.layers {
            let prefix = format!("{}.{number}", ["model.layers", "blk"][naming as usize]);
            let mut take = |names: [&str; 2], kind: &str, rows, width| {
                self.take(&format!("{prefix}.{}.{kind}", names[naming as usize]), rows, width)
            };
            let q = ["self_attn.q_proj", "attn_q"];
            let k = ["self_attn.k_proj", "attn_k"];
            let v = ["self_attn.v_proj", "attn_v"];
            let mut qkv = [
                take(q, "weight", queries, hidden)?,
                take(k, "weight", keys, hidden)?,
                take(v, "weight", keys, hidden)?,
            ];
            for tensor in qkv[..2].iter_mut() {
                tensor.paired_heads = is_paired.then_some(size);
            }
            layers.push(Layer {
                attention_norm: take(["input_layernorm", "attn_norm"], "weight", 1, hidden)?,
                qkv,
                qkv_bias: match shape.architecture {
                    Architecture::Qwen2 => Some([
                        take(q, "bias", 1, queries)?,
                        take(k, "bias", 1, keys)?,
                        take(v, "bias", 1, keys)?,
                    ]),
                    _ => None,
                },
                head_norms: match shape.architecture {
                    Architecture::Qwen3 => Some([
                        take(["self_attn.q_norm", "attn_q_norm"], "weight", 1, size)?,
                        take(["self_attn.k_norm", "attn_k_norm"], "weight", 1, size)?,
                    ]),
                    _ => None,
                },
                attention_out: take(
                    ["self_attn.o_proj", "attn_output"],
                    "weight",
                    hidden,
                    queries,
                )?,
                feed_forward_norm: take(
                    ["post_attention_layernorm", "ffn_norm"],
                    "weight",
                    1,
                    hidden,
                )?,
                gate_and_up: [
                    take(["mlp.gate_proj", "ffn_gate"], "weight", inner, hidden)?,
                    take(["mlp.up_proj", "ffn_up"], "weight", inner, hidden)?,
                ],
                down: take(["mlp.down_proj", "ffn_down"], "weight", hidden, inner)?,
            });
        }
        let [embedding, norm, head] = match naming {
            Naming::Transformers => {
                ["model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"]
            }
            Naming::Gguf => ["token_embd.weight", "output_norm.weight", "output.weight"],
        };
        // A tied model's files may have its one matrix under either name, or under both.
        let has_embedding = self.0.contains_key(embedding);
        let has_head = self.0.contains_key(head);
        let embedding = if is_tied && has_head && !has_embedding { head } else { embedding };
        let embedding = self.take(embedding, shape.vocabulary, hidden)?;
        let head = (!is_tied || (has_embedding && has_head))
            .then(|| self.take(head, shape.vocabulary, hidden))
            .transpose()?;
        // Where the two differ, Transformers takes the config to be wrong, and keeps the head.
        let head = match head {
            Some(head) if is_tied && head.is_copy_of(&embedding)? => None,
            head => head,
        };
        let weights = Weights { embedding, layers, norm: self.take(norm, 1, hidden)?, head };
        // Old checkpoints keep RoPE's frequencies, though they follow from the config.
        match self.0.keys().filter(|name| !name.ends_with("rotary_emb.inv_freq")).min() {
            Some(name) => refuse!(
                "this variant of {} is not supported: it has a tensor {name:?}",
                shape.architecture
            ),
            None => Ok(weights),
        }
    }

    pub fn take(&mut self, name: &str, rows: usize, width: usize) -> Result<Tensor> {
        match self.0.remove(name) {
            None => refuse!("the tensor {name:?} is missing"),
            Some(tensor) if (tensor.layout.rows, tensor.layout.width) == (rows, width) => {
                Ok(tensor)
            }
            Some(Tensor { layout, .. }) => refuse!(
                "the tensor {name:?} is {} by {}, but the model's settings make it {rows} by {width}",
                layout.rows,
                layout.width
            ),
        }
    }
}

impl Weights {
    /// The parts of the embedding and the head, and then of each of the layers' own.
    pub fn matrices(&self) -> (impl Iterator<Item = &[Tensor]>, impl Iterator<Item = &[Tensor]>) {
        let inner = self.layers.iter().flat_map(|layer| {
            [
                &layer.qkv[..],
                &layer.gate_and_up,
                from_ref(&layer.attention_out),
                from_ref(&layer.down),
            ]
        });
        ([&self.embedding].into_iter().chain(&self.head).map(from_ref), inner)
    }
}

impl Tensor {
    pub(super) fn repeating(layout: Layout, rows: Arc<[u8]>, first: usize) -> Tensor {
        Tensor { origin: Origin::Repeating { rows, first }, layout, paired_heads: None }
    }

    fn is_copy_of(&self, other: &Tensor) -> Result<bool> {
        const ROWS_AT_ONCE: usize = 256;
        if self.layout != other.layout {
            return Ok(false);
        }
        for first in (0..self.layout.rows).step_by(ROWS_AT_ONCE) {
            let rows = first..self.layout.rows.min(first + ROWS_AT_ONCE);
            let bytes_of = |tensor: &Tensor| {
                let mut bytes = vec![0; rows.len() * self.layout.row_bytes()];
                let read = tensor.read(rows.clone(), &mut bytes);
                read.map(|()| bytes).map_err(|cause| LoadError(cause.to_string()))
            };
            if bytes_of(self)? != bytes_of(other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn values(&self) -> io::Result<Vec<f32>> {
        <dyn Rows>::floats(self, 0..self.layout.rows)
    }
}

impl Rows for Tensor {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let length = self.layout.row_bytes();
        let read = |bytes: &mut [u8], row: usize| match &self.origin {
            Origin::File { file, offset } => {
                file.read_exact_at(bytes, offset + (row * length) as u64)
            }
            Origin::Repeating { rows, first } => {
                let repeated =
                    rows.chunks_exact(length).cycle().skip((first + row) % (rows.len() / length));
                for (to, from) in bytes.chunks_exact_mut(length).zip(repeated) {
                    to.copy_from_slice(from);
                }
                Ok(())
            }
        };
        let Some(size) = self.paired_heads else { return read(bytes, rows.start) };
        rows.zip(bytes.chunks_exact_mut(length)).try_for_each(|(row, bytes)| {
            let head = row / size;
            let within = row % size;
            read(bytes, head * size + within % (size / 2) * 2 + within / (size / 2))
        })
    }
}
