//! Tacho's memory under a long run of mixed traffic, while an operator works on it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::future::try_join;
use serde_json::{Value, json};

use crate::figures::{median, percentile, print_heading};
use crate::stage::Stage;
use crate::tacho::{Admin, Tacho};
use crate::{chart, mixture};

const SAMPLE_EVERY: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=1_440))]
    minutes: u32,
    /// Requests a second
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    rate: u32,
    /// Draw the resident memory
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
}

pub async fn run(Options { minutes, rate, chart }: Options, stage: &Stage) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let otlp = format!("telemetry.otlp_endpoint = \"http://{}\"", stage.engine.address);
    let tacho = Tacho::metering(stage, folder.path(), &otlp)?;
    let (began, length) = (Instant::now(), Duration::from_mins(minutes.into()));
    let watching = async {
        let (mut samples, mut ticks) = (Vec::new(), tokio::time::interval(SAMPLE_EVERY));
        while began.elapsed() < length {
            ticks.tick().await;
            samples.push((
                began.elapsed().as_secs_f64() / 60.0,
                tacho.proxy.process.resident_mebibytes()?,
            ));
            let admin = tacho.admin.clone();
            tokio::task::spawn_blocking(move || operate(&admin)).await??;
        }
        anyhow::Ok(samples)
    };
    let end = (tacho.proxy.address, tacho.proxy.key.as_str());
    let playing = mixture::play(&stage.engine, end, minutes * 60 * rate, Some(rate));
    let (truth, samples) = try_join(playing, watching).await?;

    print_heading(["Minutes", "Median, MiB", "Most"]);
    for quarter in samples.chunks(samples.len().div_ceil(4)) {
        let (from, to) = (quarter[0].0, quarter[quarter.len() - 1].0);
        let sizes = quarter.iter().map(|sample| sample.1).collect::<Vec<_>>();
        println!(
            "| {from:.0} to {to:.0} | {:.1} | {:.1} |",
            median(sizes.clone()),
            percentile(sizes, 100)
        );
    }
    if let Some(file) = chart {
        std::fs::write(file, chart::line("Resident memory, MiB", &samples))?;
    }
    truth.check(&tacho).await
}

/// What Prometheus, the dashboard and a busy operator would ask.
fn operate(admin: &Admin) -> anyhow::Result<()> {
    admin.text("GET", "metrics", Value::Null)?;
    admin.text("GET", "metrics/cache", Value::Null)?;
    for listing in ["usage?group_by=end_user,model", "requests", "active", "refusals", "upstreams"]
    {
        admin.get(listing)?;
    }
    let key = admin.call("POST", "keys", json!({"tenant": "default"}))?;
    admin.call(
        "DELETE",
        &format!("keys/{}", key["id"].as_str().unwrap_or_default()),
        Value::Null,
    )?;
    admin.call("POST", "reload", Value::Null).map(drop)
}
