//! Tacho's configuration, from the models and from what is left of LiteLLM's.

use serde_json::{Value, json};

use super::models::{Model, Models};
use super::output::{Notes, TomlFile};
use super::source::{LiteLlmConfig, list, number_of, text_of};
use crate::config::LITELLM_CATALOG;

/// LiteLLM's lists of fallbacks, each as maps from a model's name to others'.
struct Fallbacks {
    general: Vec<Value>,
    for_context: Vec<Value>,
    default: Vec<Value>,
}

pub(super) fn config(mut source: LiteLlmConfig, models: &Models, notes: &mut Notes) -> TomlFile {
    let mut file = TomlFile::default();
    file.add("", json!({"first_key": false}));
    let strategy = source.take("router_settings", "routing_strategy").as_ref().map(text_of);
    let policy = match strategy.as_deref() {
        None => None,
        Some("simple-shuffle") => Some("weighted"),
        Some("least-busy") => Some("least_loaded"),
        Some(other) => {
            notes.changed(format!("The routing strategy {other} becomes least_loaded"));
            Some("least_loaded")
        }
    };
    let mut number = |key| source.take_for_router(key).as_ref().and_then(number_of);
    let seconds = |seconds: Option<f64>| {
        seconds.filter(|seconds| *seconds > 0.0).map(|seconds| format!("{}s", seconds.ceil()))
    };
    let routing = json!({
        "policy": policy,
        "retries": number("num_retries").map(|count| count as u8),
        // LiteLLM acts on the failure after those that it allows.
        "eject_after": number("allowed_fails").map(|count| (count as u32).saturating_add(1)),
        "eject_for": seconds(number("cooldown_time")),
    });
    file.add("[routing]", routing);
    // LiteLLM's time-out is one for each read, so it does not end a stream that goes on.
    let timeout =
        seconds([number("timeout"), number("request_timeout")].into_iter().flatten().next());
    file.add("[timeouts]", json!({"first_token": timeout, "idle": timeout}));
    if models.needs_catalog {
        file.add("[catalog]", json!({"source": LITELLM_CATALOG, "refresh": "1d"}));
        notes.changed(
            "Hosted models are priced from the file that LiteLLM fetches too; see [catalog]",
        );
    }
    for upstream in &models.upstreams {
        file.add("[[upstreams]]", upstream.table());
    }
    let [general, for_context, default] =
        ["fallbacks", "context_window_fallbacks", "default_fallbacks"]
            .map(|key| list(source.take_for_router(key)));
    let fallbacks = Fallbacks { general, for_context, default };
    for model in &models.models {
        let (names, triggers) = fallbacks.of(model, models, notes);
        let is_weighted =
            policy.is_none() && model.targets.iter().any(|target| !target["weight"].is_null());
        let table = json!({
            "name": model.name,
            "upstreams": model.targets,
            "max_output_tokens": model.max_output_tokens,
            "defaults": Some(&model.presets.defaults).filter(|defaults| !defaults.is_empty()),
            "drop": Some(&model.presets.drop).filter(|names| !names.is_empty()),
            "capabilities": model.capability.map(|capability| [capability]),
            "policy": is_weighted.then_some("weighted"),
            "fallback_on": (!names.is_empty()).then_some(triggers),
            "fallbacks": (!names.is_empty()).then_some(names),
        });
        file.add("[[models]]", table);
    }
    for (name, rest) in &source.rest {
        match rest {
            Value::Object(_) => notes.left_out_of(name, rest),
            _ => notes.left_out_of("The file", &json!({name: rest})),
        }
    }
    file
}

impl Fallbacks {
    /// A model's fallbacks, and what sends a request to them.
    fn of(
        &self,
        model: &Model,
        models: &Models,
        notes: &mut Notes,
    ) -> (Vec<String>, Vec<&'static str>) {
        let name = model.alias_of.as_ref().unwrap_or(&model.name);
        let listed = |maps: &[Value]| {
            [name, "*"]
                .into_iter()
                .find_map(|key| maps.iter().find_map(|map| map.get(key).cloned()))
        };
        let general = listed(&self.general).map_or(self.default.clone(), |names| list(Some(names)));
        let for_context = list(listed(&self.for_context));
        let mut triggers = Vec::new();
        if !general.is_empty() {
            triggers.extend(["unavailable", "error", "rate_limited", "timeout"]);
        }
        if !for_context.is_empty() {
            triggers.push("context_overflow");
        }
        if !general.is_empty() && !for_context.is_empty() && general != for_context {
            notes.changed(format!(
                "The model {} has one list of fallbacks, for errors and for long prompts",
                model.name
            ));
        }
        let mut names = Vec::new();
        for fallback in general
            .iter()
            .chain(&for_context)
            .map(|entry| text_of(entry.get("model").unwrap_or(entry)))
        {
            if models.named(&fallback).is_none() || fallback.contains('*') {
                notes.left_out(format!("The fallback {fallback} of the model {}", model.name));
            } else if fallback != *name && fallback != model.name && !names.contains(&fallback) {
                names.push(fallback);
            }
        }
        (names, triggers)
    }
}
