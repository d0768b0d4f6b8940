//! The catalogue: prices, context sizes and output limits from a document in LiteLLM's format.

mod entry;
mod provider;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use self::entry::Parsed;
pub use self::provider::Provider;
use super::RateCard;
use crate::api::capability::Capabilities;
use crate::wire::json::{self, JsonError, Kind, Scanner, Value};

/// Members of the document that describe the format, and no model.
const NOT_MODELS: [&str; 2] = ["sample_spec", "fallback_generalizations"];

/// A name in an error is cut to this many characters, since the document may be anything.
const MAX_NAME_CHARS: usize = 200;

#[derive(Debug, Default)]
pub struct Catalog {
    entries: HashMap<Arc<str>, Entry>,
    /// The entries that could not be read, each with the reason.
    pub skipped: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// Its key in the document.
    pub key: Arc<str>,
    /// `None` if it has no rate in a unit that Tacho counts.
    pub card: Option<Arc<RateCard>>,
    pub max_input_tokens: Option<u64>,
    pub max_output_tokens: Option<u64>,
    pub capabilities: Option<Capabilities>,
    provider: Option<String>,
    /// The key of the entry that it is an alias of.
    alias_of: Option<Arc<str>>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    #[error("it is cut short or damaged in or after the entry `{entry}` ({cause})")]
    Damaged { entry: String, cause: JsonError },
    #[error("it is not in LiteLLM's format, a JSON object with an entry for each model: {0}")]
    OtherFormat(String),
}

impl Entry {
    /// Whether the two are one entry, or one is an alias of the other.
    pub fn is_same_model(&self, other: &Entry) -> bool {
        self.own_key() == other.own_key()
    }

    fn own_key(&self) -> &str {
        self.alias_of.as_ref().unwrap_or(&self.key)
    }
}

impl Catalog {
    pub fn parse(document: &str) -> Result<Catalog, CatalogError> {
        let mut catalog = Catalog::default();
        let mut aliases = Vec::new();
        for (key, value) in members(document)? {
            match entry::parse(&key, value) {
                Ok(Parsed::Model(entry)) => drop(catalog.entries.insert(entry.key.clone(), entry)),
                Ok(Parsed::AliasOf(target)) => aliases.push((key, target)),
                Err(reason) => drop(catalog.skipped.insert(shortened(&key), reason)),
            }
        }
        for (key, target) in aliases {
            match catalog.entries.get(&*target).filter(|entry| entry.alias_of.is_none()) {
                Some(entry) => {
                    let alias = Entry {
                        key: key.into(),
                        alias_of: Some(entry.key.clone()),
                        ..entry.clone()
                    };
                    catalog.entries.insert(alias.key.clone(), alias);
                }
                None => {
                    let reason =
                        format!("it is an alias of `{}`, which is no model", shortened(&target));
                    catalog.skipped.insert(shortened(&key), reason);
                }
            }
        }
        if catalog.priced_count() == 0 || catalog.skipped.len() > catalog.len() {
            let example = catalog.skipped.first_key_value();
            let example = example.map(|(key, reason)| format!("in the entry `{key}`, {reason}"));
            return Err(CatalogError::OtherFormat(
                example.unwrap_or("no entry has a price".into()),
            ));
        }
        Ok(catalog)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn priced_count(&self) -> usize {
        self.entries.values().filter(|entry| entry.card.is_some()).count()
    }

    pub fn get(&self, key: &str) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(|key| &**key)
    }

    /// The entry of the model that a provider calls `name`. Without a provider, the name must be a key.
    pub fn find(&self, provider: Option<&Provider>, name: &str) -> Option<&Entry> {
        let Some(provider) = provider else { return self.get(name) };
        // Gemini and Vertex name Google's models under a prefix, and an OpenAI fine-tune is priced by the model that it came from.
        let prefix = if provider.name == "vertex_ai" { "google/" } else { "models/" };
        let name = name.strip_prefix(prefix).unwrap_or(name);
        let name = match name.match_indices(':').nth(1) {
            Some((end, _)) if name.starts_with("ft:") => &name[..end],
            _ => name,
        };
        let is_providers =
            |entry: &&Entry| entry.provider.as_deref().is_none_or(|owner| provider.is(owner));
        self.get(&format!("{}/{name}", provider.name))
            .or_else(|| self.get(name).filter(is_providers))
    }

    /// `document` with the entries for `keys` as they are in `former_document`, which this catalogue was read from.
    pub fn carry_over(
        &self,
        keys: &[String],
        former_document: &str,
        document: &str,
    ) -> Result<String, CatalogError> {
        let former: HashMap<String, Value<'_>> = members(former_document)?.into_iter().collect();
        let mut merged: BTreeMap<String, Value<'_>> = members(document)?.into_iter().collect();
        for entry in keys.iter().filter_map(|key| self.get(key)) {
            merged.extend(former.get(entry.own_key()).map(|value| (entry.key.to_string(), *value)));
        }
        let member = |(key, value): (&String, &Value<'_>)| {
            format!("{}:{}", json::quoted(key), String::from_utf8_lossy(value.raw()))
        };
        Ok(format!("{{{}}}", merged.iter().map(member).collect::<Vec<_>>().join(",\n")))
    }
}

fn members(document: &str) -> Result<Vec<(String, Value<'_>)>, CatalogError> {
    let mut scanner = Scanner::for_reply(document.as_bytes());
    let other_format = |what: &str| CatalogError::OtherFormat(format!("it is {what}"));
    match scanner.peek() {
        Ok(Kind::Object) => {}
        Ok(Kind::Array) => return Err(other_format("a list")),
        _ if document.trim().is_empty() => return Err(other_format("empty")),
        _ => return Err(other_format("not a JSON object")),
    }
    let mut members = Vec::new();
    let mut latest_key = String::new();
    let scanned = scanner.object(|scanner, member| {
        latest_key = String::from_utf8_lossy(&member.name).into_owned();
        let value = scanner.value()?;
        if !NOT_MODELS.contains(&&*latest_key) {
            members.push((latest_key.clone(), value));
        }
        Ok(())
    });
    match scanned.and_then(|()| scanner.finish()) {
        Ok(()) => Ok(members),
        Err(cause) => Err(CatalogError::Damaged { entry: shortened(&latest_key), cause }),
    }
}

fn shortened(name: &str) -> String {
    name.chars().take(MAX_NAME_CHARS).flat_map(char::escape_debug).collect()
}

#[cfg(test)]
mod tests;
