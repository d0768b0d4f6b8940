//! How soon a gateway with a large ledger starts and answers its operator, while requests flow.

mod history;
mod traffic;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use serde_json::Value;

use self::history::{MONTH, key_id};
use crate::figures::median;
use crate::load::Load;
use crate::stage::Stage;
use crate::tacho::{Admin, Tacho};

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    keys: u32,
    /// In the month. The last week has as many a day
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    receipts: u32,
    /// Keep the ledger in this folder, and use it again if it is there
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
}

fn questions() -> Vec<(&'static str, String)> {
    let usage = |query: &str| format!("usage?from={}&to={}&{query}", MONTH[0], MONTH[1]);
    let page = |query: &str| format!("requests?{query}");
    vec![
        ("Month by tenant, UTC", usage("group_by=tenant")),
        (
            "Month by tenant and model, Tokyo, CSV",
            usage("group_by=tenant,model&tz=Asia/Tokyo&format=csv"),
        ),
        ("Month by served model and unit, UTC", usage("group_by=served_model,unit")),
        (
            "Month by tenant and unit, Tokyo, CSV",
            usage("group_by=tenant,unit&tz=Asia/Tokyo&format=csv"),
        ),
        ("One tenant's month, FOCUS", usage("tenant=tenant-7&tz=Europe/Paris&format=focus")),
        ("Month by day and model, Kathmandu", usage("group_by=day,model&tz=Asia/Kathmandu")),
        (
            "One tenant's month by key, New York",
            usage("group_by=key&tenant=tenant-7&tz=America/New_York"),
        ),
        ("One tenant's month by day and tag", usage("group_by=day,tag&tenant=tenant-7")),
        ("One tenant's month by end user", usage("group_by=end_user&tenant=tenant-7")),
        (
            "Month by tenant and day, Paris, first page",
            usage("group_by=tenant,day&tz=Europe/Paris"),
        ),
        (
            "Month by tenant and day, Paris, CSV",
            usage("group_by=tenant,day&tz=Europe/Paris&format=csv"),
        ),
        ("Month by key, UTC, CSV", usage("group_by=key&format=csv")),
        ("Receipts of a tenant and a model", page("tenant=tenant-7&model=model-2")),
        ("Receipts of a key", page(&format!("key_id={}", key_id(7)))),
        ("Receipts of an end user", page("end_user=user-14")),
        ("Failed receipts of an upstream", page("outcome=failed&upstream=gpu-1")),
        ("Failed receipts of a tenant", page("outcome=failed&tenant=tenant-7")),
        ("Receipts with a TTFT over 5 s", page("min_ttft_ms=5000")),
        ("Receipts of a model, in the first week", page("model=model-1&to=2026-10-08")),
        ("Receipts of a model that has none", page("model=none")),
        ("Receipts of a tenant, with their total", page("tenant=tenant-7&with_total=true")),
        ("Tenants with their status", "tenants?with_status=true&limit=25".into()),
        ("The newest keys with their status", "keys?order=newest&with_status=true&limit=25".into()),
        ("A search of all keys", format!("keys?order=newest&search={}", key_id(7))),
    ]
}

pub async fn run(options: Options, stage: Arc<Stage>) -> anyhow::Result<()> {
    let rounds = stage.rounds;
    let temporary = tempfile::tempdir()?;
    let folder = options.keep.as_deref().unwrap_or(temporary.path());
    let data = folder.join("data");
    if !data.exists() {
        std::fs::create_dir_all(folder)?;
        let (tacho, started) = (start(&stage, folder).await?, Instant::now());
        history::add_keys(&data, options.keys as usize)?;
        history::add_month(&data, options.receipts as usize, options.keys as usize).await?;
        history::add_last_week(&data, options.receipts as usize, options.keys as usize).await?;
        std::fs::write(folder.join("key"), &tacho.proxy.key)?;
        println!("Storing the history took {:.0?}.", started.elapsed());
    }
    let size = bytesize::ByteSize(std::fs::metadata(data.join("tacho.db"))?.len());
    println!("The database is {size}.\n\n| Case | Rows | Median, ms |\n|---|--:|--:|");

    let mut times = Vec::new();
    for _ in 0..rounds {
        let started = Instant::now();
        let _tacho = start(&stage, folder).await?;
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    println!("| First start, with any migration | | {:.0} |", times[0]);
    println!("| Start | | {:.0} |", median(times));

    let (tacho, key) = (start(&stage, folder).await?, std::fs::read_to_string(folder.join("key"))?);
    let admin = tacho.admin.clone();
    let (asking, started) =
        (tokio::task::spawn_blocking(move || ask_all(&admin, rounds)), Instant::now());
    let load = Load { clients: 1, ..Load::SMALL };
    let mut served = 0;
    while !asking.is_finished() {
        served += load.run(tacho.proxy.address, &key, Duration::from_millis(200)).await?.requests;
    }
    asking.await??;
    let rate = served as f64 / started.elapsed().as_secs_f64();
    println!("\nMeanwhile it served {rate:.0} requests a second, and failed none.");
    Ok(())
}

/// A starting gateway waits for the engine to answer, and the engine runs on this thread.
async fn start(stage: &Arc<Stage>, folder: &Path) -> anyhow::Result<Tacho> {
    let (stage, folder) = (stage.clone(), folder.to_owned());
    tokio::task::spawn_blocking(move || Tacho::start(&stage, &folder, "")).await?
}

/// A ledger that an earlier release made is added up by unit while the gateway serves.
fn wait_for_backfill(admin: &Admin) {
    let started = Instant::now();
    let is_backfilling = || {
        let answer = admin.text("GET", "admin/v1/usage?group_by=unit&to=2000-01-01", Value::Null);
        answer.is_err_and(|error| error.to_string().contains("being added up"))
    };
    if is_backfilling() {
        while is_backfilling() {
            std::thread::sleep(Duration::from_secs(1));
        }
        println!(
            "| Adding older receipts up by unit | | {:.0} |",
            started.elapsed().as_secs_f64() * 1e3
        );
    }
}

fn ask_all(admin: &Admin, rounds: u8) -> anyhow::Result<()> {
    wait_for_backfill(admin);
    traffic::wait_for_backfill(admin)?;
    for (name, target) in questions() {
        let (times, body) = ask(admin, &target, rounds)?;
        let as_json = serde_json::from_str::<Value>(&body).ok();
        let rows = as_json
            .and_then(|page| Some(page["data"].as_array()?.len()))
            .unwrap_or(body.lines().count() - 1);
        ensure!(
            rows > 0 || name.ends_with("none"),
            "{name} found nothing. One receipt in a million is of the rarest kind: are there too few?"
        );
        println!("| {name} | {rows} | {:.0} |", median(times));
    }
    traffic::ask_all(admin, rounds)
}

/// Gives the time of each round in milliseconds, and the last answer.
fn ask(admin: &Admin, target: &str, rounds: u8) -> anyhow::Result<(Vec<f64>, String)> {
    let (mut times, mut body) = (Vec::new(), String::new());
    for _ in 0..rounds {
        // So that each question finds receipts waiting to be stored, as a lone one would.
        std::thread::sleep(Duration::from_millis(120));
        let started = Instant::now();
        body = admin.text("GET", &format!("admin/v1/{target}"), Value::Null)?;
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    Ok((times, body))
}
