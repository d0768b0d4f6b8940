//! LiteLLM's `model_list` as upstreams and models.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json};
use tacho_core::api::capability::Capability;
use tacho_core::api::presets::Presets;

use super::clouds::{self, CloudDeployment};
use super::output::Notes;
use super::presets;
use super::providers::Provider;
use super::source::{LiteLlmConfig, VARIABLE_PREFIX, list, number_of, take, text_of};
use crate::config::BaseUrl;

/// LiteLLM's fields for the cost of a token, with Tacho's for that of a million.
const RATES: [(&str, &str); 4] = [
    ("input_cost_per_token", "input"),
    ("cache_read_input_token_cost", "cached_input"),
    ("cache_creation_input_token_cost", "cache_write"),
    ("output_cost_per_token", "output"),
];

/// LiteLLM's fields for the cost of other units, with Tacho's, and whether that is for a million.
const UNIT_RATES: [(&str, &str, bool); 3] = [
    ("input_cost_per_second", "second", false),
    ("input_cost_per_character", "character", true),
    ("output_cost_per_image", "image", false),
];

/// What LiteLLM puts after a provider's name to choose how it calls a model.
const CALL_STYLES: [&str; 3] = ["responses/", "o_series/", "gpt5_series/"];

/// What people write where LiteLLM demands a key and the server wants none.
const NO_KEY: [&str; 9] =
    ["none", "empty", "dummy", "fake", "fake-key", "na", "n/a", "not-needed", "ollama"];

#[derive(Default)]
pub(super) struct Models {
    pub upstreams: Vec<Upstream>,
    pub models: Vec<Model>,
    /// The models in each of LiteLLM's access groups.
    groups: BTreeMap<String, Vec<String>>,
    /// Whether a hosted model has no price of its own.
    pub needs_catalog: bool,
    credentials: HashMap<String, Value>,
}

pub(super) struct Upstream {
    name: String,
    address: Address,
}

/// What tells upstreams apart.
#[derive(PartialEq)]
struct Address {
    url: String,
    kind: &'static str,
    key: Key,
    catalog_provider: Option<&'static str>,
    region: Option<String>,
}

#[derive(PartialEq)]
enum Key {
    None,
    Variable(String),
    /// Only compared, and never written.
    InTheFile(String),
    /// The standard credentials of this cloud.
    Cloud(&'static str),
}

#[derive(Clone)]
pub(super) struct Model {
    pub name: String,
    pub targets: Vec<Value>,
    pub max_output_tokens: Option<u64>,
    pub presets: Presets,
    /// What its `mode` says that it does, unless that is to chat.
    pub capability: Option<Capability>,
    /// The model that this is another name for.
    pub alias_of: Option<String>,
}

impl Models {
    pub fn take_from(source: &mut LiteLlmConfig, notes: &mut Notes) -> Models {
        let credentials = source.take_list("credential_list").into_iter();
        let credentials = credentials.map(|mut entry| {
            (
                text_of(&entry["credential_name"]),
                take(&mut entry, "credential_values").unwrap_or_default(),
            )
        });
        let mut models = Models { credentials: credentials.collect(), ..Models::default() };
        for mut entry in source.take_list("model_list") {
            let name = take(&mut entry, "model_name").as_ref().map(text_of).unwrap_or_default();
            let [mut parameters, mut info] = ["litellm_params", "model_info"]
                .map(|table| take(&mut entry, table).unwrap_or_default());
            match models.add(&name, &mut parameters, &mut info, source, notes) {
                Ok(()) => [parameters, info, entry]
                    .iter()
                    .for_each(|rest| notes.left_out_of(&format!("Of the model {name}"), rest)),
                Err(why) => {
                    notes.left_out(format!("A deployment of the model {name}, since {why}"))
                }
            }
        }
        for (alias, target) in source
            .take("router_settings", "model_group_alias")
            .iter()
            .flat_map(Value::as_object)
            .flatten()
        {
            let target = text_of(target.get("model").unwrap_or(target));
            match models.named(&target).filter(|_| models.named(alias).is_none()) {
                Some(model) => models.models.push(Model {
                    name: alias.clone(),
                    alias_of: Some(target),
                    ..model.clone()
                }),
                None => notes.left_out(format!("The alias {alias} for {target}")),
            }
        }
        models
    }

    pub fn named(&self, name: &str) -> Option<&Model> {
        self.models.iter().find(|model| model.name == name)
    }

