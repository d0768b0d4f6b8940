//! Puts a model on a device, with as much room for keys and values as it should have.

use std::collections::HashMap;
use std::fmt;

use bytesize::ByteSize;
use tacho_kernels::formats::{Format, Rows};
use tacho_kernels::{Batch, Device, Error, PAGE_TOKENS, Run, SamplingParams};

use crate::Settings;
use crate::checkpoint::{Shape, Weights};
use crate::devices::AnyDevice;
use crate::error::{LACK_OF_MEMORY, Result, refuse};
use crate::model::{Capacity, DRAFT_ROWS, Formats, Forward, Model, in_format};

/// Unless told otherwise, keys and values in the machine's own memory get room for so many full contexts,
/// within both limits below.
const DEFAULT_CONTEXTS: usize = 4;
const MAX_DEFAULT_KV_BYTES: u64 = 8 << 30;
const SHARE_OF_FREE_MEMORY: u64 = 2;

/// On a GPU they get a full context for each sequence, within this share of what is left.
const TENTHS_OF_GPU_MEMORY: u64 = 9;

/// Memory kept free for activations, the tokeniser and the rest of the process.
const SPARE_BYTES: u64 = 64 << 20;
/// GPU memory kept free for graphs, weights on their way to cuBLAS, and the rounding of allocations.
const SPARE_GPU_BYTES: u64 = 384 << 20;

/// The tokens of one step, which takes about as long as a stream can be held up without its reader noticing.
const STEP_TOKENS: usize = 256;
const GPU_STEP_TOKENS: usize = 1_024;

const LESS_MEMORY: &str = "choose a smaller model, quant, context or kv_tokens";

pub(crate) struct Placed {
    pub model: Box<dyn Forward>,
    pub capacity: Capacity,
    pub summary: Summary,
}

/// What was loaded.
#[derive(Clone, Debug)]
pub struct Summary {
    pub name: String,
    pub architecture: String,
    pub parameters: usize,
    /// The one that most weights have on the device.
    pub format: Format,
    pub device: String,
    pub context: usize,
    pub kv_tokens: usize,
    pub kv_bytes_per_token: usize,
    /// What decoding one token reads of the weights.
    pub bytes_per_step: usize,
}

/// A model that is not yet anywhere.
pub(crate) struct ModelSpec<'a> {
    pub name: String,
    pub shape: &'a Shape,
    pub weights: &'a Weights,
    pub formats: Formats,
}

impl ModelSpec<'_> {
    pub fn place(self, device: AnyDevice, settings: &Settings) -> Result<Placed> {
        match device {
            AnyDevice::Cpu(device) => self.place_on(device, settings),
            AnyDevice::Cuda(device) => self.place_on(device, settings),
        }
    }

    pub fn place_on<D: Device>(self, mut device: D, settings: &Settings) -> Result<Placed> {
        let sizes = Sizes::on(&device, &self);
        let ModelSpec { name, shape, weights, formats } = self;
        let head_size = shape.attention.head_size;
        if head_size > D::MAX_HEAD_SIZE {
            refuse!(
                "{name} has heads of {head_size}, and {} takes up to {}; use the device cpu",
                device.name(),
                D::MAX_HEAD_SIZE
            );
        }
        let max_sequences = usize::from(settings.max_sequences.get());
        let usual = if D::IS_DEDICATED { GPU_STEP_TOKENS } else { STEP_TOKENS };
        // Every running sequence has a token in every step.
        let step_tokens =
            settings.step_tokens.map_or(usual, |tokens| tokens.get().into()).max(max_sequences);
        let outputs = step_tokens.min(max_sequences + DRAFT_ROWS);
        let spare =
            if D::IS_DEDICATED { working_bytes(shape, step_tokens, outputs) } else { SPARE_BYTES };
        let (context, kv_tokens) =
            size_kv_cache(&device, shape, settings, sizes.bytes as u64, spare)?;
        let capacity = Capacity { pages: kv_tokens / PAGE_TOKENS, step_tokens, outputs };
        let summary = Summary {
            name,
            architecture: shape.architecture.to_string(),
            parameters: sizes.parameters,
            format: sizes.format,
            device: device.name(),
            context,
            kv_tokens,
            kv_bytes_per_token: shape.attention.bytes_per_token(),
            bytes_per_step: sizes.bytes_per_step,
        };
        let loaded =
            Model::load(&mut device, shape, weights, formats, capacity).and_then(|mut model| {
                if D::IS_DEDICATED {
                    model.step(&mut device, &largest_step(capacity))?;
                }
                Ok(model)
            });
        match loaded {
            Ok(model) => Ok(Placed { model: Box::new((model, device)), capacity, summary }),
            Err(cause @ Error::OutOfMemory(_)) => {
                refuse!("{LACK_OF_MEMORY} on {}: {cause}; {LESS_MEMORY}", summary.device)
            }
            Err(cause) => refuse!("{} cannot be loaded: {cause}", summary.name),
        }
    }
}

