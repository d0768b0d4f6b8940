//! The part of the configuration that the store is opened with.

use tacho_store::{Currency, LedgerSettings, ReplicaSettings, Settings, StoreError};

use super::{Config, PostgresSettings};
use crate::net::tls::{self, SystemRoots};

impl Config {
    /// Reads the certificates that PostgreSQL's are checked against, so it can fail.
    pub fn for_store(&self) -> Result<Settings, StoreError> {
        let replica = match &self.cluster {
            Some(cluster) => Some(ReplicaSettings {
                postgres: cluster.postgres.for_store()?,
                name: cluster.replica.clone(),
            }),
            None => None,
        };
        let former = self.ledger.former_currency.as_ref().map(|code| code.0.clone());
        Ok(Settings {
            is_upgrade: false,
            currency: Currency { code: self.currency.clone(), former },
            ledger: LedgerSettings {
                durability: self.ledger.durability,
                retention: self.ledger.retention,
            },
            replica,
        })
    }
}

impl PostgresSettings {
    pub fn for_store(&self) -> Result<tacho_store::PostgresSettings, StoreError> {
        let tls = self.uses_tls().then(|| {
            tls::client_config(self.ca_file.as_deref(), &["postgresql"], &SystemRoots::default())
        });
        let tls = tls.transpose().map_err(StoreError::Postgres)?;
        Ok(tacho_store::PostgresSettings { client: self.client.clone(), tls })
    }
}