    /// The models that one of LiteLLM's lists allows, by name. `None` stands for all.
    pub fn allowed_by(
        &self,
        listed: &Value,
        owner: &str,
        notes: &mut Notes,
    ) -> Option<Vec<String>> {
        let listed: Vec<String> = listed.as_array()?.iter().map(text_of).collect();
        if listed.is_empty()
            || listed
                .iter()
                .any(|name| matches!(&**name, "*" | "all-proxy-models" | "all-team-models"))
        {
            return None;
        }
        let mut allowed = Vec::new();
        for name in
            listed.into_iter().filter(|name| !name.is_empty() && name != "no-default-models")
        {
            if let Some(start) = name.strip_suffix('*') {
                if self.named(&name).is_none() {
                    notes.changed(format!(
                        "{owner} may use the configured models whose names start as {name} does"
                    ));
                }
                allowed.extend(
                    self.models
                        .iter()
                        .map(|model| model.name.clone())
                        .filter(|known| known.starts_with(start)),
                );
            } else {
                allowed.extend(self.groups.get(&name).cloned().unwrap_or(vec![name]));
            }
        }
        let aliases = self
            .models
            .iter()
            .filter(|model| model.alias_of.as_ref().is_some_and(|target| allowed.contains(target)));
        allowed.extend(aliases.map(|model| model.name.clone()).collect::<Vec<_>>());
        allowed.sort_unstable();
        allowed.dedup();
        Some(allowed)
    }

    /// The error says why the entry cannot be carried over.
    fn add(
        &mut self,
        name: &str,
        parameters: &mut Value,
        info: &mut Value,
        source: &LiteLlmConfig,
        notes: &mut Notes,
    ) -> Result<(), String> {
        if name.is_empty() {
            return Err("it has no `model_name`".into());
        }
        if let Some(credential) = take(parameters, "litellm_credential_name").as_ref().map(text_of)
        {
            let values = self
                .credentials
                .get(&credential)
                .ok_or(format!("its credential {credential} is not in the file"))?;
            for (key, value) in values.as_object().into_iter().flatten() {
                parameters
                    .as_object_mut()
                    .map(|parameters| parameters.entry(key).or_insert(value.clone()));
            }
        }
        let mode = take(info, "mode").as_ref().map(text_of).filter(|mode| mode != "completion");
        let of_mode = |mode| {
            Capability::of_mode(mode).ok_or(format!("Tacho has no route for its mode, {mode}"))
        };
        let capability =
            mode.as_deref().map(of_mode).transpose()?.filter(|can| *can != Capability::Chat);
        if name.matches('*').count() > 1 {
            return Err("its name has more than one `*`".into());
        }
        let (provider, mut upstream_model) = provider_and_model(parameters, source)?;
        let cloud = clouds::deployment(provider.kind, &upstream_model, parameters, source)?;
        if let Some(cloud) = &cloud {
            upstream_model = cloud.model.clone();
            if !upstream_model.contains("claude") && !upstream_model.starts_with("google/") {
                notes.ask(format!("Check that {} serves {upstream_model} on its OpenAI-shaped routes. Only Claude is called in another way", provider.prefix));
            }
        }
        let address = address(provider, &upstream_model, cloud, parameters, source)?;
        let is_priced_by_catalog =
            address.catalog_provider.is_some() || !matches!(address.kind, "auto" | "ollama");
        if take(parameters, "api_version").is_some() {
            notes.changed(format!(
                "The model {name} is called through Azure's v1 API, which has no api_version"
            ));
        }
        let upstream = self.upstream_at(address, provider, notes).name.clone();
        let price = price(name, capability.is_some(), parameters, info, source, notes)?;
        let catalog_model = take(info, "base_model").or(take(parameters, "base_model"));
        if provider.kind == "azure" && price.is_none() && catalog_model.is_none() {
            notes.ask(format!("Give the model {name} a catalog_model or a price, unless its deployment {upstream_model} is named after its model"));
        }
        self.needs_catalog |= price.is_none() && is_priced_by_catalog;
        let count = |table: &mut Value, key| {
            take(table, key).as_ref().and_then(number_of).map(|count| count.round().max(1.0) as u64)
        };
        let target = json!({
            "name": upstream,
            "upstream_model": upstream_model,
            "weight": count(parameters, "weight"),
            "context_window": count(info, "max_input_tokens"),
            "catalog_model": catalog_model,
            // LiteLLM charges nothing for a model that it has no price for, while a cost budget here would refuse it.
            "price": price.or((!is_priced_by_catalog).then(|| json!({"input": 0, "output": 0}))),
        });
        for group in list(take(info, "access_groups")) {
            self.groups.entry(text_of(&group)).or_default().push(name.into());
        }
        // It only labels the entry.
        take(info, "id");
        let max_output_tokens = count(info, "max_output_tokens");
        let presets = presets::take_from(parameters);
        match self.models.iter_mut().find(|model| model.name == name) {
            Some(model) => {
                if model.presets != presets {
                    notes.changed(format!("Every deployment of the model {name} gets the request defaults of the first"));
                }
                model.targets.push(target);
            }
            None => self.models.push(Model {
                name: name.into(),
                targets: vec![target],
                max_output_tokens,
                presets,
                capability,
                alias_of: None,
            }),
        }
        Ok(())
    }

