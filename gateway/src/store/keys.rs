//! Tenants and their keys. Only a key's SHA-256 is stored.

use std::sync::Arc;
use std::time::SystemTime;

use dashmap::DashMap;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use serde::Serialize;

use super::StoreError;
use super::database::Database;
use super::secrets::{Digest, random_name, sha256};
use crate::meter::time::Timestamp;

const FIRST_TENANT: &str = "default";

#[derive(Clone)]
pub struct Directory {
    database: Arc<Database>,
    keys: Arc<DashMap<Digest, Arc<Key>>>,
}

#[derive(Debug, Serialize)]
pub struct Tenant {
    pub name: String,
    pub created_at: Timestamp,
}

#[derive(Debug, Serialize)]
pub struct Key {
    pub id: Arc<str>,
    pub tenant: Arc<str>,
    pub name: Option<String>,
    pub created_at: Timestamp,
}

/// A key at the one moment when its secret is known.
#[derive(Serialize)]
pub struct NewKey {
    #[serde(flatten)]
    pub details: Arc<Key>,
    #[serde(rename = "key")]
    pub secret: String,
}

#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error("a tenant of that name exists")]
    NameTaken,
    #[error("there is no tenant of that name")]
    NoSuchTenant,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<rusqlite::Error> for DirectoryError {
    fn from(error: rusqlite::Error) -> Self {
        DirectoryError::Store(error.into())
    }
}

impl Directory {
    pub(super) fn load(database: Arc<Database>) -> Result<Directory, StoreError> {
        let keys = database.with(|connection| {
            let mut statement =
                connection.prepare("SELECT sha256, id, tenant, name, created_at FROM keys")?;
            let rows = statement.query_map([], |row| {
                let created_at = Timestamp::from_unix_us(row.get(4)?);
                Ok((
                    row.get(0)?,
                    Arc::new(Key {
                        id: row.get(1)?,
                        tenant: row.get(2)?,
                        name: row.get(3)?,
                        created_at,
                    }),
                ))
            })?;
            Ok::<_, StoreError>(rows.collect::<Result<DashMap<_, _>, _>>()?)
        })?;
        Ok(Directory { database, keys: Arc::new(keys) })
    }

    pub fn authenticate(&self, presented: &[u8]) -> Option<Arc<Key>> {
        self.keys.get(&sha256(presented)).map(|key| key.clone())
    }

    pub async fn create_tenant(&self, name: String) -> Result<Tenant, DirectoryError> {
        self.database.run(move |connection| insert_tenant(connection, name)).await
    }

    pub async fn create_key(
        &self,
        tenant: String,
        name: Option<String>,
    ) -> Result<NewKey, DirectoryError> {
        let directory = self.clone();
        self.database
            .run(move |connection| Ok(directory.admit(insert_key(connection, &tenant, name)?)))
            .await
    }

    /// Makes a tenant and a key, if the store has never had a tenant.
    pub fn create_first_key(&self) -> Result<Option<NewKey>, DirectoryError> {
        self.database.with(|connection| {
            let has_tenants =
                |connection: &Connection| connection.prepare("SELECT 1 FROM tenants")?.exists([]);
            if has_tenants(connection)? {
                return Ok(None);
            }
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if has_tenants(&transaction)? {
                return Ok(None);
            }
            insert_tenant(&transaction, FIRST_TENANT.into())?;
            let key = insert_key(&transaction, FIRST_TENANT, Some("first key".into()))?;
            transaction.commit()?;
            Ok(Some(self.admit(key)))
        })
    }

    fn admit(&self, key: NewKey) -> NewKey {
        self.keys.insert(sha256(key.secret.as_bytes()), key.details.clone());
        key
    }
}

fn insert_tenant(connection: &Connection, name: String) -> Result<Tenant, DirectoryError> {
    let tenant = Tenant { name, created_at: SystemTime::now().into() };
    let sql = "INSERT INTO tenants (name, created_at) VALUES (?, ?) ON CONFLICT DO NOTHING";
    match connection.execute(sql, params![tenant.name, tenant.created_at.unix_us()])? {
        0 => Err(DirectoryError::NameTaken),
        _ => Ok(tenant),
    }
}

fn insert_key(
    connection: &Connection,
    tenant: &str,
    name: Option<String>,
) -> Result<NewKey, DirectoryError> {
    let tenant =
        connection.query_row("SELECT name FROM tenants WHERE name = ?", [tenant], |row| row.get(0));
    let key = Key {
        id: random_name::<10>("key_").into(),
        tenant: tenant.optional()?.ok_or(DirectoryError::NoSuchTenant)?,
        name,
        created_at: SystemTime::now().into(),
    };
    let secret = random_name::<32>("tacho_");
    connection.execute(
        "INSERT INTO keys (id, tenant, name, sha256, created_at) VALUES (?, ?, ?, ?, ?)",
        params![key.id, key.tenant, key.name, sha256(secret.as_bytes()), key.created_at.unix_us()],
    )?;
    Ok(NewKey { details: Arc::new(key), secret })
}
