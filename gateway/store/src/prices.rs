//! The catalogue that the gateway prices by, and the audit of every change of price.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tacho_core::meter::time::Timestamp;

use crate::database::Database;
use crate::facts::{self, Fact};
use crate::sql::{AdvisoryLock, Connection, Json, Result, Row, values};
use crate::{Actor, StoreError, wall_clock};

pub struct Prices {
    pub(crate) database: Arc<Database>,
    /// A replica's own database, whose copy of the catalogue lets it start while PostgreSQL is away.
    pub(crate) local: Option<Arc<Database>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CatalogVersion {
    /// Of the configured source, which may have a secret in it.
    pub source_sha256: String,
    pub document_sha256: String,
    /// When the source was last read.
    pub read_at: Timestamp,
}

#[derive(Clone)]
pub struct StoredCatalog {
    pub version: CatalogVersion,
    pub document: String,
}

/// A model's price on one upstream.
pub struct TargetPrice {
    pub model: Arc<str>,
    pub upstream: Arc<str>,
    /// Each rate by its label. It is empty for no price.
    pub rates: BTreeMap<String, String>,
}

/// A value before and after. Null stands for none.
#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ValueChange {
    pub from: Option<String>,
    pub to: Option<String>,
}

impl ValueChange {
    /// Each label whose value differs.
    pub fn between(
        before: &BTreeMap<String, String>,
        after: &BTreeMap<String, String>,
    ) -> BTreeMap<String, ValueChange> {
        let differing = before
            .keys()
            .chain(after.keys())
            .filter(|label| before.get(*label) != after.get(*label));
        let change = |label: &String| ValueChange {
            from: before.get(label).cloned(),
            to: after.get(label).cloned(),
        };
        differing.map(|label| (label.clone(), change(label))).collect()
    }
}

impl Prices {
    pub async fn catalog_version(&self) -> Result<Option<CatalogVersion>, StoreError> {
        self.database.run(|connection| facts::get_json(connection, Fact::Catalog)).await
    }

    /// While PostgreSQL is away, a replica gives the one that it last read.
    pub async fn catalog(&self) -> Result<Option<StoredCatalog>, StoreError> {
        let read = |connection: &Connection| read_catalog(&*connection.snapshot()?);
        match (self.database.run(read).await, &self.local) {
            (Err(StoreError::Unreachable(_)), Some(local)) => local.run(read).await,
            (Ok(Some(catalog)), Some(_)) => self.keep_locally(catalog).await.map(Some),
            (result, _) => result,
        }
    }

    /// Stores a catalogue with the prices that follow from it, and audits both, or does none of that.
    pub async fn save_catalog(
        &self,
        actor: Actor,
        catalog: StoredCatalog,
        prices: Vec<TargetPrice>,
    ) -> Result<(), StoreError> {
        let save = move |connection: &Connection| {
            let transaction = connection.write(AdvisoryLock::Change)?;
            if write_catalog(&transaction, &catalog)? {
                let details = json!({"sha256": catalog.version.document_sha256});
                actor.audit(
                    &transaction,
                    wall_clock::now(),
                    "catalog.update",
                    "catalog",
                    details,
                )?;
            }
            record(&transaction, &actor, &prices)?;
            transaction.commit().map(|()| catalog)
        };
        let catalog = self.database.run(save).await?;
        self.keep_locally(catalog).await.map(drop)
    }

    /// Audits each of these prices that is not as it was last recorded.
    pub async fn record(&self, actor: Actor, prices: Vec<TargetPrice>) -> Result<(), StoreError> {
        let save = move |connection: &Connection| {
            // Asked first, so that a start or a reload that changes no price takes no lock.
            if has_recorded(connection)? && unrecorded(connection, &prices)?.is_empty() {
                return Ok(());
            }
            let transaction = connection.write(AdvisoryLock::Change)?;
            record(&transaction, &actor, &prices)?;
            transaction.commit()
        };
        self.database.run(save).await
    }

    async fn keep_locally(&self, catalog: StoredCatalog) -> Result<StoredCatalog, StoreError> {
        let Some(local) = &self.local else { return Ok(catalog) };
        let keep = move |connection: &Connection| {
            let transaction = connection.write(AdvisoryLock::Change)?;
            write_catalog(&transaction, &catalog)?;
            transaction.commit().map(|()| catalog)
        };
        local.run(keep).await
    }
}

fn read_catalog(connection: &Connection) -> Result<Option<StoredCatalog>> {
    let version = facts::get_json(connection, Fact::Catalog)?;
    let document = facts::get(connection, Fact::CatalogDocument)?;
    Ok(version.zip(document).map(|(version, document)| StoredCatalog { version, document }))
}

/// Tells whether the document is new.
fn write_catalog(connection: &Connection, catalog: &StoredCatalog) -> Result<bool> {
    let former: Option<CatalogVersion> = facts::get_json(connection, Fact::Catalog)?;
    let is_new =
        former.is_none_or(|former| former.document_sha256 != catalog.version.document_sha256);
    if is_new {
        facts::set(connection, Fact::CatalogDocument, &catalog.document)?;
    }
    facts::set(connection, Fact::Catalog, Json(&catalog.version)).map(|()| is_new)
}

/// The prices that differ from those recorded, each with what has changed.
fn unrecorded<'a>(
    connection: &Connection,
    prices: &'a [TargetPrice],
) -> Result<Vec<(&'a TargetPrice, BTreeMap<String, ValueChange>)>> {
    let read =
        |row: &dyn Row| row.take().map(|(model, upstream, Json(rates))| ((model, upstream), rates));
    let recorded = connection.all("SELECT model, upstream, rates FROM prices", &[], read)?;
    let recorded: HashMap<(Arc<str>, Arc<str>), BTreeMap<String, String>> =
        recorded.into_iter().collect();
    let with_changes = prices.iter().map(|price| {
        let former = recorded.get(&(price.model.clone(), price.upstream.clone()));
        (price, ValueChange::between(former.unwrap_or(&BTreeMap::new()), &price.rates))
    });
    Ok(with_changes.filter(|(_, changes)| !changes.is_empty()).collect())
}

fn has_recorded(connection: &Connection) -> Result<bool> {
    Ok(facts::get::<String>(connection, Fact::PricesRecorded)?.is_some())
}

/// The first prices that a store is given change nothing, so they leave no entry.
fn record(connection: &Connection, actor: &Actor, prices: &[TargetPrice]) -> Result<()> {
    let is_change = has_recorded(connection)?;
    for (TargetPrice { model, upstream, rates }, changes) in unrecorded(connection, prices)? {
        let sql = "INSERT INTO prices VALUES (?1, ?2, ?3) ON CONFLICT (model, upstream) DO UPDATE SET rates = ?3";
        connection.execute(sql, &values![model, upstream, Json(rates)])?;
        if is_change {
            let details = json!({"upstream": upstream, "rates": changes});
            actor.audit(connection, wall_clock::now(), "price.change", model, details)?;
        }
    }
    facts::set(connection, Fact::PricesRecorded, "yes")
}
