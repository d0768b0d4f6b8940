//! Tenants. A deleted one keeps its row, so that its name never comes to mean someone else.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::Zone;
use tacho_core::quota::limits::Limits;
use tacho_core::wire::strict::Whole;

use super::{Actor, Change, Directory, DirectoryError, EndUsers, Metadata};
use crate::ledger::labels;
use crate::name_search::collect_wanted;
use crate::sql::{Connection, Json, Result, Row, Value, values};
use crate::{NameSearch, StoreError};

pub type Weight = Whole<1, 65_535>;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Tenant {
    pub name: Arc<str>,
    #[serde(flatten)]
    pub settings: TenantSettings,
    pub created_at: Timestamp,
    #[serde(skip)]
    pub deleted_at: Option<Timestamp>,
    /// Only the directory's copy in memory has them.
    #[serde(skip)]
    pub end_users: Arc<EndUsers>,
}

// Stored as JSON, so that a setting added later takes its default in older rows.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TenantSettings {
    pub limits: Limits,
    pub timezone: Zone,
    /// Null allows every model.
    pub models: Option<Vec<String>>,
    pub weight: Weight,
    pub allow_external: bool,
    pub metadata: Metadata,
}

impl Default for TenantSettings {
    fn default() -> Self {
        TenantSettings {
            limits: Limits::default(),
            timezone: Zone::default(),
            models: None,
            weight: Whole(1),
            allow_external: true,
            metadata: Metadata::new(),
        }
    }
}

impl Directory {
    pub async fn create_tenant(
        &self,
        actor: Actor,
        name: String,
        settings: TenantSettings,
    ) -> Result<Arc<Tenant>, DirectoryError> {
        self.change(actor, move |change| change.create_tenant(&name, settings)).await
    }

    pub async fn tenant(&self, name: String) -> Result<Tenant, DirectoryError> {
        self.0.database.run(move |connection| find(connection, &name)).await
    }

    /// The tenants, or those that are `among` some names, in order of name.
    pub async fn tenants(
        &self,
        among: Option<Vec<String>>,
        wanted: NameSearch,
        after: String,
        limit: u32,
    ) -> Result<Vec<Tenant>, StoreError> {
        let read = move |connection: &Connection| {
            let of_names = among.as_ref().map_or("TRUE".into(), |names| {
                format!("name IN (NULL{})", ", ?".repeat(names.len()))
            });
            let tests =
                format!("deleted_at IS NULL AND {of_names} AND name > ? ORDER BY name LIMIT ?");
            let page = |after: &str, size: u32| {
                let values: Vec<Value<'_>> =
                    among.iter().flatten().map(Into::into).chain(values![after, size]).collect();
                select(connection, &tests, &values)
            };
            collect_wanted(
                after,
                limit,
                page,
                |tenant| &tenant.name,
                |tenant| wanted.finds(Some(&tenant.name)),
            )
        };
        self.0.database.run(read).await
    }

    /// How many the same list has on all its pages.
    pub fn count_tenants(&self, among: Option<&[String]>, wanted: &NameSearch) -> usize {
        let is_counted = |tenant: &Tenant| {
            tenant.deleted_at.is_none()
                && among.is_none_or(|names| names.iter().any(|name| **name == *tenant.name))
                && wanted.finds(Some(&tenant.name))
        };
        self.0.tenants.iter().filter(|entry| is_counted(entry.value())).count()
    }

    pub async fn update_tenant(
        &self,
        actor: Actor,
        name: String,
        edit: impl FnOnce(&mut TenantSettings) + Send + 'static,
    ) -> Result<Arc<Tenant>, DirectoryError> {
        self.change(actor, move |change| change.update_tenant(&name, edit)).await
    }

    /// Revokes its keys too. Its receipts stay.
    pub async fn delete_tenant(&self, actor: Actor, name: String) -> Result<(), DirectoryError> {
        self.change(actor, move |change| change.delete_tenant(&name)).await
    }
}

impl Change<'_> {
    pub(super) fn create_tenant(
        &self,
        name: &str,
        settings: TenantSettings,
    ) -> Result<Arc<Tenant>, DirectoryError> {
        // Names were once stored with the blanks around them.
        let sql =
            "SELECT name FROM tenants WHERE name = ?1 OR (name <> trim(name) AND trim(name) = ?1)";
        if self.connection.exists(sql, &values![name])? {
            return Err(DirectoryError::NameTaken);
        }
        self.audit("tenant.create", name, &settings)?;
        self.save_tenant(Tenant {
            name: name.into(),
            settings,
            created_at: self.now,
            deleted_at: None,
            end_users: Arc::default(),
        })
    }

    pub(super) fn update_tenant(
        &self,
        name: &str,
        edit: impl FnOnce(&mut TenantSettings),
    ) -> Result<Arc<Tenant>, DirectoryError> {
        let before = self.tenant(name)?;
        let mut tenant = before.clone();
        edit(&mut tenant.settings);
        self.audit_edit("tenant.update", name, &before.settings, &tenant.settings)?;
        self.save_tenant(tenant)
    }

    pub(super) fn delete_tenant(&self, name: &str) -> Result<(), DirectoryError> {
        let tenant = Tenant { deleted_at: Some(self.now), ..self.tenant(name)? };
        let revoked_keys = self.revoke_keys_of(name)?;
        self.audit("tenant.delete", name, serde_json::json!({"revoked_keys": revoked_keys}))?;
        self.save_tenant(tenant).map(drop)
    }

    pub(super) fn tenant(&self, name: &str) -> Result<Tenant, DirectoryError> {
        find(self.connection, name)
    }

    fn save_tenant(&self, tenant: Tenant) -> Result<Arc<Tenant>, DirectoryError> {
        save(self.connection, &tenant)?;
        labels::register_limited_tags(self.connection, &tenant.name, &tenant.settings.limits)?;
        Ok(Arc::new(tenant))
    }
}

pub(super) fn save(connection: &Connection, tenant: &Tenant) -> Result<()> {
    let sql = "INSERT INTO tenants (name, settings, created_at, deleted_at) VALUES (?1, ?2, ?3, ?4)
               ON CONFLICT (name) DO UPDATE SET settings = ?2, deleted_at = ?4";
    let Tenant { name, settings, created_at, deleted_at, .. } = tenant;
    connection.execute(sql, &values![name, Json(settings), *created_at, *deleted_at]).map(drop)
}

pub(super) fn select(
    connection: &Connection,
    tests: &str,
    values: &[Value<'_>],
) -> Result<Vec<Tenant>> {
    let read = |row: &dyn Row| {
        let (name, Json(settings), created_at, deleted_at) = row.take()?;
        Ok(Tenant { name, settings, created_at, deleted_at, end_users: Arc::default() })
    };
    let sql = format!("SELECT name, settings, created_at, deleted_at FROM tenants WHERE {tests}");
    connection.all(&sql, values, read)
}

fn find(connection: &Connection, name: &str) -> Result<Tenant, DirectoryError> {
    let mut found = select(connection, "name = ? AND deleted_at IS NULL", &values![name])?;
    found.pop().ok_or(DirectoryError::NoSuchTenant)
}
