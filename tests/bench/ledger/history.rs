//! Made-up history: tenants, keys, and the receipts of one month and of the last week.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use rusqlite::{Connection, params};

pub const TENANTS: usize = 1_000;
pub const MONTH: [&str; 2] = ["2026-10-01", "2026-11-01"];
const FIRST_US: i64 = 1_790_812_800_000_000 - DAY_US / 2;
const DAY_US: i64 = 86_400_000_000;
const RECEIPTS_IN_A_JOURNAL: usize = 100_000;

pub fn key_id(number: usize) -> String {
    format!("key_{number:020}")
}

pub fn add_keys(data: &Path, count: usize) -> anyhow::Result<()> {
    let mut database = Connection::open(data.join("tacho.db"))?;
    let batch = database.transaction()?;
    let limits = r#"{"limits": {"requests_per_minute": 600, "budgets": [{"cost": "25000.00", "per": "month"}]}}"#;
    for tenant in 0..TENANTS {
        batch.execute(
            "INSERT INTO tenants VALUES (?, ?, 0, NULL)",
            [&format!("tenant-{tenant}"), limits],
        )?;
    }
    for number in 0..count {
        let (id, tenant) = (key_id(number), format!("tenant-{}", number % TENANTS));
        let digest = ring::digest::digest(&ring::digest::SHA256, id.as_bytes());
        batch
            .prepare_cached(
                "INSERT INTO keys (id, tenant, settings, created_at) VALUES (?, ?, ?, 0)",
            )?
            .execute([&id, &tenant, limits])?;
        batch
            .prepare_cached("INSERT INTO secrets VALUES (?, ?, NULL)")?
            .execute(params![digest.as_ref(), id])?;
    }
    Ok(batch.commit()?)
}

/// Half a day more at each end, so that the month is full in every zone.
pub async fn add_month(data: &Path, count: usize, keys: usize) -> anyhow::Result<()> {
    add_receipts(data, FIRST_US..FIRST_US + 32 * DAY_US, count, keys).await
}

/// The last seven days, as busy as a month with `count` receipts. Traffic has finer rollups of recent times.
pub async fn add_last_week(data: &Path, count: usize, keys: usize) -> anyhow::Result<()> {
    let now = jiff::Timestamp::now().as_microsecond();
    add_receipts(data, now - 7 * DAY_US..now, (count * 7).div_ceil(32), keys).await
}

/// Hands a running gateway the receipts as dead processes' journals, so that its own code stores them.
async fn add_receipts(
    data: &Path,
    times: Range<i64>,
    count: usize,
    keys: usize,
) -> anyhow::Result<()> {
    let mut random = Rng::with_seed(1);
    let (draft, journal) = (data.join("draft"), data.join("journal/process-history"));
    let taken = async || {
        for _ in 0..12_000 {
            if !journal.exists() {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        anyhow::bail!("the gateway did not take a journal in ten minutes")
    };
    for first in (0..count).step_by(RECEIPTS_IN_A_JOURNAL) {
        fs::create_dir(&draft)?;
        let mut file = BufWriter::new(File::create(draft.join("a.jsonl"))?);
        for number in first..count.min(first + RECEIPTS_IN_A_JOURNAL) {
            let at = times.start + (times.end - times.start) / count as i64 * number as i64;
            writeln!(file, "{}", receipt(&mut random, at, keys)?)?;
        }
        file.flush()?;
        taken().await?;
        fs::rename(&draft, &journal)?;
    }
    taken().await
}

/// Every key is as busy as any other, with any model, which leaves rollups the least to fold.
fn receipt(random: &mut Rng, at: i64, keys: usize) -> anyhow::Result<String> {
    let (key, model) = (random.usize(..keys), random.u8(..4));
    let (started_at, nonce) = (jiff::Timestamp::from_microsecond(at)?, random.u64(..));
    let (tenant, key_id, user, team) =
        (key % TENANTS, key_id(key), key * 2 + random.usize(..2), key % 7);
    let outcome = if random.u16(..1_000) == 0 { "failed" } else { "ok" };
    let ttft_ms = 20.0 / random.f64().max(1e-6).sqrt();
    let itl_ms = 5.0 + 60.0 * random.f64();
    let speed = 1e3 / itl_ms;
    let (input, output) = (random.u32(100..200_000), random.u32(1..1_400));
    let cached = input / 50 * 49;
    let cost = f64::from((input - cached) * 100 + cached * 10 + output * 400) / 1e9;
    Ok(format!(
        r#"{{"id":"req_{at:014x}00{nonce:016x}","started_at":"{started_at}","tenant":"tenant-{tenant}","key_id":"{key_id}",
        "end_user":"user-{user}","tags":{{"team":"team-{team}"}},"model":"model-{model}","served_model":"model-{model}",
        "upstream":"gpu-{model}","route":"/v1/chat/completions","stream":true,"outcome":"{outcome}","status":200,
        "attempts":[{{"upstream":"gpu-{model}","reason":"only","in_flight":3,"status":200,"ms":8100.4}}],
        "tokens":{{"input":{input},"cached_input":{cached},"output":{output},"source":"usage"}},
        "latency":{{"budget_wait_ms":0.0,"queue_ms":0.0,"ttft_ms":{ttft_ms:.3},"ttft_source":"gateway","total_ms":8100.6,
        "itl_ms":{{"mean":{itl_ms:.3},"p50":12.2,"p99":13.1,"max":13.4}}}},
        "speed":{{"method":"timings","tokens":{output},"ms":8086.1,"tokens_per_second":{speed:.3}}},
        "engine":{{"prefill_ms":12.7,"decode_ms":8086.1,"itl_ms":12.3}},
        "price":{{"input":"0.10","cached_input":"0.01","output":"0.40"}},"cost":"{cost:.9}","flags":[]}}"#
    )
    .replace('\n', ""))
}
