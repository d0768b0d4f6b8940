//! A folder as Transformers saves it.

use std::collections::{BTreeMap, BTreeSet};
use std::f32::consts::TAU;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tacho_kernels::Attention;

use super::tensors::{Index, Naming};
use super::{Architecture, Checkpoint, Defaults, Shape, safetensors};
use crate::error::{Result, in_file, refuse};
use crate::source::Folder;
use crate::text::{Template, Vocabulary};

const SHARDS: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_theta: Option<f64>,
    rope_type: Option<String>,
    r#type: Option<String>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

#[derive(Deserialize)]
struct Shards {
    weight_map: BTreeMap<String, String>,
}

pub(super) fn open(mut folder: Folder) -> Result<Checkpoint> {
    let config_path = folder.file("config.json")?;
    let config: Value = read_json(&config_path)?;
    let (shape, is_tied) = shape(&config).map_err(in_file(&config_path))?;

    let mut optional_json =
        |name| folder.optional(name).map_or(Ok(Value::Null), |path| read_json(&path));
    let generation = optional_json("generation_config.json")?;
    let tokenizer_config = optional_json("tokenizer_config.json")?;
    let token =
        |name: &str| tokenizer_config[name].as_str().or(tokenizer_config[name]["content"].as_str());
    let ends = [&config, &generation].map(|file| &file["eos_token_id"]);
    let ends = ends
        .into_iter()
        .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let ends = ends.filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect::<Vec<_>>();
    let path = folder.file("tokenizer.json")?;
    let json = std::fs::read(&path).map_err(in_file(&path))?;
    let vocabulary = Vocabulary::new(&json, shape.vocabulary, &ends, token("eos_token"))
        .map_err(in_file(&path))?;

    let in_config = template_in(&tokenizer_config["chat_template"]);
    let own_file = "chat_template.jinja";
    let template = match if in_config.is_some() {
        folder.local_file(own_file)
    } else {
        folder.optional(own_file)
    } {
        Some(path) => Some(std::fs::read_to_string(&path).map_err(in_file(&path))?),
        None => in_config,
    };
    let template = template
        .map(|source| Template::new(source, token("bos_token"), token("eos_token")))
        .transpose()?;
    let defaults = Defaults::deserialize(&generation).unwrap_or_default();

    let mut index = Index::default();
    let path = folder.first_of(&["model.safetensors", SHARDS])?;
    if path.ends_with(SHARDS) {
        for shard in read_json::<Shards>(&path)?.weight_map.into_values().collect::<BTreeSet<_>>() {
            safetensors::add_to(&mut index, &folder.file(&shard)?)?;
        }
    } else {
        safetensors::add_to(&mut index, &path)?;
    }
    let weights =
        index.into_weights(&shape, Naming::Transformers, is_tied).map_err(in_file(&path))?;
    Ok(Checkpoint { shape, weights, vocabulary, template, defaults })
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).map_err(in_file(path))?;
    serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0).map_err(in_file(path))
}

/// The file has one chat template, or a list of named ones.
fn template_in(templates: &Value) -> Option<String> {
    let usual = || {
        templates.as_array()?.iter().find(|template| template["name"] == "default")?["template"]
            .as_str()
    };
    templates.as_str().or_else(usual).map(Into::into)
}

/// And whether the embedding is also the head.
fn shape(json: &Value) -> Result<(Shape, bool)> {
    let Some(name) = json["model_type"].as_str() else { refuse!("it has no `model_type`") };
    let architecture = Architecture::named(name)?;
    let usual: [(&str, Value); 5] = [
        ("hidden_act", "silu".into()),
        ("use_sliding_window", false.into()),
        ("rope_interleaved", false.into()),
        ("partial_rotary_factor", 1.0.into()),
        ("quantization_config", Value::Null),
    ];
    if let Some((setting, _)) =
        usual.iter().find(|(name, usual)| !json[name].is_null() && json[name] != *usual)
    {
        refuse!("a model with this `{setting}` is not supported");
    }
    let config: Config = match serde_path_to_error::deserialize(json) {
        Ok(config) => config,
        Err(cause) => refuse!("{cause}"),
    };
    let rope = config.rope_parameters.or(config.rope_scaling).unwrap_or_default();
    let Some(base) = rope.rope_theta.or(config.rope_theta) else {
        refuse!("it gives no `rope_theta`, by itself or in `rope_parameters`")
    };
    let heads = config.num_attention_heads;
    let shape = Shape {
        architecture,
        attention: Attention {
            layers: config.num_hidden_layers,
            heads,
            kv_heads: config.num_key_value_heads.unwrap_or(heads),
            head_size: config.head_dim.unwrap_or(config.hidden_size / heads.max(1)),
            frequencies: Vec::new(),
        },
        hidden: config.hidden_size,
        feed_forward: config.intermediate_size,
        vocabulary: config.vocab_size,
        context: config.max_position_embeddings,
        epsilon: config.rms_norm_eps,
    };
    let mut shape = shape.with_rope_base(base)?;
    rope.scale(&mut shape.attention.frequencies)?;
    Ok((shape, config.tie_word_embeddings))
}

impl Rope {
    /// Llama 3 slows the waves that are long beside its first context, leaves the short ones, and blends between.
    fn scale(&self, frequencies: &mut [f32]) -> Result<()> {
        let given = [
            self.factor,
            self.low_freq_factor,
            self.high_freq_factor,
            self.original_max_position_embeddings,
        ];
        match (
            self.rope_type.as_deref().or(self.r#type.as_deref()),
            given.map(|factor| factor.filter(|value| *value > 0.0)),
        ) {
            (Some("default"), _) | (None, [None, ..]) => {}
            (Some("llama3"), [Some(factor), Some(low), Some(high), Some(context)])
                if high > low =>
            {
                for frequency in frequencies {
                    let kept = ((context * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    *frequency *= kept + (1.0 - kept) / factor;
                }
            }
            (Some("llama3"), _) => {
                refuse!("its llama3 RoPE scaling lacks a factor or the original context")
            }
            (kind, _) => refuse!(
                "RoPE scaling of type {:?} is not supported; llama3 is",
                kind.unwrap_or_default()
            ),
        }
        Ok(())
    }
}
