//! What a cluster adds to a request's latency, and what the request costs each of its parts.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::end_users::{compare_latency, limits_of_each};
use crate::figures::{median, percentile, print_heading};
use crate::load::{Load, round_trips};
use crate::process::cpu_time;
use crate::stage::Stage;
use crate::tacho::Tacho;

const CLIENTS: u32 = 32;

#[derive(clap::Args)]
pub struct Stores {
    postgres_url: String,
    postgres_process: u32,
    valkey_url: String,
    valkey_process: u32,
}

pub async fn run(stores: &Stores, stage: &Stage) -> anyhow::Result<()> {
    let Stores { postgres_url, valkey_url, .. } = stores;
    let table = format!("[cluster]\npostgres_url = {postgres_url:?}\nvalkey_url = {valkey_url:?}");
    let folder = tempfile::tempdir()?;
    let single = Tacho::start(stage, &folder.path().join("single"), "")?;
    let replica = Tacho::start(stage, &folder.path().join("replica"), &table)?;
    latency([&single, &replica], stage.rounds, stage.turn).await?;
    for node in [&single, &replica] {
        node.admin.call(
            "PATCH",
            "tenants/default",
            json!({"limits": {"per_end_user": limits_of_each()}}),
        )?;
    }
    compare_latency(["Single node", "Replica"], [&single.proxy, &replica.proxy], u32::MAX, stage)
        .await?;
    costs(stores, &replica, stage.turn * stage.rounds.into()).await
}

async fn latency(nodes: [&Tacho; 2], rounds: u8, turn: Duration) -> anyhow::Result<()> {
    print_heading(["One client", "Single node, ms", "Replica, ms", "Added", "Added at p99"]);
    for (name, limits, stream) in [
        ("Every limit, blocking", every_limit(), false),
        ("Every limit, streaming", every_limit(), true),
        ("No limits", json!({}), false),
    ] {
        let mut all = [Vec::new(), Vec::new()];
        let keys = nodes.map(|node| node.keys(name, &limits, 1, 1));
        let keys = keys.into_iter().collect::<Result<Vec<_>, _>>()?;
        for _ in 0..rounds {
            for ((node, keys), times) in nodes.iter().zip(&keys).zip(&mut all) {
                let requests = [Load { stream, ..Load::SMALL }.request(&keys[0])];
                times.extend(round_trips(node.proxy.address, &requests, None, turn).await?);
                node.wait_until_stored().await?;
            }
        }
        let [single_tail, replica_tail] = all.clone().map(|times| percentile(times, 99));
        let [single, replica] = all.map(median);
        let (added, tail) = (replica - single, replica_tail - single_tail);
        println!("| {name} | {single:.3} | {replica:.3} | {added:.3} | {tail:.2} |");
    }
    Ok(())
}

async fn costs(stores: &Stores, replica: &Tacho, length: Duration) -> anyhow::Result<()> {
    print_heading([
        "Every limit",
        "Requests a second",
        "Replica, µs",
        "Valkey, µs",
        "PostgreSQL, µs",
        "Stored, bytes",
        "WAL, bytes",
    ]);
    let steady = Some(Duration::from_millis(CLIENTS.into()));
    for (name, tenants, keys_each, interval) in [
        ("One key, steady", 1, 1, steady),
        ("1,000 keys of 100 tenants, steady", 100, 10, steady),
        ("One key, flat out", 1, 1, None),
        ("1,000 keys of 100 tenants, flat out", 100, 10, None),
    ] {
        let keys = replica.keys(name, &every_limit(), tenants, keys_each)?;
        let mut requests = keys.iter().map(|key| Load::SMALL.request(key)).collect::<Vec<_>>();
        let read = || -> anyhow::Result<[f64; 5]> {
            let times = [
                replica.proxy.process.cpu_time()?,
                cpu_time(stores.valkey_process)?,
                cpu_time(stores.postgres_process)?,
            ];
            let [own, valkey, postgres] = times.map(|time| time.as_secs_f64() * 1e6);
            let (stored, wal) =
                ("pg_total_relation_size('receipts')", "pg_current_wal_lsn() - '0/0'");
            Ok([own, valkey, postgres, stores.select(stored)?, stores.select(wal)?])
        };
        let (before, count_before) = (read()?, stores.select("count(*) FROM receipts")?);
        let clients = (0..CLIENTS as usize).map(|client| {
            fastrand::Rng::with_seed(client as u64).shuffle(&mut requests);
            let (own, delay) = (requests.clone(), Duration::from_millis(client as u64));
            async move {
                tokio::time::sleep(delay).await;
                round_trips(replica.proxy.address, &own, interval, length).await
            }
        });
        let served: usize = try_join_all(clients).await?.iter().map(Vec::len).sum();
        replica.wait_until_stored().await?;
        let (after, served) = (read()?, served as f64);
        let stored = stores.select("count(*) FROM receipts")? - count_before;
        ensure!(stored == served, "{served} requests left {stored} receipts");
        let each = before
            .iter()
            .zip(after)
            .map(|(before, after)| format!(" {:.0} |", (after - before) / served));
        println!("| {name} | {:.0} |{}", served / length.as_secs_f64(), each.collect::<String>());
    }
    Ok(())
}

fn every_limit() -> Value {
    let (many, budget) = (1_000_000_000_000_u64, json!({"cost": "1000000.00", "per": "month"}));
    let budgets = json!([{"tokens": many, "per": "day"}, budget]);
    json!({"requests_per_minute": many, "tokens_per_minute": many, "concurrency": many, "budgets": budgets})
}

impl Tacho {
    /// Tenants and keys alike have the limits, and their counters are loaded.
    fn keys(
        &self,
        name: &str,
        limits: &Value,
        tenants: u32,
        each: u32,
    ) -> anyhow::Result<Vec<String>> {
        let mut secrets = Vec::new();
        for tenant in (0..tenants).map(|number| format!("{name} {number}")) {
            self.admin.call("POST", "tenants", json!({"name": tenant, "limits": limits}))?;
            for _ in 0..each {
                let key =
                    self.admin.call("POST", "keys", json!({"tenant": tenant, "limits": limits}))?;
                self.admin.get(&format!("keys/{}/quota", key["id"].as_str().context("no id")?))?;
                secrets.push(key["key"].as_str().context("no key")?.into());
            }
        }
        Ok(secrets)
    }

    /// A report is refused for as long as the ledger is behind.
    async fn wait_until_stored(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + Duration::from_secs(120);
        while let Err(error) = self.admin.totals() {
            ensure!(Instant::now() < deadline, error);
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
        Ok(())
    }
}

impl Stores {
    fn select(&self, figure: &str) -> anyhow::Result<f64> {
        let mut psql = Command::new("psql");
        let output =
            psql.args(["-XAtc", &format!("SELECT {figure}"), &self.postgres_url]).output()?;
        Ok(String::from_utf8(output.stdout)?.trim().parse()?)
    }
}
