//! `POST /admin/v1/apply`.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::pricing::Signed;
use tacho_core::quota::Labels;
use tacho_core::quota::limits::PlainLimits;
use tacho_core::schema;
use tacho_core::wire::strict::{MAX_COUNT, Object, Whole};
use tacho_store::apply::{
    self, AdjustmentEntry, ApplyError, Difference, EndUserEntry, KeyEntry, Kind, Options,
};
use tacho_store::ledger::Correction;
use tacho_store::{Actor, Directory, EndUserSettings, KeySettings, TenantSettings};

use super::adjustments::{OUT_OF_RANGE, time_of_adjustment};
use super::extract::{Operator, Query};
use super::fields::{Name, TenantName, Time};
use super::json_or_toml::{JsonOrToml, with_line};
use super::patch::narrowed;
use super::reply::{JsonResult, run_to_completion};
use super::{keys, tenants};
use crate::app::Gateway;

/// Each entry has all its settings: what it leaves out is at its default.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    tenants: Vec<ListedTenant>,
    keys: Vec<ListedKey>,
    /// If it is left out, pruning leaves end users' settings alone.
    #[schemars(with = "Option<Vec<ListedEndUser>>")]
    end_users: Option<Vec<Object<ListedEndUser>>>,
    #[schemars(with = "Vec<ListedAdjustment>")]
    adjustments: Vec<Object<ListedAdjustment>>,
}

#[derive(Deserialize)]
#[serde(try_from = "Object<tenants::Fields>")]
struct ListedTenant {
    name: TenantName,
    settings: TenantSettings,
}

