//! The end users who have settings of their own.

use std::collections::HashMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tacho_core::quota::calendar::Period;
use tacho_core::quota::limits::PlainLimits;

use super::{Actor, Change, Directory, DirectoryError, Tenant, keys, tenants};
use crate::ledger::labels;
use crate::sql::{Connection, Json, Result, Value, values};

/// By name.
pub type EndUsers = HashMap<String, EndUserSettings>;

// Stored as JSON, so that a setting added later takes its default in older rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EndUserSettings {
    /// They take the place of the tenant's `per_end_user`, for this person. Null leaves that in force.
    pub limits: Option<PlainLimits>,
    pub disabled: bool,
}

impl Directory {
    pub async fn set_end_user(
        &self,
        actor: Actor,
        tenant: String,
        name: String,
        settings: EndUserSettings,
    ) -> Result<(), DirectoryError> {
        self.change(actor, move |change| {
            change.set_end_user(&change.tenant(&tenant)?.name, &name, &settings).map(drop)
        })
        .await
    }
}

impl Change<'_> {
    /// Returns the settings as they were.
    pub(super) fn set_end_user(
        &self,
        tenant: &str,
        name: &str,
        settings: &EndUserSettings,
    ) -> Result<EndUserSettings, DirectoryError> {
        let sql = "DELETE FROM end_users WHERE tenant = ? AND name = ? RETURNING settings";
        let before: EndUserSettings = self
            .connection
            .value(sql, &values![tenant, name])?
            .map(|Json(settings)| settings)
            .unwrap_or_default();
        if *settings != EndUserSettings::default() {
            self.connection.execute(
                "INSERT INTO end_users VALUES (?, ?, ?)",
                &values![tenant, name, Json(settings)],
            )?;
        }
        labels::register_end_user(self.connection, tenant, name, None)?;
        if before != *settings {
            self.audit(
                "end_user.update",
                tenant,
                json!({"end_user": name, "from": before, "to": settings}),
            )?;
        }
        Ok(before)
    }
}

/// Gives the tenants their end users. `tests` must choose the rows of at least those tenants.
pub(super) fn attach(
    connection: &Connection,
    tenants: &mut [Tenant],
    tests: &str,
    values: &[Value<'_>],
) -> Result<()> {
    let mut by_tenant = HashMap::<Arc<str>, EndUsers>::new();
    let sql = format!("SELECT tenant, name, settings FROM end_users WHERE {tests}");
    for (tenant, name, Json(settings)) in connection.all(&sql, values, |row| row.take())? {
        by_tenant.entry(tenant).or_default().insert(name, settings);
    }
    for tenant in tenants {
        tenant.end_users = by_tenant.remove(&tenant.name).unwrap_or_default().into();
    }
    Ok(())
}

/// Writes a replica's copy of a tenant's end users.
pub(super) fn mirror(connection: &Connection, tenant: &Tenant) -> Result<()> {
    connection.execute("DELETE FROM end_users WHERE tenant = ?", &values![&tenant.name])?;
    let rows =
        tenant.end_users.iter().map(|(name, settings)| values![&tenant.name, name, Json(settings)]);
    connection.execute_each("INSERT INTO end_users VALUES (?, ?, ?)", rows).map(drop)
}

/// Whether the tenant, or one of its keys, gives each end user a budget that never resets.
pub(crate) fn has_total_budget_for_end_users(
    connection: &Connection,
    tenant: &str,
) -> Result<bool> {
    let of_tenant = tenants::select(connection, "name = ?", &values![tenant])?
        .into_iter()
        .map(|tenant| tenant.settings.limits);
    let of_keys = keys::select(connection, "tenant = ? AND revoked_at IS NULL", &values![tenant])?
        .into_iter()
        .map(|key| key.settings.limits);
    let mut budgets = of_tenant
        .chain(of_keys)
        .filter_map(|limits| limits.per_end_user)
        .flat_map(|each| each.budgets);
    Ok(budgets.any(|budget| budget.per == Period::Total))
}
