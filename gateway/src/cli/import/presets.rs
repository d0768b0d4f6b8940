//! The request fields among a deployment's `litellm_params`, as a model's `defaults` and `drop`.

use serde_json::{Map, Value};
use tacho_core::api::presets::Presets;

use super::source::{list, take, text_of};

const REQUEST_FIELDS: [&str; 12] = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "max_tokens",
    "max_completion_tokens",
    "reasoning_effort",
    "chat_template_kwargs",
];

/// Takes them out of `parameters`. One that cannot be a default stays there, and so is listed as not carried over.
pub(super) fn take_from(parameters: &mut Value) -> Presets {
    let mut defaults = Map::new();
    let mut take_default = |table: &mut Value, name: &str| {
        let is_valid =
            |value: &Value| !value.is_null() && Presets::obstacle(name, Some(value)).is_none();
        if table.get(name).is_some_and(is_valid) {
            defaults.extend(take(table, name).map(|value| (name.to_owned(), value)));
        }
    };
    for name in REQUEST_FIELDS {
        take_default(parameters, name);
    }
    if let Some(extra) = parameters.get_mut("extra_body") {
        let names: Vec<String> =
            extra.as_object().into_iter().flat_map(Map::keys).cloned().collect();
        for name in names {
            take_default(extra, &name);
        }
    }
    let dropped =
        list(take(parameters, "additional_drop_params")).into_iter().map(|name| text_of(&name));
    let drop = dropped.filter(|name| Presets::obstacle(name, None).is_none()).collect();
    Presets { defaults, drop, ..Presets::default() }
}
