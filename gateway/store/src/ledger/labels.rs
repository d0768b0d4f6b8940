//! The end users and tags that each tenant's totals have rows for.
//!
//! Clients choose those names, so their number has a bound. Usage under any further name is totalled as `(other)`.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::time::Timestamp;

use tacho_core::quota::Labels;
use tacho_core::quota::limits::Limits;

use super::Ledger;
use super::erasure::ERASED;
use crate::facts::{self, Fact};
use crate::sql::{Connection, Json, Result, values};
use crate::{JWT_KEY_ID, StoreError};

const OTHER: &str = "(other)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Kind {
    EndUser,
    Tag,
}

/// How many of each a tenant may have.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LabelBounds {
    pub end_users: u32,
    pub tag_values: u32,
}

/// What a receipt has in the totals in place of its own end user or tags.
#[derive(Debug, Default)]
pub(super) struct Folded {
    pub end_user: Option<String>,
    /// A JSON object.
    pub tags: Option<String>,
}

/// A tenant, a kind and a name.
type Label<'a> = (&'a str, Kind, String);

impl Default for LabelBounds {
    fn default() -> Self {
        LabelBounds { end_users: 100_000, tag_values: 10_000 }
    }
}

impl Ledger {
    /// They are kept in the store, so that every replica folds alike, and so does the recovery of a journal.
    pub async fn set_label_bounds(&self, bounds: LabelBounds) -> Result<(), StoreError> {
        let set = move |connection: &Connection| match stored_bounds(connection)? {
            stored if stored == bounds => Ok(()),
            _ => facts::set(connection, Fact::LabelBounds, Json(bounds)),
        };
        self.primary_database.run(set).await
    }
}

/// Notes the receipts' end users and tags, and tells for each receipt which of them there was no room for.
pub(super) fn fold(connection: &Connection, receipts: &[&Receipt]) -> Result<Vec<Folded>> {
    // An issuer vouches for the names in its tokens, so clients cannot make those up.
    let vouched = seen(receipts.iter().copied().filter(|receipt| *receipt.key_id == *JWT_KEY_ID));
    let vouched: Vec<_> = vouched
        .into_iter()
        .filter(|((_, kind, _), _)| *kind == Kind::EndUser)
        .map(|(label, at)| (label, Some(at)))
        .collect();
    insert(connection, &vouched)?;
    let refused = admit(connection, seen(receipts.iter().copied()), stored_bounds)?;
    let mut known_tag_names = HashMap::new();
    let mut fold_one = |receipt: &Receipt| {
        let is_refused = |kind, name: String| refused.contains(&(&*receipt.tenant, kind, name));
        let mut tags = BTreeMap::new();
        for (name, value) in &receipt.tags {
            if !is_refused(Kind::Tag, format!("{name}={value}")) {
                tags.insert(name.clone(), value.clone());
                continue;
            }
            let key = (receipt.tenant.clone(), name.clone());
            let is_known = match known_tag_names.get(&key) {
                Some(is_known) => *is_known,
                None => *known_tag_names.entry(key).or_insert(has_tag_named(
                    connection,
                    &receipt.tenant,
                    name,
                )?),
            };
            tags.insert(if is_known { name.clone() } else { OTHER.into() }, OTHER.into());
        }
        Ok(Folded {
            end_user: receipt
                .end_user
                .clone()
                .is_some_and(|name| is_refused(Kind::EndUser, name))
                .then(|| OTHER.into()),
            tags: (tags != receipt.tags).then(|| serde_json::json!(tags).to_string()),
        })
    };
    receipts
        .iter()
        .map(|receipt| if refused.is_empty() { Ok(Folded::default()) } else { fold_one(receipt) })
        .collect()
}

/// The receipts' end users and tags, each with its latest use. They are sorted, so that replicas lock their rows in one order.
fn seen<'a>(receipts: impl Iterator<Item = &'a Receipt>) -> BTreeMap<Label<'a>, Timestamp> {
    let mut seen = BTreeMap::<Label<'_>, Timestamp>::new();
    for receipt in receipts {
        let end_user = receipt
            .end_user
            .clone()
            .filter(|name| name != ERASED)
            .map(|name| (Kind::EndUser, name));
        let tags = Labels::of(receipt).tag_pairs().map(|pair| (Kind::Tag, pair));
        for (kind, name) in end_user.into_iter().chain(tags) {
            let latest = seen.entry((&receipt.tenant, kind, name)).or_default();
            *latest = receipt.started_at.max(*latest);
        }
    }
    seen
}

/// Notes the names in receipts that an earlier release has stored, whatever the bound, since the totals have them already.
pub(super) fn register_unfolded(connection: &Connection, receipts: &[Receipt]) -> Result<()> {
    admit(connection, seen(receipts.iter()), |_| {
        Ok(LabelBounds { end_users: u32::MAX, tag_values: u32::MAX })
    })
    .map(drop)
}

/// Notes the tags that have limits, whatever the bound, so that clients cannot have them folded.
pub(crate) fn register_limited_tags(
    connection: &Connection,
    tenant: &str,
    limits: &Limits,
) -> Result<()> {
    insert(
        connection,
        &limits
            .per_tag
            .keys()
            .map(|pair| ((tenant, Kind::Tag, pair.clone()), None))
            .collect::<Vec<_>>(),
    )
}

