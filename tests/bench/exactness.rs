//! The meter's error, against the times at which the client and the engine really wrote.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::{try_join, try_join_all};

use crate::figures::{median, percentile, print_heading};
use crate::load::Load;
use crate::mixture;
use crate::script::Script;
use crate::stage::Stage;
use crate::tacho::{Tacho, name_of};
use crate::wire::{self, Client};

const PROBE: Script = Script { tokens: 32, first_ms: 40, gap_ms: 10, ..Script::QUICK };
const PROBES_AT_ONCE: u32 = 4;

/// Fifty tokens a second on each.
const CROWD: Load = Load {
    clients: 500,
    script: Script { tokens: 250, gap_ms: 20, ..Script::QUICK },
    ..Load::PACED
};

#[derive(clap::Args)]
pub struct Options {
    /// Timed requests for each row
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(4..))]
    probes: u32,
    /// Mixed requests whose charges are checked
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    requests: u32,
}

/// What really happened to a request.
struct Probed {
    id: String,
    ttft_ms: f64,
    itl_ms: f64,
}

pub async fn run(
    Options { probes, requests }: Options,
    baselines: &[PathBuf],
    stage: &Stage,
) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let tacho = Tacho::metering(stage, &folder.path().join("times"), "")?;
    for (number, program) in baselines.iter().enumerate() {
        println!("{}:\n", name_of(program));
        let baseline =
            Tacho::metering_program(program, stage, &folder.path().join(number.to_string()), "")?;
        print_errors(stage, &baseline, probes).await?;
        println!();
    }
    print_errors(stage, &tacho, probes).await?;
    let tacho = Tacho::metering(stage, &folder.path().join("counts"), "")?;
    let truth =
        mixture::play(&stage.engine, (tacho.proxy.address, &tacho.proxy.key), requests, None)
            .await?;
    truth.check(&tacho).await
}

async fn probe(
    stage: &Stage,
    tacho: &Tacho,
    number: u32,
    stream: bool,
    times: u32,
) -> anyhow::Result<Vec<Probed>> {
    // The crowd has gathered by then, and the probes are out of step.
    tokio::time::sleep(Duration::from_millis((400 + 83 * number).into())).await;
    let request = Load { stream, script: Script { number, ..PROBE }, ..Load::SMALL }
        .request(&tacho.proxy.key);
    let (mut client, mut probed) = (Client::connect(tacho.proxy.address).await?, Vec::new());
    for _ in 0..times {
        let sent = Instant::now();
        client.exchange(&request).await?;
        let (first, last) =
            stage.engine.take_from_log(number).and_then(|served| served.span).context("no log")?;
        probed.push(Probed {
            id: wire::header(&client.reply, "x-tacho-request-id").context("no id")?.into(),
            ttft_ms: (first - sent).as_secs_f64() * 1e3,
            itl_ms: (last - first).as_secs_f64() * 1e3 / f64::from(PROBE.tokens - 1),
        });
    }
    Ok(probed)
}

async fn print_errors(stage: &Stage, tacho: &Tacho, probes: u32) -> anyhow::Result<()> {
    print_heading([
        "Error",
        "TTFT median, ms",
        "TTFT p99, ms",
        "Mean ITL median, %",
        "Mean ITL p99, %",
        "Mean ITL worst, %",
    ]);
    for (company, crowd) in [("idle", Load { clients: 0, ..CROWD }), ("beside 500 streams", CROWD)]
    {
        let each = probes.div_ceil(PROBES_AT_ONCE);
        let length = PROBE.length() * each + Duration::from_secs(1);
        for (path, stream) in [("Streaming", true), ("Blocking", false)] {
            let probing =
                (0..PROBES_AT_ONCE).map(|number| probe(stage, tacho, number + 1, stream, each));
            let crowding = crowd.run(tacho.proxy.address, &tacho.proxy.key, length);
            let (probed, _) = try_join(try_join_all(probing), crowding).await?;
            let (mut ttft, mut itl) = (Vec::new(), Vec::new());
            for Probed { id, ttft_ms, itl_ms } in probed.into_iter().flatten() {
                let latency = tacho.admin.get(&format!("requests/{id}"))?["latency"].take();
                ttft.push((latency["ttft_ms"].as_f64().context("no TTFT")? - ttft_ms).abs());
                let mean = latency["itl_ms"]["mean"].as_f64().context("no ITL")?;
                itl.push((mean / itl_ms - 1.0).abs() * 100.0);
            }
            let (usual, tail) = (median(ttft.clone()), percentile(ttft, 99));
            let (usual_itl, tail_itl) = (median(itl.clone()), percentile(itl.clone(), 99));
            let worst = percentile(itl, 100);
            println!(
                "| {path}, {company} | {usual:.2} | {tail:.2} | {usual_itl:.2} | {tail_itl:.2} | {worst:.2} |"
            );
        }
    }
    Ok(())
}
