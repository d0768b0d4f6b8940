//! The metrics that only a replica has. They are read from their sources at each scrape.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tacho_store::ledger::Waiting;
use tacho_store::wall_clock;

use super::labels::add;

pub struct ReplicaFigures {
    pub is_postgres_up: bool,
    pub is_valkey_up: bool,
    /// `None` if the outbox cannot be read.
    pub waiting: Option<Waiting>,
    pub local_admissions: u64,
    pub budget_reloads: u64,
}

impl ReplicaFigures {
    /// With no `# EOF`.
    pub fn render(&self) -> String {
        let mut registry = Registry::with_prefix("tacho");
        let all = &mut registry;
        let stores = Family::<[(&str, &str); 1], Gauge>::default();
        for (store, is_up) in [("postgres", self.is_postgres_up), ("valkey", self.is_valkey_up)] {
            stores.get_or_create(&[("store", store)]).set(is_up.into());
        }
        add(all, "cluster_store_up", "1 while this replica can use the store", stores);
        if let Some(Waiting { receipts, since }) = self.waiting {
            let now = wall_clock::now().unix_us();
            let age = since.map_or(0, |since| (now - since.unix_us()).max(0)) as f64 / 1e6;
            let gauge = Gauge::<f64, AtomicU64>::default;
            add(all, "outbox_receipts", "Receipts that wait for PostgreSQL", gauge())
                .set(receipts as f64);
            add(all, "outbox_age_seconds", "How long the oldest has waited", gauge()).set(age);
        }
        for (name, help, count) in [
            (
                "local_admissions",
                "Requests admitted without the shared counters",
                self.local_admissions,
            ),
            ("budget_reloads", "Readings of shared counters from the ledger", self.budget_reloads),
        ] {
            add(all, name, help, Counter::<u64>::default()).inc_by(count);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode_registry(&mut text, &registry)
            .expect("a string takes any text");
        text
    }
}
