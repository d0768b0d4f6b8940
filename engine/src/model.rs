//! The one definition of the model, for every device. Llama, Qwen2 and Qwen3 differ only in whether
//! queries, keys and values have a bias, and whether heads are normalised.

use tacho_kernels::formats::{Format, Quantised, Rows};
use tacho_kernels::{Batch, Device, Epilogue, Error, Norm, Output};

use crate::Quant;
use crate::checkpoint::{Shape, Tensor, Weights};

/// A step this small waits for memory, so draft tokens ride almost free. In a larger one they take the
/// place of tokens that are certain.
pub(crate) const DRAFT_ROWS: usize = 8;

/// A model on some device.
pub(crate) trait Forward: Send {
    /// Stores the batch's keys and values in its pages, and gives its outputs.
    fn step(&mut self, batch: &Batch) -> Result<Vec<Output<'_>>, Error>;
}

/// What matrices of floats are made into. `None` leaves them as they are.
#[derive(Clone, Copy)]
pub(crate) struct Formats {
    /// The embedding and the head, which lose the most by rounding.
    pub outer: Option<Format>,
    pub inner: Option<Format>,
}

#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub pages: usize,
    pub step_tokens: usize,
    pub outputs: usize,
}

pub(crate) struct Model<D: Device> {
    embedding: D::Matrix,
    layers: Vec<Layer<D>>,
    norm: Norm<D::Vector>,
    head: Option<D::Matrix>,
    cache: D::Cache,
    residual: D::Buffer,
    qkv: D::Buffer,
    attended: D::Buffer,
    gated: D::Buffer,
    logits: D::Buffer,
}

struct Layer<D: Device> {
    attention_norm: Norm<D::Vector>,
    qkv: D::Matrix,
    qkv_bias: Option<D::Vector>,
    head_norms: Option<[Norm<D::Vector>; 2]>,
    attention_out: D::Matrix,
    feed_forward_norm: Norm<D::Vector>,
    gate_and_up: D::Matrix,
    down: D::Matrix,
}

impl<D: Device> Model<D> {
    pub fn load(
        device: &mut D,
        shape: &Shape,
        weights: &Weights,
        formats: Formats,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        let matrix = |device: &mut D, parts: &[Tensor], format| {
            let parts = parts.iter().map(|part| in_format(part, format)).collect::<Vec<_>>();
            device.matrix(&parts.iter().map(|part| part as &dyn Rows).collect::<Vec<_>>())
        };
        let vector = |device: &mut D, parts: &[Tensor]| {
            device
                .vector(&parts.iter().map(Tensor::values).collect::<Result<Vec<_>, _>>()?.concat())
        };
        let norm = |device: &mut D, weight: &Tensor| {
            Ok::<_, Error>(Norm { weight: vector(device, one(weight))?, epsilon: shape.epsilon })
        };
        let on = device;
        let mut layers = Vec::new();
        for layer in &weights.layers {
            layers.push(Layer {
                attention_norm: norm(on, &layer.attention_norm)?,
                qkv: matrix(on, &layer.qkv, formats.inner)?,
                qkv_bias: layer.qkv_bias.as_ref().map(|parts| vector(on, parts)).transpose()?,
                head_norms: match &layer.head_norms {
                    Some([queries, keys]) => Some([norm(on, queries)?, norm(on, keys)?]),
                    None => None,
                },
                attention_out: matrix(on, one(&layer.attention_out), formats.inner)?,
                feed_forward_norm: norm(on, &layer.feed_forward_norm)?,
                gate_and_up: matrix(on, &layer.gate_and_up, formats.inner)?,
                down: matrix(on, one(&layer.down), formats.inner)?,
            });
        }
        let attention = &shape.attention;
        let rows = capacity.step_tokens;
        Ok(Model {
            layers,
            embedding: matrix(on, one(&weights.embedding), formats.outer)?,
            norm: norm(on, &weights.norm)?,
            head: weights
                .head
                .as_ref()
                .map(|head| matrix(on, one(head), formats.outer))
                .transpose()?,
            cache: on.cache(attention, capacity.pages)?,
            residual: on.buffer(rows, shape.hidden)?,
            qkv: on.buffer(rows, attention.qkv_width())?,
            attended: on.buffer(rows, attention.heads * attention.head_size)?,
            gated: on.buffer(rows, shape.feed_forward)?,
            logits: on.buffer(capacity.outputs, shape.vocabulary)?,
        })
    }

    pub fn step(&mut self, device: &mut D, batch: &Batch) -> Result<Vec<Output<'_>>, Error> {
        let Model { cache, residual, qkv, attended, gated, logits, .. } = self;
        device.embed(&self.embedding, batch, residual);
        for (number, layer) in self.layers.iter().enumerate() {
            let bias = layer.qkv_bias.as_ref();
            device.matmul(
                residual,
                Some(&layer.attention_norm),
                &layer.qkv,
                Epilogue::Store { bias },
                qkv,
            );
            device.attend(qkv, layer.head_norms.as_ref(), (cache, number), batch, attended);
            // With its last keys and values stored, a row matters only if its logits do.
            if number + 1 == self.layers.len() {
                device.keep_outputs(attended, batch);
                device.keep_outputs(residual, batch);
            }
            device.matmul(attended, None, &layer.attention_out, Epilogue::Add, residual);
            device.matmul(
                residual,
                Some(&layer.feed_forward_norm),
                &layer.gate_and_up,
                Epilogue::Gate,
                gated,
            );
            device.matmul(gated, None, &layer.down, Epilogue::Add, residual);
        }
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        device.matmul(residual, Some(&self.norm), head, Epilogue::Store { bias: None }, logits);
        device.outputs(logits, batch)
    }
}

impl<D: Device> Forward for (Model<D>, D) {
    fn step(&mut self, batch: &Batch) -> Result<Vec<Output<'_>>, Error> {
        self.0.step(&mut self.1, batch)
    }
}

impl Formats {
    pub fn of(quant: Quant) -> Formats {
        match quant {
            Quant::None => Formats { outer: None, inner: None },
            Quant::Q8_0 => Formats { outer: Some(Format::Q8_0), inner: Some(Format::Q8_0) },
            Quant::Q4_0 => Formats { outer: Some(Format::Q8_0), inner: Some(Format::Q4_0) },
        }
    }
}

/// A matrix stays as it is if it is quantised already, or its rows are not whole blocks.
pub(crate) fn in_format(tensor: &Tensor, format: Option<Format>) -> Quantised<Tensor> {
    let stored = tensor.layout();
    let applies = |format: &Format| {
        !stored.format.is_quantised() && stored.width.is_multiple_of(format.unit().0)
    };
    Quantised(tensor.clone(), format.filter(applies).unwrap_or(stored.format))
}

fn one(tensor: &Tensor) -> &[Tensor] {
    std::slice::from_ref(tensor)
}
