//! What a cluster adds to a request's latency, and what the request costs each of its parts.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::load::{Load, exchange};
use crate::median;
use crate::proxies::{Proxy, cpu_time};

const SMALL: Load =
    Load { model: "plain", clients: 1, stream: false, prompt_bytes: 200, paced: false };
const CLIENTS: u32 = 32;

#[derive(clap::Args)]
pub struct Stores {
    postgres_url: String,
    postgres_process: u32,
    valkey_url: String,
    valkey_process: u32,
}

struct Node {
    proxy: Proxy,
    folder: TempDir,
}

pub async fn run(
    stores: &Stores,
    engine: SocketAddr,
    rounds: u8,
    turn: Duration,
) -> anyhow::Result<()> {
    let Stores { postgres_url, valkey_url, .. } = stores;
    let table = format!("[cluster]\npostgres_url = {postgres_url:?}\nvalkey_url = {valkey_url:?}");
    let (single, replica) = (Node::start(engine, "")?, Node::start(engine, &table)?);
    latency([&single, &replica], rounds, turn).await?;
    costs(stores, &replica, turn * rounds.into()).await
}

async fn latency(nodes: [&Node; 2], rounds: u8, turn: Duration) -> anyhow::Result<()> {
    println!(
        "| One client | Single node, ms | Replica, ms | Added | Added at p99 |\n|---|--:|--:|--:|--:|"
    );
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
                let requests = [Load { stream, ..SMALL }.request(&keys[0])];
                times.extend(call(node.proxy.address, &requests, None, turn).await?);
                node.wait_until_stored().await?;
            }
        }
        all.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        let [single_tail, replica_tail] = all.each_ref().map(|it| it[it.len() * 99 / 100]);
        let [single, replica] = all.map(median);
        let (added, tail) = (replica - single, replica_tail - single_tail);
        println!("| {name} | {single:.3} | {replica:.3} | {added:.3} | {tail:.2} |");
    }
    Ok(())
}

async fn costs(stores: &Stores, replica: &Node, length: Duration) -> anyhow::Result<()> {
    println!(
        "\n| Every limit | Requests a second | Replica, µs | Valkey, µs | PostgreSQL, µs | Stored, bytes | WAL, bytes |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let steady = Some(Duration::from_millis(CLIENTS.into()));
    for (name, tenants, keys_each, interval) in [
        ("One key, steady", 1, 1, steady),
        ("1,000 keys of 100 tenants, steady", 100, 10, steady),
        ("One key, flat out", 1, 1, None),
        ("1,000 keys of 100 tenants, flat out", 100, 10, None),
    ] {
        let keys = replica.keys(name, &every_limit(), tenants, keys_each)?;
        let mut requests = Vec::from_iter(keys.iter().map(|key| SMALL.request(key)));
        let read = || -> anyhow::Result<[f64; 5]> {
            let times = [
                replica.proxy.cpu_time()?,
                cpu_time(stores.valkey_process)?,
                cpu_time(stores.postgres_process)?,
            ];
            let [own, valkey, postgres] = times.map(|it| it.as_secs_f64() * 1e6);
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
                call(replica.proxy.address, &own, interval, length).await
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
        println!("| {name} | {:.0} |{}", served / length.as_secs_f64(), String::from_iter(each));
    }
    Ok(())
}

fn every_limit() -> Value {
    let (many, budget) = (1_000_000_000_000_u64, json!({"cost": "1000000.00", "per": "month"}));
    let budgets = json!([{"tokens": many, "per": "day"}, budget]);
    json!({"requests_per_minute": many, "tokens_per_minute": many, "concurrency": many, "budgets": budgets})
}

/// The milliseconds of each request, over one connection. Without an `interval`, each follows the last at once.
async fn call(
    address: SocketAddr,
    requests: &[String],
    interval: Option<Duration>,
    length: Duration,
) -> anyhow::Result<Vec<f64>> {
    let mut socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let (until, mut ticks) = (Instant::now() + length, interval.map(tokio::time::interval));
    let (mut times, mut reply) = (Vec::new(), Vec::new());
    for request in requests.iter().cycle().take_while(|_| Instant::now() < until) {
        if let Some(ticks) = &mut ticks {
            ticks.tick().await;
        }
        let sent = Instant::now();
        exchange(&mut socket, request, &mut reply).await?;
        times.push(sent.elapsed().as_secs_f64() * 1e3);
    }
    Ok(times)
}

impl Node {
    fn start(engine: SocketAddr, tables: &str) -> anyhow::Result<Node> {
        let folder = tempfile::tempdir()?;
        Ok(Node { proxy: Proxy::tacho_with(folder.path(), engine, 1, tables)?, folder })
    }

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
            self.admin("tenants", Some(json!({"name": tenant, "limits": limits})))?;
            for _ in 0..each {
                let key = self.admin("keys", Some(json!({"tenant": tenant, "limits": limits})))?;
                self.admin(&format!("keys/{}/quota", key["id"].as_str().context("no id")?), None)?;
                secrets.push(key["key"].as_str().context("no key")?.into());
            }
        }
        Ok(secrets)
    }

    /// A report is refused for as long as the ledger is behind.
    async fn wait_until_stored(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + Duration::from_secs(120);
        while let Err(error) = self.admin("usage", None) {
            ensure!(Instant::now() < deadline, error);
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
        Ok(())
    }

    fn admin(&self, path: &str, body: Option<Value>) -> anyhow::Result<Value> {
        let read = |name| std::fs::read_to_string(self.folder.path().join("data").join(name));
        let url = format!("{}/admin/v1/{path}", read("admin-url")?.trim());
        let token = format!("Bearer {}", read("admin-token")?.trim());
        let agent = tacho_engine::web::agent(&url, Duration::from_secs(30));
        let mut reply = match body {
            Some(body) => agent.post(&url).header("authorization", token).send(body.to_string())?,
            None => agent.get(&url).header("authorization", token).call()?,
        };
        let text = reply.body_mut().read_to_string()?;
        ensure!(reply.status().is_success(), "{path}: {text}");
        Ok(serde_json::from_str(&text)?)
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
