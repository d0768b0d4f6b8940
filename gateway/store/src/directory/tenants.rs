//! Tenants. A deleted one keeps its row, so that its name never comes to mean someone else.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::Zone;
use tacho_core::quota::limits::Limits;
use tacho_core::wire::strict::Whole;

use super::{Actor, Change, Directory, DirectoryError, Metadata};
use crate::StoreError;
use crate::sql::{Connection, Json, Result, Row, Value, values};

pub type Weight = Whole<1, 65_535>;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Tenant {
    pub name: Arc<str>,
    #[serde(flatten)]
    pub settings: TenantSettings,
    pub created_at: Timestamp,
    #[serde(skip)]
    pub deleted_at: Option<Timestamp>,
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

    /// The tenants, in order of name.
    pub async fn tenants(&self, after: String, limit: u32) -> Result<Vec<Tenant>, StoreError> {
        let tests = "deleted_at IS NULL AND name > ? ORDER BY name LIMIT ?";
        self.0
            .database
            .run(move |connection| select(connection, tests, &values![after, limit]))
            .await
    }

    pub async fn update_tenant(
        &self,
        actor: Actor,
        name: String,
        edit: impl FnOnce(&mut TenantSettings) + Send + 'static,
    ) -> Result<Arc<Tenant>, DirectoryError> {
        self.change(actor, move |change| {
            let before = change.tenant(&name)?;
            let mut tenant = before.clone();
            edit(&mut tenant.settings);
            change.audit_edit("tenant.update", &name, &before.settings, &tenant.settings)?;
            change.save_tenant(tenant)
        })
        .await
    }

    /// Revokes its keys too. Its receipts stay.
    pub async fn delete_tenant(&self, actor: Actor, name: String) -> Result<(), DirectoryError> {
        self.change(actor, move |change| {
            let tenant = Tenant { deleted_at: Some(change.now), ..change.tenant(&name)? };
            let revoked_keys = change.revoke_keys_of(&name)?;
            change.audit(
                "tenant.delete",
                &name,
                serde_json::json!({"revoked_keys": revoked_keys}),
            )?;
            change.save_tenant(tenant).map(drop)
        })
        .await
    }
}

impl Change<'_> {
    pub(super) fn create_tenant(
        &self,
        name: &str,
        settings: TenantSettings,
    ) -> Result<Arc<Tenant>, DirectoryError> {
        if self.connection.exists("SELECT 1 FROM tenants WHERE name = ?", &values![name])? {
            return Err(DirectoryError::NameTaken);
        }
        self.audit("tenant.create", name, &settings)?;
        self.save_tenant(Tenant {
            name: name.into(),
            settings,
            created_at: self.now,
            deleted_at: None,
        })
    }

    pub(super) fn tenant(&self, name: &str) -> Result<Tenant, DirectoryError> {
        find(self.connection, name)
    }

    fn save_tenant(&self, tenant: Tenant) -> Result<Arc<Tenant>, DirectoryError> {
        save(self.connection, &tenant)?;
        Ok(Arc::new(tenant))
    }
}

pub(super) fn save(connection: &Connection, tenant: &Tenant) -> Result<()> {
    let sql = "INSERT INTO tenants (name, settings, created_at, deleted_at) VALUES (?1, ?2, ?3, ?4)
               ON CONFLICT (name) DO UPDATE SET settings = ?2, deleted_at = ?4";
    let Tenant { name, settings, created_at, deleted_at } = tenant;
    connection.execute(sql, &values![name, Json(settings), *created_at, *deleted_at]).map(drop)
}

pub(super) fn select(
    connection: &Connection,
    tests: &str,
    values: &[Value<'_>],
) -> Result<Vec<Tenant>> {
    let read = |row: &dyn Row| {
        let (name, Json(settings), created_at, deleted_at) = row.take()?;
        Ok(Tenant { name, settings, created_at, deleted_at })
    };
    let sql = format!("SELECT name, settings, created_at, deleted_at FROM tenants WHERE {tests}");
    connection.all(&sql, values, read)
}

fn find(connection: &Connection, name: &str) -> Result<Tenant, DirectoryError> {
    let mut found = select(connection, "name = ? AND deleted_at IS NULL", &values![name])?;
    found.pop().ok_or(DirectoryError::NoSuchTenant)
}
