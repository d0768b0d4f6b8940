//! What a store is opened with.

use std::time::Duration;

use serde::Deserialize;

pub struct Settings {
    pub currency: Currency,
    pub ledger: LedgerSettings,
    /// `None` for a single node.
    pub replica: Option<ReplicaSettings>,
    /// Whether this process is taking over from another on the same folder.
    pub is_upgrade: bool,
}

#[derive(Clone)]
pub struct Currency {
    pub code: String,
    /// The code that stored costs were wrongly labelled with, if the operator says so.
    pub former: Option<String>,
}

#[derive(Default)]
pub struct LedgerSettings {
    pub durability: Durability,
    /// `None` keeps receipts for ever.
    pub retention: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Durability {
    /// A crash loses nothing, and a power cut at most a second.
    #[default]
    Normal,
    /// A reply ends only once its receipt is on the disk.
    Full,
}

pub struct ReplicaSettings {
    pub postgres: PostgresSettings,
    /// `None` stands for the host's name.
    pub name: Option<String>,
}

pub struct PostgresSettings {
    pub client: tokio_postgres::Config,
    /// `None` for a connection without TLS.
    pub tls: Option<rustls::ClientConfig>,
}