    fn upstream_at(
        &mut self,
        address: Address,
        provider: &Provider,
        notes: &mut Notes,
    ) -> &mut Upstream {
        let position =
            self.upstreams.iter().position(|upstream| upstream.address == address).unwrap_or_else(
                || {
                    let base = provider.prefix.replace('_', "-");
                    let mut names = [base.clone()]
                        .into_iter()
                        .chain((2..).map(|number| format!("{base}-{number}")));
                    let name = names
                        .find(|name| self.upstreams.iter().all(|upstream| upstream.name != *name))
                        .unwrap_or_default();
                    let upstream = Upstream { name, address };
                    notes.upstream(format!("{}: {}", upstream.name, upstream.address.url));
                    if let (Key::InTheFile(_), Some(variable)) =
                        (&upstream.address.key, upstream.key_variable())
                    {
                        notes.ask(format!(
                            "Set {variable} to the key that LiteLLM's file has for {}",
                            upstream.address.url
                        ));
                    }
                    if let Key::Cloud(cloud) = upstream.address.key {
                        notes.ask(format!("Give Tacho the standard credentials of {cloud} for {}. Any in LiteLLM's file are not carried over", upstream.name));
                    }
                    self.upstreams.push(upstream);
                    self.upstreams.len() - 1
                },
            );
        &mut self.upstreams[position]
    }
}

impl Upstream {
    pub fn table(&self) -> Value {
        let Address { url, kind, catalog_provider, region, key } = &self.address;
        json!({
            "name": self.name,
            "url": url,
            "kind": (*kind != "auto").then_some(kind),
            "api_key_env": self.key_variable(),
            "catalog_provider": catalog_provider,
            "auth": if let Key::Cloud(cloud) = key { Some(cloud) } else { None },
            "region": region,
        })
    }

