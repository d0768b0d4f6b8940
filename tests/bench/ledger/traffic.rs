//! How soon a large ledger gives the dashboard's traffic, and the envelope.

use std::time::{Duration, Instant};

use anyhow::ensure;
use serde_json::Value;

use super::ask;
use super::history::MONTH;
use crate::figures::median;
use crate::tacho::Admin;

fn questions() -> Vec<(String, String)> {
    let month = format!("from={}&to={}", MONTH[0], MONTH[1]);
    let periods = [
        ("last 15 minutes", "minutes=15".to_owned()),
        ("last hour", "minutes=60".to_owned()),
        ("last 7 days", "minutes=10080".to_owned()),
        ("month, Kathmandu", format!("{month}&tz=Asia/Kathmandu")),
        ("all time, Kathmandu", format!("from={}&tz=Asia/Kathmandu", MONTH[0])),
    ];
    let filters =
        [("all", ""), ("one tenant", "&tenant=tenant-7"), ("one model", "&model=model-2")];
    let mut all = Vec::new();
    for (period, times) in &periods {
        for (whose, filter) in filters {
            all.push((format!("Traffic, {period}, {whose}"), format!("traffic?{times}{filter}")));
        }
    }
    all.push(("Envelope, last day".into(), "envelope".into()));
    all.push(("Envelope, month".into(), format!("envelope?{month}")));
    all.push(("Envelope, all time".into(), format!("envelope?from={}", MONTH[0])));
    all
}

/// The receipts of a ledger that an earlier release made are added to the rollups while the gateway serves.
pub fn wait_for_backfill(admin: &Admin) -> anyhow::Result<()> {
    let started = Instant::now();
    let is_truncated = || -> anyhow::Result<bool> {
        let body =
            admin.text("GET", "admin/v1/envelope?from=2000-01-01&to=2000-01-02", Value::Null)?;
        Ok(serde_json::from_str::<Value>(&body)?["truncated"] == true)
    };
    if is_truncated()? {
        while is_truncated()? {
            std::thread::sleep(Duration::from_secs(1));
        }
        let ms = started.elapsed().as_secs_f64() * 1e3;
        println!("| Adding older receipts to the traffic | | {ms:.0} |");
    }
    Ok(())
}

pub fn ask_all(admin: &Admin, rounds: u8) -> anyhow::Result<()> {
    println!("\n| Case | Requests | Median, ms | Slowest, ms |\n|---|--:|--:|--:|");
    for (name, target) in questions() {
        let (times, body) = ask(admin, &target, rounds)?;
        let answer: Value = serde_json::from_str(&body)?;
        ensure!(answer["truncated"] == false, "{name} does not cover its period");
        let rows = answer["data"].as_array().into_iter().flatten();
        let requests: u64 = rows.filter_map(|row| row["requests"].as_u64()).sum();
        let slowest = times.iter().copied().fold(0.0, f64::max);
        println!("| {name} | {requests} | {:.0} | {slowest:.0} |", median(times));
    }
    Ok(())
}
