//! From settings to a model on a device: which device, which formats, and how much room.

use std::collections::HashMap;
use std::fmt;
use std::num::NonZeroU16;

use bytesize::ByteSize;
use tacho_kernels::cpu::Instructions;
use tacho_kernels::formats::{Format, Rows};
use tacho_kernels::{Cpu, Device, PAGE_TOKENS};

use crate::checkpoint::{Checkpoint, Defaults, Shape, Weights};
use crate::error::{Result, refuse};
use crate::model::{Capacity, Formats, Forward, Model, in_format};
use crate::settings::{DeviceChoice, Quant, Settings};
use crate::source::Source;
use crate::text::{Template, Vocabulary};

/// Beyond this many, threads wait for memory and for each other.
const MAX_DEFAULT_THREADS: usize = 32;

/// Unless told otherwise, keys and values get room for so many full contexts, within both limits below.
const DEFAULT_CONTEXTS: usize = 4;
const MAX_DEFAULT_KV_BYTES: u64 = 8 << 30;
const SHARE_OF_FREE_MEMORY: u64 = 2;

/// For activations, the tokeniser and the rest of the process.
const SPARE_BYTES: u64 = 64 << 20;

pub(crate) struct Loaded {
    pub model: Box<dyn Forward>,
    pub capacity: Capacity,
    pub summary: Summary,
    pub vocabulary: Vocabulary,
    pub template: Option<Template>,
    pub defaults: Defaults,
}

/// What was loaded.
#[derive(Clone, Debug)]
pub struct Summary {
    pub name: String,
    pub architecture: String,
    pub parameters: usize,
    /// The one that most weights have.
    pub format: Format,
    pub device: String,
    pub context: usize,
    pub kv_tokens: usize,
    pub kv_bytes_per_token: usize,
    /// What decoding one token reads of the weights.
    pub bytes_per_step: usize,
}

/// `TACHO_PORTABLE_KERNELS` leaves AVX2 unused, to show what another processor would do.
pub fn device(choice: DeviceChoice, threads: Option<NonZeroU16>) -> Result<Cpu> {
    if choice == DeviceChoice::Cuda {
        refuse!("this release has no CUDA back end; use the device cpu");
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = threads.map_or(cores.min(MAX_DEFAULT_THREADS), |threads| threads.get().into());
    let is_portable = std::env::var_os("TACHO_PORTABLE_KERNELS").is_some_and(|value| value == "1");
    Ok(Cpu::new(if is_portable { Instructions::PORTABLE } else { Instructions::best() }, threads)?)
}

pub(crate) fn load(settings: &Settings) -> Result<Loaded> {
    let load = || load_onto(device(settings.device, settings.threads)?, settings);
    // Reading a tokeniser leaves much freed memory, which other threads can use only once this one ends.
    let loaded = std::thread::scope(|scope| scope.spawn(load).join());
    loaded.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(crate) fn load_onto<D: Device>(device: D, settings: &Settings) -> Result<Loaded> {
    let (source, name) = Source::find(&settings.model)?;
    let usual = if matches!(source, Source::Gguf(_)) { Quant::None } else { Quant::Q8_0 };
    let Checkpoint { shape, weights, vocabulary, template, defaults } = Checkpoint::open(source)?;
    if template.is_none() {
        log::warn!("{name} has no chat template, so it serves only completions");
    }
    let formats = match settings.quant.unwrap_or(usual) {
        Quant::None => Formats { outer: None, inner: None },
        Quant::Q8_0 => Formats { outer: Some(Format::Q8_0), inner: Some(Format::Q8_0) },
        Quant::Q4_0 => Formats { outer: Some(Format::Q8_0), inner: Some(Format::Q4_0) },
    };
    let sizes = Sizes::of(&weights, formats);
    if let Some(asked) = formats.inner.filter(|asked| {
        sizes.format.is_quantised() && sizes.format != *asked && usual == Quant::None
    }) {
        refuse!(
            "{name} is already in {}, and is not quantised again to {asked}; leave out the quant",
            sizes.format
        );
    }
    let (context, kv_tokens) = room(&shape, settings, sizes.bytes as u64, device.free_memory())?;
    let max_sequences = usize::from(settings.max_sequences.get());
    // Every running sequence has a token in every step.
    let step_tokens = usize::from(settings.step_tokens.get()).max(max_sequences);
    let outputs = step_tokens.min(max_sequences * (1 + usize::from(settings.draft_tokens)));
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
    let model = match Model::load(device, &shape, &weights, formats, capacity) {
        Ok(model) => Box::new(model),
        Err(cause) => refuse!("{} cannot be loaded: {cause}", settings.model),
    };
    Ok(Loaded { model, capacity, summary, vocabulary, template, defaults })
}

struct Sizes {
    parameters: usize,
    bytes: usize,
    bytes_per_step: usize,
    format: Format,
}

impl Sizes {
    fn of(weights: &Weights, formats: Formats) -> Sizes {
        let (outer, inner) = weights.matrices();
        let outer = Vec::from_iter(outer.map(|tensor| in_format(tensor, formats.outer).layout()));
        let inner = Vec::from_iter(inner.map(|tensor| in_format(tensor, formats.inner).layout()));
        let mut counts = HashMap::<u8, usize>::new();
        inner
            .iter()
            .for_each(|it| *counts.entry(it.format as u8).or_default() += it.rows * it.width);
        let commonest =
            inner.iter().map(|it| it.format).max_by_key(|format| counts[&(*format as u8)]);
        let bytes = outer.iter().chain(&inner).map(|it| it.bytes()).sum();
        Sizes {
            parameters: outer.iter().chain(&inner).map(|it| it.rows * it.width).sum(),
            bytes,
            bytes_per_step: bytes - if weights.head.is_some() { outer[0].bytes() } else { 0 },
            format: commonest.unwrap_or(outer[0].format),
        }
    }
}

/// The context, and the tokens that there is room for in all.
fn room(
    shape: &Shape,
    settings: &Settings,
    weight_bytes: u64,
    free: Option<u64>,
) -> Result<(usize, usize)> {
    let [context, kv_tokens] =
        [settings.context, settings.kv_tokens].map(|it| it.map(|it| it.get() as usize));
    let per_token = shape.attention.bytes_per_token() as u64;
    let left = free.map_or(u64::MAX, |free| free.saturating_sub(weight_bytes + SPARE_BYTES));
    let affordable = ((left / SHARE_OF_FREE_MEMORY).min(MAX_DEFAULT_KV_BYTES) / per_token) as usize;
    let usual = (context.unwrap_or(shape.context) * DEFAULT_CONTEXTS)
        .min(affordable)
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
        let [weights, kv, free] = [weight_bytes, kv_bytes, free.unwrap_or(0)].map(ByteSize);
        refuse!(
            "there is too little memory: the weights need {weights} and {kv_tokens} tokens of keys and values \
             need {kv}, but {free} is free; choose a smaller model, quant, context or kv_tokens"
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
