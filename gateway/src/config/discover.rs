//! `discover`: one entry of `[[upstreams]]` that stands for an engine at each address of its host.

use std::net::IpAddr;
use std::sync::Arc;

use serde::Deserialize;

use super::{UpstreamConfig, is_private_address};
use crate::net::ProxyChoice;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Discover {
    Dns,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Discovered {
    /// The name of the entry that it comes from.
    pub entry: Arc<str>,
    pub address: IpAddr,
}

impl UpstreamConfig {
    /// The engine at one address. Its requests and its TLS still have the host's name.
    pub fn at_address(&self, address: IpAddr) -> UpstreamConfig {
        UpstreamConfig {
            name: format!("{}@{address}", self.name).into(),
            discovered: Some(Discovered { entry: self.name.clone(), address }),
            external: self.external.or(Some(!is_private_address(address))),
            proxy: ProxyChoice::Direct,
            ..self.clone()
        }
    }

    /// The name of its entry in the configuration, which discovered engines have in common.
    pub fn entry_name(&self) -> &Arc<str> {
        self.discovered.as_ref().map_or(&self.name, |discovered| &discovered.entry)
    }

    /// Whether this upstream is the placeholder for a DNS host that has no address at present.
    pub fn has_no_address(&self) -> bool {
        self.discover.is_some() && self.discovered.is_none()
    }

    /// Whether this engine is discovered, and `name` has the form of an engine of the same entry.
    pub fn shares_entry_with(&self, name: &str) -> bool {
        self.discovered.as_ref().is_some_and(|discovered| could_name(&discovered.entry, name))
    }

    pub fn is_on_loopback(&self) -> bool {
        match &self.discovered {
            Some(discovered) => discovered.address.is_loopback(),
            None => self.endpoint.is_loopback(),
        }
    }
}

/// Whether an engine that is discovered for `entry` could be called `name`.
pub(super) fn could_name(entry: &str, name: &str) -> bool {
    name.rsplit_once('@')
        .is_some_and(|(start, address)| start == entry && address.parse::<IpAddr>().is_ok())
}
