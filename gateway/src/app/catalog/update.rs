//! A catalogue that has been read from its source and is not in force yet, and what it would change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context;
use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::pricing::Unit;
use tacho_core::pricing::catalog::{Catalog, Entry};
use tacho_store::{
    Actor, CatalogVersion, Prices, StoreError, StoredCatalog, ValueChange, wall_clock,
};

use super::source;
use crate::config::{CatalogSettings, sha256_hex};
use crate::upstream::{LoadedCatalog, ModelRegistry, Target, TargetPricing};

/// A document may have any number of bad entries.
const MAX_SKIPPED_SHOWN: usize = 100;

pub struct Update {
    loaded: LoadedCatalog,
    document: String,
    pub changes: CatalogChanges,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct CatalogChanges {
    #[serde(flatten)]
    pub contents: CatalogContents,
    /// How many of its entries are new, gone or different, whether or not this gateway uses them.
    pub added: usize,
    pub removed: usize,
    pub changed: usize,
    /// Entries in use that the source has lost, or no longer has a price in. They stay as they were.
    pub kept: Vec<String>,
    /// What changes for the models that this gateway serves.
    pub models: Vec<ModelChange>,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct CatalogContents {
    pub entries: usize,
    /// How many entries could not be read.
    pub skipped: usize,
    /// The first of those, each with the reason.
    pub skipped_entries: BTreeMap<String, String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelChange {
    pub model: Arc<str>,
    pub upstream: Arc<str>,
    /// Each rate or limit that changes, by its label.
    pub changes: BTreeMap<String, ValueChange>,
}

impl Update {
    /// `former` is the stored catalogue, if that is from the same source.
    pub async fn read(
        settings: &CatalogSettings,
        registry: &ModelRegistry,
        former: Option<StoredCatalog>,
    ) -> anyhow::Result<Update> {
        let unusable = || format!("the catalogue {} cannot be used", settings.source);
        let mut document = source::read(&settings.source).await.with_context(unusable)?;
        let targets = registry.targets();
        let in_force = registry.catalog();
        let source_sha256 = settings.source_sha256.clone();
        let prepare = move || {
            let mut catalog = Catalog::parse(&document)?;
            let contents = CatalogContents::of(&catalog);
            let mut kept = Vec::new();
            if let Some(former) = former.filter(|former| former.document != document) {
                let former_catalog = Catalog::parse(&former.document)?;
                kept = lost_prices(&targets, &former_catalog, &catalog);
                if !kept.is_empty() {
                    document = former_catalog.carry_over(&kept, &former.document, &document)?;
                    catalog = Catalog::parse(&document)?;
                }
            }
            let empty = Catalog::default();
            let before = in_force.as_ref().map_or(&empty, |loaded| &loaded.catalog);
            let changes = CatalogChanges {
                contents,
                kept,
                ..CatalogChanges::between(before, &catalog, &targets)
            };
            let version = CatalogVersion {
                source_sha256,
                document_sha256: sha256_hex(&document),
                read_at: wall_clock::now().to_millisecond(),
            };
            anyhow::Ok(Update { loaded: LoadedCatalog { version, catalog }, document, changes })
        };
        tokio::task::spawn_blocking(prepare).await?.with_context(unusable)
    }

    /// Puts it in force in this process alone, and stores nothing.
    pub fn preview(self, registry: &ModelRegistry) -> CatalogChanges {
        registry.set_catalog(Arc::new(self.loaded));
        self.changes
    }

    /// Stores it with its audit entries, and only then puts it in force.
    pub async fn apply(
        self,
        registry: &ModelRegistry,
        prices: &Prices,
        actor: Actor,
    ) -> Result<CatalogChanges, StoreError> {
        let Update { loaded, document, changes } = self;
        let stored = StoredCatalog { version: loaded.version.clone(), document };
        prices.save_catalog(actor, stored, registry.prices_with(Some(&loaded.catalog))).await?;
        if let Some((key, reason)) = changes.contents.skipped_entries.first_key_value() {
            let count = changes.contents.skipped;
            tracing::warn!(
                "entries of the catalogue are skipped ({count}), such as `{key}`: {reason}"
            );
        }
        if !changes.kept.is_empty() {
            tracing::warn!(
                "the catalogue has lost the prices of {}, which stay as they were",
                changes.kept.join(", ")
            );
        }
        registry.set_catalog(Arc::new(loaded));
        Ok(changes)
    }
}

impl CatalogChanges {
    fn between(before: &Catalog, after: &Catalog, targets: &[Target]) -> CatalogChanges {
        let model_change = |target: Target| ModelChange {
            model: target.model.config.requested_name().clone(),
            upstream: target.upstream().name().clone(),
            changes: ValueChange::between(
                &terms(target.pricing()),
                &terms(&target.pricing_with(Some(after))),
            ),
        };
        let has_changed =
            |key: &&str| after.get(key).is_some_and(|now| Some(now) != before.get(key));
        CatalogChanges {
            added: after.keys().filter(|key| before.get(key).is_none()).count(),
            removed: before.keys().filter(|key| after.get(key).is_none()).count(),
            changed: before.keys().filter(has_changed).count(),
            models: targets
                .iter()
                .flat_map(|target| target.expand_pattern(before))
                .map(model_change)
                .filter(|model| !model.changes.is_empty())
                .collect(),
            ..CatalogChanges::default()
        }
    }
}

impl CatalogContents {
    pub fn of(catalog: &Catalog) -> CatalogContents {
        CatalogContents {
            entries: catalog.len(),
            skipped: catalog.skipped.len(),
            skipped_entries: catalog.skipped.clone().into_iter().take(MAX_SKIPPED_SHOWN).collect(),
        }
    }
}

/// The keys of the entries that price one of `targets` in `before`, and lack a price or a rate of plain tokens in `after`.
fn lost_prices(targets: &[Target], before: &Catalog, after: &Catalog) -> Vec<String> {
    let targets = targets.iter().flat_map(|target| target.expand_pattern(before));
    let in_use = targets.filter_map(|target| target.pricing_with(Some(before)).entry);
    let prices = |entry: Option<&Entry>| {
        let card = entry.and_then(|entry| entry.card.as_ref());
        let has_rate = |unit| card.is_some_and(|card| card.has_rate_for(unit));
        [card.is_some(), has_rate(Unit::Input), has_rate(Unit::Output)]
    };
    let lost = in_use.filter(|entry| {
        prices(Some(entry))
            .into_iter()
            .zip(prices(after.get(&entry.key)))
            .any(|(had, has)| had && !has)
    });
    lost.map(|entry| entry.key.to_string()).collect::<BTreeSet<_>>().into_iter().collect()
}

/// A target's rates, and the limits that the catalogue gives it.
fn terms(pricing: &TargetPricing) -> BTreeMap<String, String> {
    let limits = pricing.entry.iter().flat_map(|entry| {
        [("context_window", entry.max_input_tokens), ("max_output_tokens", entry.max_output_tokens)]
    });
    let limits = limits.filter_map(|(label, tokens)| Some((label.to_owned(), tokens?.to_string())));
    pricing.rates().into_iter().chain(limits).collect()
}
