//! Models whose name has a `*`, and the model that each name that matches one stands for.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tacho_core::pricing::catalog::Catalog;

use super::{LoadedCatalog, Model, Target};
use crate::config::{ModelConfig, TargetConfig, is_valid_name};

/// Clients choose the names, so their number has a bound. Beyond it all are forgotten, with what was learnt of them.
const MAX_INSTANCES: usize = 1_024;

/// The models that patterns have given, by the name that was asked for.
#[derive(Default)]
pub(super) struct Instances(Mutex<HashMap<Box<str>, Arc<Model>>>);

/// The pattern with the most letters of its own that `name` matches, and the part of `name` that its `*` stands for.
/// Of two that are equal, the first in the configuration counts.
pub(super) fn best_match<'a>(
    models: &[Arc<Model>],
    name: &'a str,
) -> Option<(Arc<Model>, &'a str)> {
    let matches = models.iter().filter_map(|model| {
        let (before, after) = model.config.pattern()?;
        Some((model, name.strip_prefix(before)?.strip_suffix(after)?))
    });
    let (model, part) =
        matches.min_by_key(|(_, part)| part.len()).filter(|_| is_valid_name(name))?;
    Some((model.clone(), part))
}

impl Instances {
    /// The model that serves `name`, whose `part` the `*` of `pattern` stands for. It has the pattern's own name, so
    /// that labels stay bounded. `catalog` is called under the lock, so that [`Instances::clear`] misses none.
    pub fn get(
        &self,
        pattern: Arc<Model>,
        name: &str,
        part: &str,
        catalog: impl FnOnce() -> Option<Arc<LoadedCatalog>>,
    ) -> Arc<Model> {
        let mut instances = self.0.lock();
        if let Some(known) = instances.get(name) {
            return known.clone();
        }
        let loaded = catalog();
        let instance = instance(&pattern, part, loaded.as_ref().map(|loaded| &loaded.catalog));
        if instances.len() >= MAX_INSTANCES {
            instances.clear();
        }
        instances.insert(name.into(), instance.clone());
        instance
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

/// The targets that a pattern's `target` stands for, one for each name that `catalog` may price.
pub(super) fn targets_in(target: &Target, catalog: &Catalog) -> Vec<Target> {
    let Some((before, after)) = target.config().catalog_pattern() else { return Vec::new() };
    // A key may have its provider's name before the model's.
    let names = catalog
        .keys()
        .flat_map(|key| [key].into_iter().chain(key.split_once('/').map(|(_, name)| name)));
    let parts: BTreeSet<&str> =
        names.filter_map(|name| name.strip_prefix(before)?.strip_suffix(after)).collect();
    let target_of =
        |part| Target { model: instance(&target.model, part, Some(catalog)), index: target.index };
    let mut keys = HashSet::new();
    let has_own_entry = |target: &Target| {
        target.pricing().entry.as_ref().is_some_and(|entry| keys.insert(entry.key.clone()))
    };
    parts.into_iter().map(target_of).filter(has_own_entry).collect()
}

fn instance(pattern: &Model, part: &str, catalog: Option<&Catalog>) -> Arc<Model> {
    let name = pattern.config.name.replace('*', part);
    let mut config = ModelConfig { matched_name: Some(name.into()), ..pattern.config.clone() };
    for target in &mut config.targets {
        fill_in(target, part);
    }
    Model::on(config, pattern.upstreams.clone(), catalog)
}

fn fill_in(target: &mut TargetConfig, part: &str) {
    target.upstream_model = target.upstream_model.replace('*', part).into();
    target.catalog_model = target.catalog_model.as_ref().map(|key| key.replace('*', part));
    if let Some(card) = &mut target.price {
        let mut named = (**card).clone().for_model(&target.upstream_model);
        named.is_claude |= card.is_claude;
        *card = named.into();
    }
}
