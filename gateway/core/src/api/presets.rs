//! A model's `defaults`, `overrides` and `drop`: request fields to set when absent, to set always, and to remove.

use serde_json::{Map, Value as Json};

use super::endpoint::Route;
use super::error::ApiError;
use super::request::Request;
use crate::wire::json::{Fields, FieldsError, Kind};

/// The names of the output cap. A preset under any of them applies under the name that the request's route has.
const CAPS: [&str; 4] = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"];

/// What the client's reply, the hold or the routing depends on, whichever model serves the request.
const RESERVED: [&str; 13] = [
    "model",
    "stream",
    "stream_options",
    "stream_format",
    "messages",
    "input",
    "prompt",
    "n",
    "n_cmpl",
    "best_of",
    "previous_response_id",
    "store",
    "file",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Presets {
    pub defaults: Map<String, Json>,
    pub overrides: Map<String, Json>,
    /// Names, with a dot before each that is within an object.
    pub drop: Vec<String>,
}

impl Presets {
    /// Why a field cannot be set, or with no value dropped, if it cannot.
    pub fn obstacle(name: &str, value: Option<&Json>) -> Option<&'static str> {
        let outermost = name.split('.').next().unwrap_or(name);
        if RESERVED.contains(&outermost.to_ascii_lowercase().as_str()) {
            Some("is the client's to choose")
        } else if CAPS.contains(&name)
            && value.is_some_and(|cap| cap.as_u64().is_none_or(|cap| cap == 0))
        {
            Some("must be a whole number above zero")
        } else {
            None
        }
    }

    pub fn is_empty(&self) -> bool {
        self.defaults.is_empty() && self.overrides.is_empty() && self.drop.is_empty()
    }

    pub fn apply(&self, request: &Request) -> Result<Request, ApiError> {
        let mut fields = Fields::parse(&request.body)?;
        self.drop_from(&mut fields, request.route)?;
        for (presets, replaces) in [(&self.defaults, false), (&self.overrides, true)] {
            for (name, value) in presets {
                if CAPS.contains(&name.as_str()) {
                    set_cap(&mut fields, name, value, replaces, request.route);
                } else {
                    merge(&mut fields, name, value, replaces)?;
                }
            }
        }
        request.edited(&fields)
    }

    /// A translation writes fields under the names of the upstream's protocol, which `drop` may name too.
    pub fn apply_to_translated(&self, request: &Request) -> Result<Request, ApiError> {
        let mut fields = Fields::parse(&request.body)?;
        let is_set =
            |name: &str| self.defaults.contains_key(name) || self.overrides.contains_key(name);
        let drop = self.drop.iter().filter(|name| !is_set(name)).cloned().collect();
        Presets { drop, ..Presets::default() }.drop_from(&mut fields, request.route)?;
        request.edited(&fields)
    }

    fn drop_from(&self, fields: &mut Fields<'_>, route: Route) -> Result<(), FieldsError> {
        let is_required =
            |name: &str| route.endpoint().required.iter().any(|field| <&str>::from(field) == name);
        self.drop.iter().filter(|path| !is_required(path)).try_for_each(|path| remove(fields, path))
    }
}

fn set_cap(fields: &mut Fields<'_>, name: &str, cap: &Json, replaces: bool, route: Route) {
    let has_cap = CAPS.iter().any(|name| !fields.get(name).is_null());
    if !route.generates() || (has_cap && !replaces) {
        return;
    }
    for name in CAPS {
        fields.take(name);
    }
    let name = match route {
        Route::Responses => "max_output_tokens",
        Route::Chat if name == "max_completion_tokens" => name,
        _ => "max_tokens",
    };
    fields.set(name, cap.to_string());
}

/// Objects are merged member by member, so that a preset for one template variable leaves the client's others.
fn merge(
    fields: &mut Fields<'_>,
    name: &str,
    preset: &Json,
    replaces: bool,
) -> Result<(), FieldsError> {
    let given = fields.get(name);
    let json = match preset {
        Json::Object(members) if given.kind() == Kind::Object => {
            let mut inner = Fields::parse(given.raw())?;
            members
                .iter()
                .try_for_each(|(name, preset)| merge(&mut inner, name, preset, replaces))?;
            inner.to_vec()
        }
        _ if replaces || given.is_null() => preset.to_string().into(),
        _ => return Ok(()),
    };
    fields.set(name, json);
    Ok(())
}

fn remove(fields: &mut Fields<'_>, path: &str) -> Result<(), FieldsError> {
    match path.split_once('.') {
        None => drop(fields.take(path)),
        Some((name, rest)) if fields.get(name).kind() == Kind::Object => {
            let mut inner = Fields::parse(fields.get(name).raw())?;
            remove(&mut inner, rest)?;
            let json = inner.to_vec();
            fields.set(name, json);
        }
        Some(_) => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn applied(presets: Json, route: Route, body: Json) -> Json {
        let object = |name: &str| presets[name].as_object().cloned().unwrap_or_default();
        let drop = serde_json::from_value(presets["drop"].clone()).unwrap_or_default();
        let presets =
            Presets { defaults: object("defaults"), overrides: object("overrides"), drop };
        let request = Request::inspect(route, body.to_string().into(), 16).unwrap();
        serde_json::from_slice(&presets.apply(&request).unwrap().body).unwrap()
    }

    #[test]
    fn objects_are_merged_and_the_client_wins_only_over_defaults() {
        let presets = json!({
            "defaults": {"temperature": 0.6, "top_p": 0.9, "kwargs": {"a": 1, "b": 1}},
            "overrides": {"seed": 7, "kwargs": {"c": 3}},
            "drop": ["user", "text.verbosity"],
        });
        let body = json!({
            "model": "m", "messages": [], "temperature": 0, "top_p": null, "seed": 1, "user": "u",
            "kwargs": {"b": 2, "c": 2}, "text": {"verbosity": "low", "format": "x"},
        });
        let expected = json!({
            "model": "m", "messages": [], "temperature": 0, "top_p": 0.9, "seed": 7,
            "kwargs": {"a": 1, "b": 2, "c": 3}, "text": {"format": "x"},
        });
        assert_eq!(applied(presets, Route::Chat, body), expected);
    }

    #[test]
    fn a_cap_applies_under_any_of_its_names() {
        let chat =
            json!({"model": "m", "messages": [], "max_completion_tokens": 900, "n_predict": 900});
        let [default, always] =
            ["defaults", "overrides"].map(|key| json!({key: {"max_tokens": 5}}));
        assert_eq!(applied(default.clone(), Route::Chat, chat.clone()), chat);
        assert_eq!(
            applied(always, Route::Chat, chat),
            json!({"model": "m", "messages": [], "max_tokens": 5})
        );
        assert_eq!(
            applied(default.clone(), Route::Responses, json!({"model": "m"}))["max_output_tokens"],
            5
        );
        assert_eq!(
            applied(default, Route::Embeddings, json!({"model": "m"})),
            json!({"model": "m"})
        );
    }
}