#[derive(Deserialize)]
#[serde(try_from = "Object<keys::Fields>")]
struct ListedKey {
    tenant: TenantName,
    digest: Option<tacho_store::Digest>,
    settings: KeySettings,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListedEndUser {
    tenant: TenantName,
    id: Name,
    limits: Option<PlainLimits>,
    #[serde(default)]
    disabled: bool,
}

/// A later run finds it by its reference.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListedAdjustment {
    tenant: TenantName,
    /// A key's name.
    key: Option<Name>,
    end_user: Option<Name>,
    model: Option<Name>,
    #[serde(default)]
    tokens: Whole<{ -MAX_COUNT }, MAX_COUNT>,
    cost: Option<Signed>,
    reason: Name,
    reference: Name,
    at: Option<Time>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Mode {
    /// Delete the tenants, keys and settings of end users that the manifest lacks.
    prune: bool,
    /// Tell what would change, and change nothing.
    dry_run: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Applied {
    dry_run: bool,
    differences: Vec<Difference>,
}

schema!(ListedTenant, |generator| narrowed::<tenants::Fields>(generator, &["name"], &[]));

schema!(ListedKey, |generator| {
    let mut schema = narrowed::<keys::Fields>(generator, &["tenant", "name"], &[]);
    // A later run finds the key by its name, so that may not be null here.
    if let Some(name) = schema.pointer_mut("/properties/name") {
        *name = generator.subschema_for::<Name>().into();
    }
    schema
});

pub(super) async fn apply(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Query(Mode { prune, dry_run }): Query<Mode>,
    JsonOrToml { value: manifest, source }: JsonOrToml<Manifest>,
) -> JsonResult<Applied> {
    let applied = apply_manifest(gateway, actor, manifest, Options { prune, dry_run }).await;
    applied.map_err(|error| with_line(error, source.as_ref()))
}

async fn apply_manifest(
    gateway: Arc<Gateway>,
    actor: Actor,
    manifest: Manifest,
    Options { prune, dry_run }: Options,
) -> JsonResult<Applied> {
    // A file that an editor or a pipeline has emptied is valid.
    if prune && manifest.tenants.is_empty() {
        let error = ApiError::in_field(
            Code::InvalidValue,
            "tenants",
            "is empty, so pruning would delete every tenant",
        );
        return Err(ApiError { status: http::StatusCode::CONFLICT, ..error }.into());
    }
    manifest.check()?;
    let manifest = manifest.resolve(&gateway.store.directory)?;
    run_to_completion(async move {
        let differences =
            gateway.store.directory.apply(actor, manifest, Options { prune, dry_run }).await?;
        if !dry_run {
            recount(&gateway, &differences).await;
        }
        Ok(Json(Applied { dry_run, differences }))
    })
    .await
}

async fn recount(gateway: &Gateway, differences: &[Difference]) {
    if differences.iter().any(|difference| difference.kind == Kind::Adjustment) {
        gateway.store.ledger.invalidate_spend().await;
    }
    let mut changed = HashMap::<&str, Vec<Labels<'_>>>::new();
    for difference in differences {
        let end_user = difference.name.as_deref().filter(|_| difference.kind == Kind::EndUser);
        changed
            .entry(&difference.tenant)
            .or_default()
            .push(Labels { end_user, ..Labels::of_owner(difference.key_id.as_ref()) });
    }
    gateway.recount_all(changed).await;
}

impl Manifest {
    /// Finds the faults that need no gateway: something that is listed twice.
    pub fn check(&self) -> Result<(), ApplyError> {
        require_distinct(
            "tenants",
            "name",
            self.tenants.iter().map(|tenant| Some(tenant.name.trimmed())),
        )?;
        require_distinct(
            "keys",
            "name",
            self.keys.iter().map(|key| Some((key.tenant.trimmed(), &key.settings.name))),
        )?;
        require_distinct("keys", "key_sha256", self.keys.iter().map(|key| key.digest))?;
        require_distinct(
            "end_users",
            "id",
            self.end_users
                .iter()
                .flatten()
                .map(|Object(person)| Some((person.tenant.trimmed(), &person.id.0))),
        )?;
        require_distinct(
            "adjustments",
            "reference",
            self.adjustments
                .iter()
                .map(|Object(entry)| Some((entry.tenant.trimmed(), &entry.reference.0))),
        )
    }

    /// The tenants that entries name and that it does not list. They must exist already.
    pub fn unlisted_tenants(&self) -> BTreeSet<String> {
        let listed: HashSet<&str> =
            self.tenants.iter().map(|tenant| tenant.name.trimmed()).collect();
        let of_end_users = self.end_users.iter().flatten().map(|Object(person)| &person.tenant);
        let of_adjustments = self.adjustments.iter().map(|Object(entry)| &entry.tenant);
        let named =
            self.keys.iter().map(|key| &key.tenant).chain(of_end_users).chain(of_adjustments);
        named
            .map(TenantName::trimmed)
            .filter(|name| !listed.contains(name))
            .map(String::from)
            .collect()
    }

    pub fn summary(&self) -> String {
        let Manifest { tenants, keys, end_users, adjustments } = self;
        format!(
            "Tenants: {}. Keys: {}. End users: {}. Adjustments: {}.",
            tenants.len(),
            keys.len(),
            end_users.as_ref().map_or(0, Vec::len),
            adjustments.len()
        )
    }

    fn resolve(self, directory: &Directory) -> Result<apply::Manifest, ApplyError> {
        let tenants: Vec<_> = self
            .tenants
            .into_iter()
            .map(|tenant| (tenant.name.stored_in(directory), tenant.settings))
            .collect();
        let zones: HashMap<_, _> =
            tenants.iter().map(|(name, settings)| (name, &settings.timezone)).collect();
        let adjustment = |(position, Object(entry)): (usize, Object<ListedAdjustment>)| {
            let tenant = entry.tenant.stored_in(directory);
            let zone = zones
                .get(&tenant)
                .map(|zone| (*zone).clone())
                .or_else(|| directory.zone_of(&tenant))
                .unwrap_or_default();
            let out_of_range = || ApplyError::Entry {
                field: format!("adjustments[{position}].at"),
                problem: OUT_OF_RANGE.into(),
            };
            let [key_name, end_user, model] =
                [entry.key, entry.end_user, entry.model].map(|field| field.map(|name| name.0));
            let is_dated = entry.at.is_some();
            let correction = Correction {
                at: time_of_adjustment(entry.at, &zone).ok_or_else(out_of_range)?,
                tenant,
                key_id: None,
                end_user,
                model,
                tokens: entry.tokens.0,
                cost: entry.cost.unwrap_or_default().0,
                reason: entry.reason.0,
                reference: Some(entry.reference.0),
            };
            Ok(AdjustmentEntry { key_name, is_dated, correction })
        };
        let key = |ListedKey { tenant, digest, settings }| KeyEntry {
            tenant: tenant.stored_in(directory),
            digest,
            settings,
        };
        let end_user = |Object(ListedEndUser { tenant, id, limits, disabled })| EndUserEntry {
            tenant: tenant.stored_in(directory),
            name: id.0,
            settings: EndUserSettings { limits, disabled },
        };
        Ok(apply::Manifest {
            adjustments: self
                .adjustments
                .into_iter()
                .enumerate()
                .map(adjustment)
                .collect::<Result<_, ApplyError>>()?,
            keys: self.keys.into_iter().map(key).collect(),
            end_users: self.end_users.map(|all| all.into_iter().map(end_user).collect()),
            tenants,
        })
    }
}

fn require_distinct<T: Eq + Hash>(
    list: &str,
    field: &str,
    mut values: impl Iterator<Item = Option<T>>,
) -> Result<(), ApplyError> {
    let mut seen = HashSet::new();
    match values.position(|value| value.is_some_and(|value| !seen.insert(value))) {
        Some(position) => Err(ApplyError::Entry {
            field: format!("{list}[{position}].{field}"),
            problem: "is that of an earlier entry too".into(),
        }),
        None => Ok(()),
    }
}

impl TryFrom<Object<tenants::Fields>> for ListedTenant {
    type Error = &'static str;

    fn try_from(Object(mut fields): Object<tenants::Fields>) -> Result<Self, Self::Error> {
        let name = fields.name.0.take().ok_or("missing field `name`")?;
        let mut settings = TenantSettings::default();
        fields.apply(&mut settings);
        Ok(ListedTenant { name, settings })
    }
}

impl TryFrom<Object<keys::Fields>> for ListedKey {
    type Error = &'static str;

    fn try_from(Object(mut fields): Object<keys::Fields>) -> Result<Self, Self::Error> {
        let tenant = fields.tenant.0.take().ok_or("missing field `tenant`")?;
        let digest = fields.key_sha256.0.take().flatten().map(|digest| digest.0);
        let mut settings = KeySettings::default();
        fields.apply(&mut settings);
        settings.name.as_ref().ok_or("missing field `name`")?;
        Ok(ListedKey { tenant, digest, settings })
    }
}
