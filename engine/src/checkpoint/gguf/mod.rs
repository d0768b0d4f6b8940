//! A GGUF file, which holds all of a model, or several that it is split into.

mod header;
mod shape;
mod tokenizer;

use self::header::Metadata;
use super::index::Index;
use super::{Checkpoint, Defaults, Family, Naming, Tensors};
use crate::error::{Result, in_file, refuse};
use crate::source::{Fetch, GgufFile};
use crate::text::TemplateSources;

pub(super) fn open(source: &mut GgufFile, fetch: Fetch) -> Result<Checkpoint> {
    let mut index = Index::default();
    let mut first = source.open(0, fetch)?;
    let metadata = header::read(&mut first, &mut index).map_err(in_file(&first.path))?;
    let parts = metadata.optional_number("split.count").map_or(1, |count| (count as usize).max(1));
    if parts != source.parts() {
        refuse!(
            "{} is one of {parts} parts, so its name must end as -00001-of-{parts:05}.gguf does",
            first.path.display()
        );
    }
    for number in 1..parts {
        let mut part = source.open(number, fetch)?;
        header::read(&mut part, &mut index).map_err(in_file(&part.path))?;
    }
    checkpoint(&metadata, index).map_err(in_file(&first.path))
}

fn checkpoint(metadata: &Metadata, mut index: Index) -> Result<Checkpoint> {
    let family = Family::of_architecture(metadata.text("general.architecture")?)?;
    let shape = shape::read(metadata, family, &mut index)?;
    let tensors = Tensors { shape, index, naming: Naming::Gguf };
    tensors.layouts()?;

    let token = |name| {
        let id = metadata.optional_number(&format!("tokenizer.ggml.{name}_token_id"))?;
        metadata.texts("tokenizer.ggml.tokens").ok()?.get(id as usize).map(String::as_str)
    };
    let template = |key| metadata.text(key).ok().map(str::to_owned);
    let special = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
    let special = special
        .into_iter()
        .filter_map(|(name, key)| Some((format!("{name}_token"), token(key)?.to_owned())));
    let templates = TemplateSources {
        default: template("tokenizer.chat_template"),
        tool_use: template("tokenizer.chat_template.tool_use"),
        special_tokens: special.collect(),
    };
    let advised = |name| {
        metadata.optional_number(&format!("general.sampling.{name}")).map(|number| number as f32)
    };
    let defaults = Defaults {
        temperature: advised("temp"),
        top_p: advised("top_p"),
        top_k: advised("top_k").map(|count| count as i64),
        min_p: advised("min_p"),
        repetition_penalty: advised("penalty_repeat"),
    };
    let mut vocabulary = tokenizer::vocabulary(metadata)?;
    let suppressed = metadata.numbers("tokenizer.ggml.suppress_tokens").unwrap_or_default();
    vocabulary.suppress(suppressed.iter().map(|id| *id as u32));
    Ok(Checkpoint { tensors, vocabulary, templates, defaults })
}
