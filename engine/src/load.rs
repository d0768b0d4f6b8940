//! From settings to a model that is ready to serve.

use tacho_kernels::formats::Rows;

use crate::checkpoint::{Checkpoint, Defaults};
use crate::devices::device;
use crate::error::{Result, refuse};
use crate::model::Formats;
use crate::place::{ModelSpec, Placed, commonest};
use crate::settings::{Quant, Settings};
use crate::source::Source;
use crate::text::{Templates, Vocabulary};

pub(crate) struct Loaded {
    pub placed: Placed,
    pub vocabulary: Vocabulary,
    pub templates: Templates,
    pub defaults: Defaults,
}

pub(crate) fn load(settings: &Settings) -> Result<Loaded> {
    // A GPU that will not do is told of before a download, not after it.
    let device = device(settings.device, settings.threads)?;
    let load = || load_with(settings, |spec| spec.place(device, settings));
    // Reading a tokeniser leaves much freed memory, which other threads can use only once this one ends.
    let loaded = std::thread::scope(|scope| scope.spawn(load).join());
    loaded.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(crate) fn load_with(
    settings: &Settings,
    place: impl FnOnce(ModelSpec) -> Result<Placed>,
) -> Result<Loaded> {
    let (source, name) = Source::find(&settings.model)?;
    let usual = if matches!(source, Source::Gguf(_)) { Quant::None } else { Quant::Q8_0 };
    let Checkpoint { shape, weights, mut vocabulary, templates, defaults } =
        Checkpoint::open(source)?;
    let templates = Templates::new(templates, &mut vocabulary)?;
    if templates.for_chat(false).is_none() {
        tracing::warn!("{name} has no chat template, so it serves only completions");
    }
    let formats = Formats::of(settings.quant.unwrap_or(usual));
    let layouts = weights.matrices().1.flatten().map(Rows::layout);
    let stored = commonest(layouts.map(|layout| (layout.format, layout.rows * layout.width)));
    if let Some(asked) = formats.inner.filter(|asked| stored.is_quantised() && stored != *asked) {
        refuse!(
            "{name} is already in {stored}, and is not quantised again to {asked}; leave out the quant"
        );
    }
    let placed = place(ModelSpec { name, shape: &shape, weights: &weights, formats })?;
    Ok(Loaded { placed, vocabulary, templates, defaults })
}
