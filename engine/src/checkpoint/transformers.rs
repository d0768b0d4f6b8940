//! A folder as Transformers saves it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tacho_kernels::Attention;

use super::rope::Rope;
use super::tensors::{Index, Naming};
use super::{Architecture, Checkpoint, Defaults, NOT_A_GENERATOR, Shape, safetensors};
use crate::error::{Result, in_file, refuse};
use crate::source::Folder;
use crate::text::{TemplateSources, Vocabulary};

const SHARDS: &str = "model.safetensors.index.json";
const WEIGHTS: [&str; 2] = ["model.safetensors", SHARDS];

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
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct Shards {
    weight_map: BTreeMap<String, String>,
}

pub(super) fn open(mut folder: Folder) -> Result<Checkpoint> {
    let config_path = folder.file("config.json")?;
    let config: Value = read_json(&config_path)?;
    let (shape, is_tied) = shape(&config).map_err(in_file(&config_path))?;
    if let Some(path) = uncommon_file(&mut folder, "modules.json") {
        require_no_pooling(&read_json(&path)?).map_err(in_file(&path))?;
    }

    let mut optional_json =
        |name| folder.optional(name).map_or(Ok(Value::Null), |path| read_json(&path));
    let generation = optional_json("generation_config.json")?;
    let tokenizer_config = optional_json("tokenizer_config.json")?;
    let templates = templates(&mut folder, &tokenizer_config)?;
    let ends = [&config, &generation].map(|file| &file["eos_token_id"]);
    let ends = ends
        .into_iter()
        .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let ends = ends.filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect::<Vec<_>>();
    let path = folder.file("tokenizer.json")?;
    let json = std::fs::read(&path).map_err(in_file(&path))?;
    let end = templates.special_tokens.get("eos_token").map(String::as_str);
    let vocabulary =
        Vocabulary::new(&json, shape.vocabulary, &ends, end).map_err(in_file(&path))?;

    let defaults = Defaults::deserialize(&generation).unwrap_or_default();

    let mut index = Index::default();
    let path = folder.first_of(&WEIGHTS)?;
    if path.ends_with(SHARDS) {
        for shard in read_json::<Shards>(&path)?.weight_map.into_values().collect::<BTreeSet<_>>() {
            safetensors::add_to(&mut index, &folder.file(&shard)?)?;
        }
    } else {
        safetensors::add_to(&mut index, &path)?;
    }
    let weights =
        index.into_weights(&shape, Naming::Transformers, is_tied).map_err(in_file(&path))?;
    Ok(Checkpoint { shape, weights, vocabulary, templates, defaults })
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).map_err(in_file(path))?;
    serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0).map_err(in_file(path))
}

/// A file that most models lack. The hub is asked for it only before the weights are downloaded, so that
/// a cached model starts without the network.
fn uncommon_file(folder: &mut Folder, name: &str) -> Option<PathBuf> {
    let is_cached = WEIGHTS.iter().any(|weights| folder.local_file(weights).is_some());
    if is_cached { folder.local_file(name) } else { folder.optional(name) }
}

/// Templates in files of their own replace all those of the tokeniser's config, which has one or several by name.
fn templates(folder: &mut Folder, tokenizer_config: &Value) -> Result<TemplateSources> {
    let in_config = &tokenizer_config["chat_template"];
    let named = |name: &str| {
        let listed = in_config.as_array().into_iter().flatten().find(|entry| entry["name"] == name);
        listed.map_or(&in_config[name], |entry| &entry["template"]).as_str()
    };
    let read = |path: Option<PathBuf>| {
        path.map(|path| std::fs::read_to_string(&path).map_err(in_file(&path))).transpose()
    };
    let own_file = "chat_template.jinja";
    let mut default = read(if in_config.is_null() {
        folder.optional(own_file)
    } else {
        uncommon_file(folder, own_file)
    })?;
    let mut tool_use = read(uncommon_file(folder, "additional_chat_templates/tool_use.jinja"))?;
    if default.is_none() && tool_use.is_none() {
        default = in_config.as_str().or(named("default")).map(Into::into);
        tool_use = named("tool_use").map(Into::into);
    }

    let mut special_tokens = special_tokens_in(tokenizer_config);
    // Older checkpoints, which do not list their added tokens in the config, name the special ones apart.
    if tokenizer_config["added_tokens_decoder"].is_null()
        && let Some(path) = uncommon_file(folder, "special_tokens_map.json")
    {
        special_tokens.extend(special_tokens_in(&read_json(&path)?));
    }
    Ok(TemplateSources { default, tool_use, special_tokens })
}

fn special_tokens_in(file: &Value) -> BTreeMap<String, String> {
    let members = file.as_object().into_iter().flatten();
    members
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| {
            Some((name.clone(), token.as_str().or(token["content"].as_str())?.into()))
        })
        .collect()
}

/// Sentence Transformers lists what it does with a model's output. An embedding model's config may be a generator's.
fn require_no_pooling(modules: &Value) -> Result<()> {
    let mut kinds = modules.as_array().into_iter().flatten().map(|module| module["type"].as_str());
    if kinds.any(|kind| kind.is_some_and(|kind| kind.ends_with("Pooling"))) {
        refuse!("it is an embedding model, and {NOT_A_GENERATOR}");
    }
    Ok(())
}

/// And whether the embedding is also the head.
fn shape(json: &Value) -> Result<(Shape, bool)> {
    let Some(name) = json["model_type"].as_str() else { refuse!("it has no `model_type`") };
    let architecture = Architecture::named(name)?;
    let generator = format!("{architecture}ForCausalLM");
    let classes = json["architectures"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if let Some(class) = classes.clone().next()
        && !classes.clone().any(|class| class.eq_ignore_ascii_case(&generator))
    {
        refuse!("a model of the class {class:?} is not supported: {NOT_A_GENERATOR}");
    }
    let mut layer_types = json["layer_types"].as_array().into_iter().flatten();
    if let Some(kind) = layer_types.find(|kind| *kind != "full_attention") {
        refuse!("layers of the type {kind} are not supported");
    }
    let usual: [(&str, Value); 7] = [
        ("is_causal", true.into()),
        ("use_bidirectional_attention", false.into()),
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
    let rope = Rope::of(json)?;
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
    let mut shape = shape.with_rope_base(rope.base)?;
    rope.scale(&mut shape.attention.frequencies);
    Ok((shape, config.tie_word_embeddings))
}
