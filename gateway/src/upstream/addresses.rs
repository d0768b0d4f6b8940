//! The addresses of the upstreams that have `discover = "dns"`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use dns_lookup::{AddrInfoHints, LookupErrorKind, SockType};

use crate::config::{Config, UpstreamConfig};

/// Of one host. Each address has connections, checks and series of metrics of its own.
const MAX_ADDRESSES: usize = 256;

pub(super) const NO_ADDRESS: &str = "its host has no address";

/// What each host's name last resolved to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses(BTreeMap<String, BTreeSet<IpAddr>>);

impl Addresses {
    /// Asks the system's resolver, and blocks until it answers. A host that it has no answer for keeps the addresses that it
    /// has here, since the engines are likely to outlast an outage of DNS.
    pub fn looked_up_again(&self, config: &Config) -> Addresses {
        let discovering = config.upstreams.iter().filter(|upstream| upstream.discover.is_some());
        let hosts = discovering.map(|upstream| upstream.endpoint.host()).collect::<BTreeSet<_>>();
        std::thread::scope(|scope| {
            let lookups = hosts.into_iter().map(|host| (host, scope.spawn(|| resolve(host))));
            let updated = lookups.collect::<Vec<_>>().into_iter().map(|(host, lookup)| {
                let known = self.0.get(host).cloned().unwrap_or_default();
                let answer = lookup.join().ok().flatten();
                (
                    host.to_owned(),
                    answer.map_or(known.clone(), |answer| engines_among(answer, &known)),
                )
            });
            Addresses(updated.collect())
        })
    }

    /// The engines that an entry stands for. While its host has no address it stands for itself, and nothing is sent to it.
    pub(super) fn engines_of(&self, entry: &UpstreamConfig) -> Vec<UpstreamConfig> {
        if entry.discover.is_none() {
            return vec![entry.clone()];
        }
        match self.0.get(entry.endpoint.host()).filter(|addresses| !addresses.is_empty()) {
            Some(addresses) => addresses.iter().map(|&address| entry.at_address(address)).collect(),
            None => {
                vec![UpstreamConfig { external: entry.external.or(Some(false)), ..entry.clone() }]
            }
        }
    }
}

/// `None` if the resolver failed. A headless service with no ready pod is a name that does not exist.
fn resolve(host: &str) -> Option<Vec<IpAddr>> {
    let hints = AddrInfoHints { socktype: SockType::Stream.into(), ..AddrInfoHints::default() };
    match dns_lookup::getaddrinfo(Some(host), None, Some(hints)) {
        Ok(found) => Some(found.flatten().map(|found| found.sockaddr.ip()).collect()),
        Err(error) => {
            matches!(error.kind(), LookupErrorKind::NoName | LookupErrorKind::NoData).then(Vec::new)
        }
    }
}

/// An engine on a dual-stack network has an address of each family, and must count once. Beyond the bound, the `known`
/// ones are kept, so that the order of an answer changes nothing.
fn engines_among(mut answer: Vec<IpAddr>, known: &BTreeSet<IpAddr>) -> BTreeSet<IpAddr> {
    if answer.iter().any(IpAddr::is_ipv4) {
        answer.retain(IpAddr::is_ipv4);
    }
    answer.sort_unstable_by_key(|address| (!known.contains(address), *address));
    answer.dedup();
    answer.into_iter().take(MAX_ADDRESSES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed<T: FromIterator<IpAddr>>(addresses: &str) -> T {
        addresses.split(' ').map(|address| address.parse().unwrap()).collect()
    }

    #[test]
    fn an_engine_with_an_address_of_each_family_counts_once() {
        let none = BTreeSet::new();
        assert_eq!(
            engines_among(parsed("fd00::1 10.0.0.1 fd00::2 10.0.0.2"), &none),
            parsed("10.0.0.1 10.0.0.2")
        );
        assert_eq!(engines_among(parsed("fd00::1 fd00::2"), &none), parsed("fd00::1 fd00::2"));
    }

    #[test]
    fn beyond_the_bound_no_known_engine_makes_way_for_another() {
        let address = |number: u32| IpAddr::from(number.to_be_bytes());
        let known = (1_000..1_000 + MAX_ADDRESSES as u32).map(address).collect();
        assert_eq!(engines_among((0..2_000).map(address).collect(), &known), known);
    }
}
