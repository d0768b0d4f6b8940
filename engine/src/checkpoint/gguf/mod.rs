//! A GGUF file, which holds all of a model.

mod header;
mod tokenizer;

use std::fs::File;
use std::path::Path;

use tacho_kernels::Attention;

use self::header::Metadata;
use super::rope::unsupported_scaling;
use super::tensors::{Index, Naming};
use super::{Architecture, Checkpoint, Defaults, NOT_A_GENERATOR, Shape};
use crate::error::{LoadError, Result, in_file, refuse};
use crate::text::TemplateSources;

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let file = File::open(path).map_err(in_file(path))?;
    let size = file.metadata().map_err(in_file(path))?.len();
    header::read(file, size)
        .and_then(|(metadata, index)| checkpoint(&metadata, index))
        .map_err(in_file(path))
}

fn checkpoint(metadata: &Metadata, mut index: Index) -> Result<Checkpoint> {
    if metadata.optional_number("split.count") > Some(1.0) {
        refuse!("it is one part of a split model; join the parts with llama-gguf-split --merge");
    }
    let mut shape = shape(metadata)?;
    // Llama 3's scaling is stored as what each frequency is divided by.
    if index.0.contains_key("rope_freqs.weight") {
        let frequencies = &mut shape.attention.frequencies;
        let divisors = index.take("rope_freqs.weight", 1, frequencies.len())?.values();
        let divisors = divisors.map_err(|cause| LoadError(cause.to_string()))?;
        for (frequency, divisor) in frequencies.iter_mut().zip(divisors) {
            *frequency /= divisor;
        }
    }
    let is_tied = !index.0.contains_key("output.weight");
    let weights = index.into_weights(&shape, Naming::Gguf, is_tied)?;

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
    Ok(Checkpoint {
        shape,
        weights,
        vocabulary: tokenizer::vocabulary(metadata)?,
        templates,
        defaults,
    })
}

fn shape(metadata: &Metadata) -> Result<Shape> {
    let architecture = Architecture::named(metadata.text("general.architecture")?)?;
    let number = |key: &str| metadata.number(&format!("{architecture}.{key}"));
    let size = |key: &str| number(key).map(|size| size as usize);
    let hidden = size("embedding_length")?;
    let heads = size("attention.head_count")?;
    let head_size = size("attention.key_length").unwrap_or(hidden / heads.max(1));
    if size("rope.dimension_count").is_ok_and(|rotated| rotated != head_size) {
        refuse!("RoPE on only a part of each head is not supported");
    } else if number("rope.scaling.attn_factor").is_ok_and(|factor| factor != 1.0) {
        refuse!("a model with this `rope.scaling.attn_factor` is not supported");
    } else if number("pooling_type").is_ok_and(|kind| kind > 0.0)
        || number("attention.causal").is_ok_and(|flag| flag == 0.0)
    {
        refuse!("it is an embedding or reranking model, and {NOT_A_GENERATOR}");
    }
    // As llama.cpp reads them: the type is linear unless it is named, and older files have `scale_linear`.
    let factor = number("rope.scaling.factor").or(number("rope.scale_linear")).unwrap_or(0.0);
    let kind = metadata.text(&format!("{architecture}.rope.scaling.type")).unwrap_or("linear");
    let factor = match kind {
        "none" => 1.0,
        "linear" if factor == 0.0 => 1.0,
        "linear" if (1e-6..1e9).contains(&factor) => factor as f32,
        "linear" => refuse!("its RoPE scaling factor is absurd"),
        _ => return Err(unsupported_scaling(kind)),
    };
    let shape = Shape {
        architecture,
        attention: Attention {
            layers: size("block_count")?,
            heads,
            kv_heads: size("attention.head_count_kv").unwrap_or(heads),
            head_size,
            frequencies: Vec::new(),
        },
        hidden,
        feed_forward: size("feed_forward_length")?,
        vocabulary: metadata.texts("tokenizer.ggml.tokens")?.len(),
        context: size("context_length")?,
        epsilon: number("attention.layer_norm_rms_epsilon")? as f32,
    };
    let mut shape = shape.with_rope_base(number("rope.freq_base")?)?;
    for frequency in &mut shape.attention.frequencies {
        *frequency /= factor;
    }
    Ok(shape)
}
