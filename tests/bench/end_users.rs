//! What limits for each end user cost in memory and in latency, with very many of them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::figures::{median, percentile, print_heading};
use crate::load::{Load, Proxy};
use crate::stage::Stage;
use crate::tacho::Tacho;
use crate::wire::{self, Client};

/// Longer than an idle end user is kept in memory.
const REST: Duration = Duration::from_secs(80);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1_000..))]
    count: u32,
}

pub async fn run(Options { count }: Options, stage: &Stage) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let plain = Tacho::metering(stage, &folder.path().join("plain"), "")?;
    let limited = Tacho::metering(stage, &folder.path().join("limited"), "")?;
    let mut limits = limited.admin.get("tenants/default")?["limits"].take();
    limits["per_end_user"] = limits_of_each();
    limited.admin.call("PATCH", "tenants/default", json!({"limits": limits}))?;

    print_heading([
        format!("{count} end users, one request each"),
        "Requests a second".into(),
        "MiB at most".into(),
        "MiB after a rest".into(),
    ]);
    for (name, tacho) in
        [("With no limits for each", &plain), ("With a rate and a budget for each", &limited)]
    {
        let rate = serve_each_once(&tacho.proxy, count).await?;
        tokio::time::sleep(REST).await;
        ensure!(tacho.admin.totals()?["requests"] == count, "some requests have no receipt");
        let process = &tacho.proxy.process;
        println!(
            "| {name} | {rate:.0} | {:.0} | {:.0} |",
            process.peak_mebibytes()?,
            process.resident_mebibytes()?
        );
    }
    compare_latency(
        ["No limits for each", "Limits for each"],
        [&plain.proxy, &limited.proxy],
        count,
        stage,
    )
    .await
}

pub fn limits_of_each() -> Value {
    json!({"requests_per_minute": 1_000_000_000, "budgets": [{"cost": "1000000.00", "per": "day"}]})
}

/// Times one client on each proxy in turn, for an end user who is active and for ones who are not in memory.
pub async fn compare_latency(
    names: [&str; 2],
    proxies: [&Proxy; 2],
    known: u32,
    stage: &Stage,
) -> anyhow::Result<()> {
    print_heading([
        "One client".into(),
        format!("{}, ms", names[0]),
        format!("{}, ms", names[1]),
        "Added".into(),
        "Added at p99".into(),
    ]);
    for (name, step) in [("An active end user", 0), ("An end user who is not in memory", 1)] {
        let (mut all, mut numbers) = ([Vec::new(), Vec::new()], [0, 0]);
        for _ in 0..stage.rounds {
            for ((proxy, times), number) in proxies.iter().zip(&mut all).zip(&mut numbers) {
                let (mut client, until) =
                    (Client::connect(proxy.address).await?, Instant::now() + stage.turn);
                while Instant::now() < until {
                    *number += step;
                    let request = request_of(proxy, *number % known);
                    let sent = Instant::now();
                    client.exchange(&request).await?;
                    times.push(sent.elapsed().as_secs_f64() * 1e3);
                }
                // The ledger stores this turn's receipts before the other proxy has its turn.
                tokio::time::sleep(stage.turn).await;
            }
        }
        let [first_tail, second_tail] = all.clone().map(|times| percentile(times, 99));
        let [first, second] = all.map(median);
        println!(
            "| {name} | {first:.3} | {second:.3} | {:.3} | {:.2} |",
            second - first,
            second_tail - first_tail
        );
    }
    Ok(())
}

/// Returns the requests a second.
async fn serve_each_once(proxy: &Proxy, count: u32) -> anyhow::Result<f64> {
    let (next, began) = (Cell::new(0), Instant::now());
    let clients = (0..Load::SMALL.clients).map(|_| async {
        let mut client = Client::connect(proxy.address).await?;
        while next.get() < count {
            client.exchange(&request_of(proxy, next.replace(next.get() + 1))).await?;
        }
        anyhow::Ok(())
    });
    try_join_all(clients).await?;
    Ok(f64::from(count) / began.elapsed().as_secs_f64())
}

/// The names are scattered, as real ones are, so that neighbours in time are none in an index.
fn request_of(proxy: &Proxy, number: u32) -> String {
    let header = format!("x-tacho-user: {:08x}@example.com\r\n", number.wrapping_mul(0x9e37_79b1));
    wire::post("chat/completions", &proxy.key, &header, &Load::SMALL.body())
}
