//! The labels that usage is attributed to, and filters on them.

use std::collections::BTreeMap;
use std::ops::Range;

use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::Totals;
use tacho_core::meter::unit_totals::UnitTotals;

use crate::ledger::Filter;
use crate::ledger::labels::Folded;

/// Each level keeps the labels of those before it. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Detail {
    /// And the upstream.
    Model = 0,
    Tenant = 1,
    Key = 2,
    /// And the tags.
    EndUser = 3,
    /// Sessions are too many to have totals, so they are added up from the receipts.
    Session = 4,
}

/// An empty one is absent. They are in the order of the table's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Labels<'a> {
    pub tenant: &'a str,
    pub key_id: &'a str,
    pub end_user: &'a str,
    /// A JSON object.
    pub tags: &'a str,
    pub model: &'a str,
    pub upstream: &'a str,
    pub served_model: &'a str,
    pub session: &'a str,
}

/// What a row of totals adds up.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::ledger) struct Sums {
    pub totals: Totals,
    pub units: UnitTotals,
}

/// One receipt or one adjustment.
pub(in crate::ledger) struct Entry<'a> {
    pub at: Timestamp,
    pub tenant: &'a str,
    pub key_id: &'a str,
    pub end_user: &'a str,
    pub tags: String,
    pub model: &'a str,
    pub upstream: &'a str,
    pub served_model: &'a str,
    pub session: &'a str,
    pub sums: Sums,
}

/// The usage that has all of these.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub tenant: Option<String>,
    pub key_id: Option<String>,
    pub end_user: Option<String>,
    pub session: Option<String>,
    /// A name and a value.
    pub tag: Option<(String, String)>,
    pub model: Option<String>,
    pub upstream: Option<String>,
}

impl<'a> Entry<'a> {
    pub fn of(receipt: &'a Receipt) -> Entry<'a> {
        let tags = Some(&receipt.tags).filter(|tags| !tags.is_empty());
        Entry {
            at: receipt.started_at,
            tenant: &receipt.tenant,
            key_id: &receipt.key_id,
            end_user: receipt.end_user.as_deref().unwrap_or_default(),
            tags: tags.and_then(|tags| serde_json::to_string(tags).ok()).unwrap_or_default(),
            model: &receipt.model,
            upstream: &receipt.upstream,
            served_model: &receipt.served_model,
            session: receipt.session.as_deref().unwrap_or_default(),
            sums: Sums { totals: Totals::of(receipt), units: UnitTotals::of(receipt) },
        }
    }

    /// With the labels that its receipt has in the totals.
    pub fn folded(self, folded: &'a Folded) -> Entry<'a> {
        Entry {
            end_user: folded.end_user.as_deref().unwrap_or(self.end_user),
            tags: folded.tags.clone().unwrap_or(self.tags),
            ..self
        }
    }

    pub(super) fn labels(&self) -> Labels<'_> {
        let Entry { tenant, key_id, end_user, model, upstream, served_model, session, .. } = *self;
        Labels {
            tenant,
            key_id,
            end_user,
            tags: &self.tags,
            model,
            upstream,
            served_model,
            session,
        }
    }

    #[cfg(test)]
    pub fn is_in(&self, scope: &Scope) -> bool {
        scope.has(&self.labels())
    }
}

impl Sums {
    pub fn add(&mut self, more: &Sums) {
        self.totals.add(&more.totals);
        self.units.add(&more.units);
    }

    pub fn negated(self) -> Sums {
        Sums { totals: self.totals.negated(), units: self.units.negated() }
    }
}

impl Labels<'_> {
    /// As they are in the `usage` table, which takes every request as served by the model that it asked for.
    pub fn as_asked(self) -> Self {
        Labels { served_model: self.model, ..self }
    }

    /// Without those that a level of detail does not keep.
    pub fn at(self, detail: Detail) -> Self {
        let kept = |label, from: Detail| if detail >= from { label } else { "" };
        Labels {
            tenant: kept(self.tenant, Detail::Tenant),
            key_id: kept(self.key_id, Detail::Key),
            end_user: kept(self.end_user, Detail::EndUser),
            session: kept(self.session, Detail::Session),
            tags: kept(self.tags, Detail::EndUser),
            ..self
        }
    }

    pub fn tags(&self) -> BTreeMap<String, String> {
        if self.tags.is_empty() {
            return BTreeMap::new();
        }
        serde_json::from_str(self.tags).unwrap_or_default()
    }
}

impl Scope {
    /// The least that has the labels that it chooses by.
    pub(super) fn detail(&self) -> Detail {
        match self {
            Scope { session: Some(_), .. } => Detail::Session,
            Scope { end_user: Some(_), .. } | Scope { tag: Some(_), .. } => Detail::EndUser,
            Scope { key_id: Some(_), .. } => Detail::Key,
            Scope { tenant: Some(_), .. } => Detail::Tenant,
            _ => Detail::Model,
        }
    }

    /// It leaves out the end user and the tag, which a receipt may have otherwise than the totals do.
    pub(super) fn receipts_within(&self, times: Range<i64>) -> Filter {
        let Scope { tenant, key_id, session, model, upstream, .. } = self.clone();
        let [from, to] = [times.start, times.end].map(|us| Some(Timestamp::from_unix_us(us)));
        Filter { tenant, key_id, session, model, upstream, from, to, ..Filter::default() }
    }

    /// The columns that must have given values.
    pub(super) fn columns(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let columns = [
            ("tenant", &self.tenant),
            ("key_id", &self.key_id),
            ("end_user", &self.end_user),
            ("model", &self.model),
            ("upstream", &self.upstream),
        ];
        columns.into_iter().filter_map(|(column, value)| Some((column, value.as_ref()?)))
    }

    pub(super) fn has(&self, labels: &Labels<'_>) -> bool {
        let is =
            |wanted: &Option<String>, label| wanted.as_deref().is_none_or(|value| value == label);
        is(&self.tenant, labels.tenant)
            && is(&self.key_id, labels.key_id)
            && is(&self.end_user, labels.end_user)
            && is(&self.session, labels.session)
            && is(&self.model, labels.model)
            && is(&self.upstream, labels.upstream)
            && self.tag.as_ref().is_none_or(|(name, value)| labels.tags().get(name) == Some(value))
    }
}
