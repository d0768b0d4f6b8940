//! Assembles attention layers and gated delta nets.

use tacho_kernels::{Attention, DeltaRule, Heads, Mask, Norm};

use super::assembler::{Assembler, Loader, Role};
use super::{BodyOf, names};
use crate::checkpoint::Tensor;
use crate::checkpoint::family::{HeadNorms, Quirks};
use crate::checkpoint::weights::{Body, Operation};
use crate::error::Result;

impl<L: Loader> Assembler<'_, L> {
    pub(super) fn attention(
        &mut self,
        shape: usize,
        layer: usize,
        shares_keys: bool,
    ) -> Result<BodyOf<L>> {
        let model = self.shape;
        let attention = &model.attention[shape];
        let mut parts = self.projections(attention, shares_keys)?;
        let mut gate = None;
        if model.family.has_attention_gate {
            let [queries, gates] = parts[0].deinterleave(attention.head_size);
            parts[0] = queries;
            gate = Some(self.loader.matrix(&[gates], Role::Layer)?);
        }
        let pairs_rope_rows = model.family.pairs_rope_rows && self.is_gguf();
        if pairs_rope_rows {
            for (part, heads) in parts.iter_mut().zip([attention.heads, attention.kv_heads]) {
                *part = part.pick(heads * attention.head_size, unpaired(attention.head_size));
            }
        }
        let has_bias = model.family.has_qkv_bias || self.has_bias(names::QUERIES);
        let bias =
            has_bias.then(|| self.qkv_bias(attention, parts.len(), pairs_rope_rows)).transpose()?;
        let operation = Operation::Attention {
            qkv: self.joined(&parts, bias, Role::Layer)?,
            heads: self.heads(attention, shares_keys)?,
            gate,
            shape,
            layer,
        };
        let output = self.linear(
            names::ATTENTION_OUTPUT,
            model.hidden,
            attention.query_width(),
            Role::Layer,
        )?;
        Ok(Body::Projected(operation, output))
    }

    /// The queries', and unless the layer shares keys, the keys' and the values'.
    fn projections(&mut self, attention: &Attention, shares_keys: bool) -> Result<Vec<Tensor>> {
        let family = self.shape.family;
        let hidden = self.shape.hidden;
        let queries = attention.query_width() * if family.has_attention_gate { 2 } else { 1 };
        let keys = attention.kv_heads * attention.head_size;
        if self.has(names::QKV) && !shares_keys {
            let all = self.weight(names::QKV, queries + 2 * keys, hidden)?;
            let ends = [0, queries, queries + keys, queries + 2 * keys];
            return Ok(ends.array_windows().map(|&[start, end]| all.slice(start..end)).collect());
        }
        let queries = self.weight(names::QUERIES, queries, hidden)?;
        if shares_keys {
            // Some files have these tensors all the same.
            for unused in [names::KEYS, names::VALUES, names::KEY_NORM] {
                self.index.discard(&self.weight_name(unused));
            }
            return Ok(vec![queries]);
        }
        let key_part = self.weight(names::KEYS, keys, hidden)?;
        // Gemma 4's full layers may take their values from the keys' projection.
        let may_share = family.quirks == Quirks::Gemma4 && attention.mask == Mask::Causal;
        let values = if may_share && !self.has(names::VALUES) {
            key_part.clone()
        } else {
            self.weight(names::VALUES, keys, hidden)?
        };
        Ok(vec![queries, key_part, values])
    }

    fn qkv_bias(
        &mut self,
        attention: &Attention,
        parts: usize,
        pairs_rope_rows: bool,
    ) -> Result<L::Vector> {
        let size = attention.head_size;
        let all = [
            (names::QUERIES, attention.heads),
            (names::KEYS, attention.kv_heads),
            (names::VALUES, attention.kv_heads),
        ];
        let tensors = all[..parts].iter().map(|&(name, heads)| self.bias(name, 1, heads * size));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        self.loader.vector(|| {
            let mut joined = Vec::new();
            for (number, tensor) in tensors.iter().enumerate() {
                let values = tensor.values()?;
                let place =
                    |at| if pairs_rope_rows && number < 2 { unpaired(size)(at) } else { at };
                joined.extend((0..values.len()).map(|at| values[place(at)]));
            }
            Ok(joined)
        })
    }

    fn heads(&mut self, attention: &Attention, shares_keys: bool) -> Result<Heads<L::Vector>> {
        let family = self.shape.family;
        let size = attention.head_size;
        let mut heads = Heads { shares_keys, ..Heads::default() };
        if family.head_norms != HeadNorms::None {
            heads.query_norm = Some(self.norm(names::QUERY_NORM, size)?);
            heads.key_norm =
                (!shares_keys).then(|| self.norm(names::KEY_NORM, size)).transpose()?;
        }
        if family.head_norms == HeadNorms::All {
            heads.value_norm =
                Some(Norm::rms(self.loader.vector(|| Ok(vec![1.0; size]))?, self.shape.epsilon));
        }
        if family.quirks == Quirks::GptOss {
            heads.sinks = Some(self.named_vector(names::SINKS, attention.heads, |sink| sink)?);
        }
        Ok(heads)
    }

    pub(super) fn delta_net(&mut self, layer: usize) -> Result<BodyOf<L>> {
        let hidden = self.shape.hidden;
        let shape =
            self.shape.recurrence.as_ref().expect("a model with a recurrent layer has its shape");
        let channels = shape.channels();
        let heads = shape.value_heads;
        let mut parts = if self.has(names::DELTA_CHANNELS_AND_GATES) {
            vec![self.weight(
                names::DELTA_CHANNELS_AND_GATES,
                channels + shape.output_width(),
                hidden,
            )?]
        } else {
            let first = self.weight(names::DELTA_CHANNELS, channels, hidden)?;
            vec![first, self.weight(names::DELTA_GATES, shape.output_width(), hidden)?]
        };
        // These are one part, since only a matrix's last part may have any number of rows.
        parts.push(if self.has(names::DELTA_B_AND_A) {
            self.weight(names::DELTA_B_AND_A, 2 * heads, hidden)?
        } else {
            let b = self.weight(names::DELTA_B, heads, hidden)?;
            Tensor::stacked(vec![b, self.weight(names::DELTA_A, heads, hidden)?])
        });

        let by_channel = self.weight(names::CONVOLUTION, channels, shape.taps)?;
        let convolution = self.loader.vector(|| {
            let values = by_channel.values()?;
            Ok((0..values.len())
                .map(|at| values[at % channels * shape.taps + at / channels])
                .collect())
        })?;
        // Safetensors have the logarithm of the rate's size.
        let is_rate = self.is_gguf();
        let rule = DeltaRule {
            convolution,
            decay_rate: self.named_vector(names::DECAY_RATE, heads, |value| {
                if is_rate { value } else { -value.exp() }
            })?,
            decay_bias: self.named_vector(names::DECAY_BIAS, heads, |bias| bias)?,
            norm: Norm::rms(
                self.named_vector(names::DELTA_NORM, shape.value_size, |weight| weight)?,
                self.shape.epsilon,
            ),
        };
        let operation =
            Operation::DeltaNet { input: self.joined(&parts, None, Role::Layer)?, rule, layer };
        Ok(Body::Projected(
            operation,
            self.linear(names::DELTA_OUTPUT, hidden, shape.output_width(), Role::Layer)?,
        ))
    }
}

/// Where a row lies in a file that has the two rows that RoPE rotates together side by side.
fn unpaired(head_size: usize) -> impl Fn(usize) -> usize {
    move |row| {
        let within = row % head_size;
        row - within + within % (head_size / 2) * 2 + within / (head_size / 2)
    }
}
