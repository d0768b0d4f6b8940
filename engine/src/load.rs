//! From settings to a model that is ready to serve.

use crate::checkpoint::{Checkpoint, Defaults};
use crate::devices::device;
use crate::error::{Result, refuse};
use crate::model::Formats;
use crate::place::{ModelSpec, Placed, commonest};
use crate::settings::{DEFAULT_MODEL, Quant, Settings};
use crate::source::{Fetch, Source, served_name};
use crate::text::{Templates, Vocabulary};
use crate::{AnyDevice, Task};

/// The default model's makers advise nothing. At a temperature of 1, a model so small often strays from the question.
const DEFAULT_MODEL_SAMPLING: Defaults = Defaults {
    temperature: Some(0.3),
    min_p: Some(0.05),
    top_p: None,
    top_k: None,
    repetition_penalty: None,
};

pub(crate) struct Loaded {
    pub placed: Placed,
    pub vocabulary: Vocabulary,
    pub templates: Templates,
    pub defaults: Defaults,
}

/// A model whose files have been checked, before it is on a device.
pub(crate) struct Opened {
    pub spec: ModelSpec,
    vocabulary: Vocabulary,
    templates: Templates,
    defaults: Defaults,
}

pub(crate) fn load(settings: &Settings) -> Result<Loaded> {
    // A GPU that will not do is told of before a download, not after it.
    let device = device(settings.device, settings.threads)?;
    on_own_thread(|| load_on(device, settings))
}

/// Reading a tokeniser leaves much freed memory, which other threads can use only once its thread ends.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let result = std::thread::scope(|scope| scope.spawn(work).join());
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Whatever the headers can tell against a model is told before its weights are downloaded.
pub(crate) fn load_on(mut device: AnyDevice, settings: &Settings) -> Result<Loaded> {
    let mut source = Source::find(&settings.model)?;
    let mut opened = open(&mut source, settings, Fetch::Header)?;
    if !opened.spec.tensors.is_at_hand() {
        device = opened.spec.choose_device(device, settings)?;
        drop(opened);
        opened = open(&mut source, settings, Fetch::Whole)?;
    }
    let Opened { spec, vocabulary, templates, defaults } = opened;
    let placed = spec.place(device, settings)?;
    if placed.summary.task == Task::Generate && templates.for_chat(false).is_none() {
        tracing::warn!(
            "{} has no chat template, so it serves only completions",
            placed.summary.name
        );
    }
    Ok(Loaded { placed, vocabulary, templates, defaults })
}

pub(crate) fn open(source: &mut Source, settings: &Settings, fetch: Fetch) -> Result<Opened> {
    let name = served_name(&settings.model)?;
    let is_gguf = matches!(source, Source::Gguf(_));
    let usual = if is_gguf { Quant::None } else { Quant::Q8_0 };
    let Checkpoint { tensors, mut vocabulary, templates, defaults } =
        Checkpoint::open(source, fetch)?;
    let defaults = if settings.model == DEFAULT_MODEL { DEFAULT_MODEL_SAMPLING } else { defaults };
    let templates = Templates::new(templates, &mut vocabulary)?;
    let layouts = tensors.layouts()?.0.into_iter().filter(|(role, _)| role.is_inner());
    let stored = commonest(
        layouts.flat_map(|(_, parts)| parts).map(|part| (part.format, part.rows * part.width)),
    );
    if let Some(asked) = settings.quant.and_then(|quant| Formats::of(quant).inner)
        && is_gguf
        && stored.is_quantised()
        && stored != asked
    {
        refuse!(
            "{name} is already in {stored}, and is not quantised again to {asked}; leave out the quant"
        );
    }
    let formats = Formats::of(settings.quant.unwrap_or(usual));
    Ok(Opened { spec: ModelSpec { name, tensors, formats }, vocabulary, templates, defaults })
}
