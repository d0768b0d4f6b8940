//! What a model is for. Its config names its class, and Sentence Transformers' files say how its output is pooled.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use super::{read_json, uncommon_file};
use crate::checkpoint::{Pooling, Task};
use crate::error::{Result, in_file, refuse};
use crate::source::Folder;

pub(super) struct Purpose {
    pub task: Task,
    /// The longest input that the model was trained on, if its makers say.
    pub max_tokens: Option<usize>,
    pub lower_cases: bool,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

pub(super) fn purpose(
    folder: &mut Folder,
    (config, config_path): (&Config, &Path),
) -> Result<Purpose> {
    // Another tool may have cached an encoder without this file, and a guess at its pooling could be wrong.
    let modules = "modules.json";
    let path = if config.family.is_encoder() {
        folder.optional(modules)
    } else {
        uncommon_file(folder, modules)
    };
    let pooling = match path {
        Some(path) => pooling(folder, read_json(&path)?).map_err(in_file(&path))?,
        None => None,
    };
    let task = task(config, pooling).map_err(in_file(config_path))?;
    let mut read = |name| {
        let path = pooling.and_then(|_| folder.optional(name));
        path.map_or(Ok(Value::Null), |path| read_json(&path))
    };
    if !read("config_sentence_transformers.json")?["default_prompt_name"].is_null() {
        refuse!("a model with a `default_prompt_name` is not supported");
    }
    let inputs = read("sentence_bert_config.json")?;
    let max_tokens = inputs["max_seq_length"].as_u64().map(|tokens| tokens as usize);
    Ok(Purpose { task, max_tokens, lower_cases: inputs["do_lower_case"] == true })
}

fn task(config: &Config, pooling: Option<Pooling>) -> Result<Task> {
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    let is_class = |endings: &[&str]| {
        let ends_so =
            |class: &String| endings.iter().any(|ending| class.to_lowercase().ends_with(ending));
        classes.is_empty() || classes.iter().any(ends_so)
    };
    let is_encoder = config.family.is_encoder();
    Ok(match pooling {
        Some(pooling) => Task::Embed(pooling),
        // Sentence Transformers takes the mean for an encoder that says nothing.
        None if is_encoder && is_class(&["model"]) => Task::Embed(Pooling::Mean),
        None if is_encoder && is_class(&["forsequenceclassification"]) => reranking(&config.json)?,
        None if !is_encoder && is_class(&["forcausallm", "forconditionalgeneration"]) => {
            Task::Generate
        }
        None => refuse!("a model of the class {:?} is not supported", classes[0]),
    })
}

fn reranking(config: &Value) -> Result<Task> {
    if let Some(labels @ 2..) = config["id2label"].as_object().map(|labels| labels.len()) {
        refuse!("a classifier with {labels} labels is not supported; a cross-encoder has one");
    }
    let named = [
        &config["sentence_transformers"]["activation_fn"],
        &config["sbert_ce_default_activation_function"],
    ];
    match named.into_iter().find_map(Value::as_str).and_then(|path| path.rsplit('.').next()) {
        None | Some("Sigmoid") => Ok(Task::Rerank { has_sigmoid: true }),
        Some("Identity") => Ok(Task::Rerank { has_sigmoid: false }),
        Some(other) => refuse!("a cross-encoder whose score goes through {other} is not supported"),
    }
}

fn pooling(folder: &mut Folder, modules: Vec<Module>) -> Result<Option<Pooling>> {
    let mut pooling = None;
    for Module { path, r#type } in modules {
        match r#type.rsplit('.').next() {
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") => {
                pooling = Some(mode(&read_json(&folder.file(&format!("{path}/config.json"))?)?)?)
            }
            _ => refuse!("the module {type:?} is not supported"),
        }
    }
    Ok(pooling)
}

/// Newer files name the mode, and older ones have a flag for each.
fn mode(settings: &Value) -> Result<Pooling> {
    let flags = settings.as_object().into_iter().flatten().filter(|(_, flag)| **flag == true);
    let flagged = flags.filter_map(|(name, _)| name.strip_prefix("pooling_mode_"));
    match &flagged.chain(settings["pooling_mode"].as_str()).collect::<Vec<_>>()[..] {
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::First),
        ["lasttoken"] => Ok(Pooling::Last),
        modes => refuse!(
            "pooling by {modes:?} is not supported; mean, cls and lasttoken are, each by itself"
        ),
    }
}