/// Whether the name's usage is totalled as `(other)`. With no tenant, whether that may be so in any.
pub(crate) fn is_folded(
    connection: &Connection,
    tenant: Option<&str>,
    end_user: &str,
) -> Result<bool> {
    let sql = "SELECT 1 FROM label_counts WHERE kind = 'end_user' AND count >= ?1 AND tenant = coalesce(?2, tenant) AND NOT EXISTS (
                   SELECT 1 FROM labels WHERE labels.tenant = label_counts.tenant AND kind = 'end_user' AND name = ?3
               )";
    Ok(!end_user.is_empty()
        && connection
            .exists(sql, &values![stored_bounds(connection)?.end_users, tenant, end_user])?)
}

/// Notes an end user whom an operator has named, whatever the bound.
pub(crate) fn register_end_user(
    connection: &Connection,
    tenant: &str,
    name: &str,
    seen_at: Option<Timestamp>,
) -> Result<()> {
    insert(connection, &[((tenant, Kind::EndUser, name.into()), seen_at)])
}

pub(super) fn remove_end_users(
    connection: &Connection,
    tenant: &str,
    names: &HashSet<String>,
) -> Result<()> {
    let sql = "DELETE FROM labels WHERE tenant = ? AND kind = 'end_user' AND name = ?";
    let removed: u64 =
        connection.execute_each(sql, names.iter().map(|name| values![tenant, name]))?.iter().sum();
    add_to_counts(connection, [((tenant, Kind::EndUser), -removed.cast_signed())].into())
}

/// Returns those that are new and do not fit.
fn admit<'a>(
    connection: &Connection,
    seen: BTreeMap<Label<'a>, Timestamp>,
    bounds: fn(&Connection) -> Result<LabelBounds>,
) -> Result<HashSet<Label<'a>>> {
    if seen.is_empty() {
        return Ok(HashSet::new());
    }
    let sql = "UPDATE labels SET last_seen = CASE WHEN last_seen > ?4 THEN last_seen ELSE ?4 END
               WHERE tenant = ?1 AND kind = ?2 AND name = ?3";
    let rows = seen
        .iter()
        .map(|((tenant, kind, name), at)| values![*tenant, <&str>::from(kind), name, *at]);
    let updated = connection.execute_each(sql, rows)?;
    let new: Vec<_> = seen
        .into_iter()
        .zip(updated)
        .filter(|(_, count)| *count == 0)
        .map(|(label, _)| label)
        .collect();

    let (mut admitted, mut refused) = (Vec::new(), HashSet::new());
    for of_one_kind in new.chunk_by(|(a, _), (b, _)| (a.0, a.1) == (b.0, b.1)) {
        let (tenant, kind, _) = of_one_kind[0].0;
        let bounds = bounds(connection)?;
        let bound = if kind == Kind::EndUser { bounds.end_users } else { bounds.tag_values };
        let sql = "SELECT count FROM label_counts WHERE tenant = ? AND kind = ?";
        let count: u32 = connection.value(sql, &values![tenant, <&str>::from(kind)])?.unwrap_or(0);
        let (fitting, others) =
            of_one_kind.split_at((bound.saturating_sub(count) as usize).min(of_one_kind.len()));
        admitted.extend(fitting.iter().map(|(label, at)| (label.clone(), Some(*at))));
        refused.extend(others.iter().map(|(label, _)| label.clone()));
    }
    insert(connection, &admitted).map(|()| refused)
}

fn insert(connection: &Connection, labels: &[(Label<'_>, Option<Timestamp>)]) -> Result<()> {
    if labels.is_empty() {
        return Ok(());
    }
    let rows = labels
        .iter()
        .map(|((tenant, kind, name), at)| values![*tenant, <&str>::from(kind), name, *at]);
    let inserted = connection
        .execute_each("INSERT INTO labels VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)?;
    let mut added = BTreeMap::new();
    for (((tenant, kind, _), _), count) in labels.iter().zip(inserted) {
        *added.entry((*tenant, *kind)).or_default() += count.cast_signed();
    }
    add_to_counts(connection, added)
}

fn add_to_counts(connection: &Connection, changes: BTreeMap<(&str, Kind), i64>) -> Result<()> {
    let sql = "INSERT INTO label_counts VALUES (?1, ?2, ?3) ON CONFLICT (tenant, kind) DO UPDATE SET count = label_counts.count + ?3";
    let rows = changes
        .into_iter()
        .map(|((tenant, kind), change)| values![tenant, <&str>::from(kind), change]);
    connection.execute_each(sql, rows).map(drop)
}

impl Folded {
    /// Those of a receipt's tags that the totals have as they are.
    pub fn kept_tags(&self, receipt: &Receipt) -> Option<BTreeMap<String, String>> {
        let mut tags: BTreeMap<String, String> = serde_json::from_str(self.tags.as_ref()?).ok()?;
        tags.retain(|name, value| receipt.tags.get(name) == Some(value));
        Some(tags)
    }
}

fn has_tag_named(connection: &Connection, tenant: &str, name: &str) -> Result<bool> {
    // `>` is the character after `=`.
    let sql = "SELECT 1 FROM labels WHERE tenant = ? AND kind = 'tag' AND name >= ? AND name < ?";
    connection.exists(sql, &values![tenant, format!("{name}="), format!("{name}>")])
}

fn stored_bounds(connection: &Connection) -> Result<LabelBounds> {
    Ok(facts::get_json(connection, Fact::LabelBounds)?.unwrap_or_default())
}