/// A GPU takes its working memory, and cuBLAS loads its kernels, when they are first needed. This step
/// has that happen before any client waits for it. Nothing reads the pages that it fills.
fn largest_step(Capacity { pages, step_tokens, outputs }: Capacity) -> Batch {
    let tokens = step_tokens.min(pages * PAGE_TOKENS);
    let run = |first: usize| Run {
        tokens: (tokens - first).min(2 * PAGE_TOKENS),
        position: 0,
        pages: vec![(first / PAGE_TOKENS) as u32, (first / PAGE_TOKENS + 1) as u32],
    };
    Batch {
        tokens: vec![0; tokens],
        runs: (0..tokens).step_by(2 * PAGE_TOKENS).map(run).collect(),
        outputs: (0..outputs.min(tokens)).collect(),
        samples: vec![Some(SamplingParams::greedy())],
    }
}

/// A step's activations, their products and their halves; and its logits, their products and the sampler's lists.
fn working_bytes(shape: &Shape, step_tokens: usize, outputs: usize) -> u64 {
    let floats = 2 * shape.hidden + 3 * shape.attention.qkv_width() + 5 * shape.feed_forward;
    SPARE_GPU_BYTES + 4 * (step_tokens * floats + 7 * outputs * shape.vocabulary) as u64
}

struct Sizes {
    parameters: usize,
    bytes: usize,
    bytes_per_step: usize,
    format: Format,
}

impl Sizes {
    fn on(device: &impl Device, ModelSpec { weights, formats, .. }: &ModelSpec) -> Sizes {
        let kept = |parts: &[_], format| {
            let parts =
                parts.iter().map(|part| in_format(part, format).layout()).collect::<Vec<_>>();
            device
                .resident_formats(&parts)
                .into_iter()
                .zip(parts)
                .map(|((format, bytes), part)| (format, part.rows * part.width, bytes))
                .collect::<Vec<_>>()
        };
        let (outer, inner) = weights.matrices();
        let outer = outer.flat_map(|parts| kept(parts, formats.outer)).collect::<Vec<_>>();
        let inner = inner.flat_map(|parts| kept(parts, formats.inner)).collect::<Vec<_>>();
        let bytes = outer.iter().chain(&inner).map(|&(_, _, bytes)| bytes).sum();
        Sizes {
            parameters: outer.iter().chain(&inner).map(|&(_, count, _)| count).sum(),
            bytes,
            bytes_per_step: bytes - if weights.head.is_some() { outer[0].2 } else { 0 },
            format: commonest(inner.iter().map(|&(format, count, _)| (format, count))),
        }
    }
}

/// The format that has the most weights.
pub(crate) fn commonest(parts: impl Iterator<Item = (Format, usize)>) -> Format {
    let mut counts = HashMap::<u8, (usize, Format)>::new();
    for (format, weights) in parts {
        counts.entry(format as u8).or_insert((0, format)).0 += weights;
    }
    counts
        .into_iter()
        .max_by_key(|(number, total)| (total.0, *number))
        .map_or(Format::F32, |(_, (_, format))| format)
}

/// The context, and the tokens that there is room for in all.
fn size_kv_cache<D: Device>(
    device: &D,
    shape: &Shape,
    settings: &Settings,
    weight_bytes: u64,
    spare: u64,
) -> Result<(usize, usize)> {
    let [context, kv_tokens] = [settings.context, settings.kv_tokens]
        .map(|setting| setting.map(|tokens| tokens.get() as usize));
    let per_token = shape.attention.bytes_per_token() as u64;
    let free = device.free_memory();
    let left = free.map_or(u64::MAX, |free| free.saturating_sub(weight_bytes + spare));
    let (contexts, affordable) = if D::IS_DEDICATED {
        (settings.max_sequences.get().into(), left / 10 * TENTHS_OF_GPU_MEMORY)
    } else {
        (DEFAULT_CONTEXTS, (left / SHARE_OF_FREE_MEMORY).min(MAX_DEFAULT_KV_BYTES))
    };
    let usual = (context.unwrap_or(shape.context) * contexts)
        .min((affordable / per_token) as usize)
        .max(context.unwrap_or(256));
    let kv_tokens = kv_tokens.unwrap_or(usual).next_multiple_of(PAGE_TOKENS);
    let context = context.unwrap_or(shape.context.min(kv_tokens));

    let kv_bytes = (kv_tokens as u64).saturating_mul(per_token);
    if context > shape.context {
        refuse!(
            "a context of {context} is more than the {} tokens that the model was made for",
            shape.context
        );
    } else if context > kv_tokens {
        refuse!("a context of {context} does not fit in kv_tokens of {kv_tokens}");
    } else if kv_bytes > left {
        let [weights, spare, kv, free] =
            [weight_bytes, spare, kv_bytes, free.unwrap_or(0)].map(ByteSize);
        refuse!(
            "{LACK_OF_MEMORY} on {}: the weights need {weights}, working on them {spare}, and {kv_tokens} tokens \
             of keys and values {kv}, but {free} is free; {LESS_MEMORY}{}",
            device.name(),
            if D::IS_DEDICATED { ", or the device cpu" } else { "" }
        );
    }
    Ok((context, kv_tokens))
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary { architecture, format, device, context, kv_tokens, .. } = self;
        let size = match self.parameters as f64 {
            billions @ 1e9.. => format!("{:.1}B", billions / 1e9),
            millions => format!("{:.0}M", (millions / 1e6).max(1.0)),
        };
        write!(
            out,
            "{architecture} {size} in {format} on {device}; context {context}, of {kv_tokens} tokens in all"
        )
    }
}