    fn key_variable(&self) -> Option<String> {
        match &self.address.key {
            Key::None | Key::Cloud(_) => None,
            Key::Variable(name) => Some(name.clone()),
            Key::InTheFile(_) => {
                Some(format!("TACHO_{}_KEY", self.name.replace('-', "_").to_uppercase()))
            }
        }
    }
}

fn provider_and_model(
    parameters: &mut Value,
    source: &LiteLlmConfig,
) -> Result<(&'static Provider, String), String> {
    let written =
        source.resolve(&take(parameters, "model").ok_or("it has no `model`")?).map_err(unset)?;
    let stated = take(parameters, "custom_llm_provider").as_ref().map(text_of);
    let (prefix, model) = match (stated.as_deref(), written.split_once('/')) {
        (Some(stated), Some((prefix, model))) if prefix == stated => (prefix, model),
        (Some(stated), _) => (stated, &*written),
        (None, Some(both)) => both,
        (None, None) => (
            Provider::prefix_for(&written).ok_or(format!("{written} does not say its provider"))?,
            &*written,
        ),
    };
    let provider =
        Provider::named(prefix).ok_or(format!("Tacho does not call the provider {prefix}"))?;
    let styles = CALL_STYLES.iter().filter(|_| matches!(provider.kind, "openai" | "azure"));
    Ok((
        provider,
        styles.fold(model, |model, style| model.strip_prefix(style).unwrap_or(model)).into(),
    ))
}

fn address(
    provider: &Provider,
    model: &str,
    cloud: Option<CloudDeployment>,
    parameters: &mut Value,
    source: &LiteLlmConfig,
) -> Result<Address, String> {
    let written = take(parameters, "api_base").or_else(|| take(parameters, "base_url"));
    let given = written.map(|url| source.resolve(&url)).transpose().map_err(unset)?;
    let given = given.or_else(|| {
        ["BASE_URL", "API_BASE"]
            .into_iter()
            .find_map(|end| source.variable(&format!("{}_{end}", provider.variables)))
    });
    let of_cloud = cloud.as_ref().map(|cloud| cloud.url.as_str());
    if provider.kind == "vertex" && given.is_some() {
        return Err("it has an `api_base` of its own".into());
    }
    let base = given.as_deref().or(of_cloud).or(provider.url).ok_or("it has no `api_base`")?;
    if base.contains('?') {
        return Err("its `api_base` has a query, which may hold a key".into());
    }
    let base = base.split("/openai/deployments/").next().unwrap_or(base).trim_end_matches('/');
    let base = ["/chat/completions", "/messages"]
        .iter()
        .find_map(|route| base.strip_suffix(route))
        .unwrap_or(base);
    let base = base.strip_suffix("/openai").filter(|_| provider.kind == "azure").unwrap_or(base);
    let url =
        if base.ends_with(provider.path) { base.into() } else { [base, provider.path].concat() };
    let parsed =
        url.parse::<BaseUrl>().map_err(|why| format!("its `api_base` cannot be used: {why}"))?;

    // `openai/` with another address is how LiteLLM names any compatible server.
    let is_compatible = provider.kind == "openai" && !parsed.host().ends_with("api.openai.com");
    let usual_key = format!("{}_API_KEY", provider.variables);
    let key = match take(parameters, "api_key").as_ref().map(text_of) {
        Some(key) if NO_KEY.contains(&&*key.to_lowercase()) => Key::None,
        Some(key) => key
            .strip_prefix(VARIABLE_PREFIX)
            .map_or(Key::InTheFile(key.clone()), |name| Key::Variable(name.into())),
        None if let Some(cloud) = &cloud => Key::Cloud(cloud.auth),
        None if (provider.is_hosted && !is_compatible) || source.variable(&usual_key).is_some() => {
            Key::Variable(usual_key)
        }
        None => Key::None,
    };
    let catalog_provider = if is_compatible {
        Provider::prefix_for(model)
    } else {
        (provider.kind == "compatible").then_some(provider.prefix)
    };
    Ok(Address {
        url,
        kind: if is_compatible { "auto" } else { provider.kind },
        key,
        catalog_provider,
        region: cloud.and_then(|cloud| cloud.region),
    })
}

/// LiteLLM's cost for a second of a chat is one of time, so other units count only `by_units`.
fn price(
    model: &str,
    by_units: bool,
    parameters: &mut Value,
    info: &mut Value,
    source: &LiteLlmConfig,
    notes: &mut Notes,
) -> Result<Option<Value>, String> {
    let mut rates = Map::new();
    let of_tokens = RATES.map(|(theirs, ours)| (theirs, ours, true));
    for (theirs, ours, is_per_million) in
        of_tokens.into_iter().chain(UNIT_RATES.into_iter().filter(|_| by_units))
    {
        let in_info = take(info, theirs);
        let Some(written) = take(parameters, theirs).or(in_info) else { continue };
        let rate = number_of(&source.resolve(&written).map_err(unset)?.into());
        let rate = if is_per_million { rate.and_then(times_a_million) } else { rate };
        rates.insert(ours.into(), rate.ok_or(format!("its `{theirs}` is not a number"))?.into());
    }
    if !RATES.iter().any(|(_, ours)| rates.contains_key(*ours)) {
        return Ok((!rates.is_empty()).then(|| rates.into()));
    }
    for side in ["input", "output"] {
        rates.entry(side).or_insert_with(|| {
            notes.ask(format!("Check the price of the model {model}, which has no rate for {side} and so charges nothing for it"));
            0.into()
        });
    }
    Ok(Some(rates.into()))
}

/// The exponent is changed in the text, since a product of floats would be off in its last digit.
fn times_a_million(number: f64) -> Option<f64> {
    let written = format!("{number:e}");
    let (digits, exponent) = written.split_once('e')?;
    format!("{digits}e{}", exponent.parse::<i32>().ok()? + 6).parse().ok()
}

fn unset(variable: String) -> String {
    format!("the variable {variable} is not set here")
}
