//! What a set of limits applies to: a tenant or a key, whole or for one end user, model or tag.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use crate::api::dialect::without_default_tag;
use crate::meter::receipt::Receipt;

const TENANT: &str = "@";

static NO_TAGS: BTreeMap<String, String> = BTreeMap::new();

/// Names an account within a tenant. It is `@` or a key's id, and for a part of that owner's requests it goes on
/// with a slash, a letter for the kind of part, and the part's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Scope(Arc<str>);

/// Some of an owner's requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part<'a> {
    /// The empty name stands for all requests that name no end user.
    EndUser(&'a str),
    /// A scope has the name without Ollama's default tag, since a model is the same with it or without.
    Model(&'a str),
    /// As `name=value`.
    Tag(&'a str),
}

/// What tells the scopes that a request or an adjustment counts in.
#[derive(Clone, Copy, Debug)]
pub struct Labels<'a> {
    pub key_id: Option<&'a Arc<str>>,
    /// Empty for a request that names none, and `None` for an adjustment that names none.
    pub end_user: Option<&'a str>,
    /// The model that was asked for.
    pub model: Option<&'a str>,
    pub tags: &'a BTreeMap<String, String>,
}

impl Scope {
    pub fn tenant() -> Scope {
        static SHARED: LazyLock<Scope> = LazyLock::new(|| Scope(TENANT.into()));
        SHARED.clone()
    }

    pub fn key(id: &Arc<str>) -> Scope {
        Scope(id.clone())
    }

    /// A part of this scope's owner.
    pub fn with(&self, part: Part<'_>) -> Scope {
        let (kind, name) = match part {
            Part::EndUser(name) => ("/u", name),
            Part::Model(name) => ("/m", without_default_tag(name)),
            Part::Tag(name) => ("/t", name),
        };
        Scope([self.key_id().unwrap_or(TENANT), kind, name].concat().into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `None` if its owner is the tenant.
    pub fn key_id(&self) -> Option<&str> {
        self.0.split('/').next().filter(|owner| *owner != TENANT)
    }

    pub fn part(&self) -> Option<Part<'_>> {
        Some(match self.0.split_once('/')?.1.split_at_checked(1)? {
            ("u", name) => Part::EndUser(name),
            ("m", name) => Part::Model(name),
            (_, name) => Part::Tag(name),
        })
    }

    pub fn end_user(&self) -> Option<&str> {
        match self.part()? {
            Part::EndUser(name) => Some(name),
            Part::Model(_) | Part::Tag(_) => None,
        }
    }

    /// Clients can make any number of such scopes, so each is kept only while it is in use.
    pub fn is_of_an_end_user(&self) -> bool {
        self.end_user().is_some()
    }

    pub fn covers(&self, labels: &Labels<'_>) -> bool {
        let is_of_owner =
            self.key_id().is_none_or(|id| labels.key_id.is_some_and(|key_id| **key_id == *id));
        is_of_owner
            && match self.part() {
                None => true,
                Some(Part::EndUser(name)) => labels.end_user == Some(name),
                Some(Part::Model(name)) => labels.model.map(without_default_tag) == Some(name),
                Some(Part::Tag(pair)) => labels.has_tag(pair),
            }
    }

    /// `tenant` or `key`, for messages.
    pub(super) fn owner_noun(&self) -> &'static str {
        if self.key_id().is_some() { "key" } else { "tenant" }
    }

    /// What follows the name of a limit in a message, such as ` for the end user 'ann'`.
    pub(super) fn qualifier(&self) -> String {
        match self.part() {
            None => String::new(),
            Some(Part::EndUser("")) => " for requests that name no end user".into(),
            Some(Part::EndUser(name)) => format!(" for the end user '{name}'"),
            Some(Part::Model(name)) => format!(" for the model '{name}'"),
            Some(Part::Tag(pair)) => format!(" for the tag '{pair}'"),
        }
    }
}

impl<'a> Labels<'a> {
    pub fn of(receipt: &'a Receipt) -> Labels<'a> {
        Labels {
            key_id: Some(&receipt.key_id),
            end_user: Some(receipt.end_user.as_deref().unwrap_or_default()),
            model: Some(&receipt.model),
            tags: &receipt.tags,
        }
    }

    /// Those of something that counts for a tenant, or a key, and for no part of it.
    pub fn of_owner(key_id: Option<&'a Arc<str>>) -> Labels<'a> {
        Labels { key_id, end_user: None, model: None, tags: &NO_TAGS }
    }

    /// The tenant, and the key if there is one.
    pub fn owners(&self) -> impl Iterator<Item = Scope> + use<> {
        [Scope::tenant()].into_iter().chain(self.key_id.map(Scope::key))
    }

    /// Every part of those that covers them, whether or not it has limits.
    pub fn all_parts(&self) -> Vec<Scope> {
        let pairs: Vec<String> = self.tag_pairs().collect();
        let parts = self.end_user.map(Part::EndUser).into_iter().chain(self.model.map(Part::Model));
        let parts = parts.chain(pairs.iter().map(|pair| Part::Tag(pair)));
        self.owners().flat_map(|owner| parts.clone().map(move |part| owner.with(part))).collect()
    }

    pub fn tag_pairs(&self) -> impl Iterator<Item = String> + use<'a> {
        self.tags.iter().map(|(name, value)| format!("{name}={value}"))
    }

    pub(super) fn has_tag(&self, pair: &str) -> bool {
        pair.split_once('=')
            .is_some_and(|(name, value)| self.tags.get(name).is_some_and(|given| given == value))
    }
}
