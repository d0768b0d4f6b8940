//! Tacho's memory, and how its cost grows with ten times the prompt, the output and the streams.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::figures::{median, print_heading};
use crate::load::{Cost, Load, Proxy};
use crate::process::open_files_allowed;
use crate::script::Script;
use crate::stage::Stage;
use crate::tacho::Tacho;
use crate::wire::{self, Client};

/// Two events a second, for longer than any measurement.
const ENDLESS: Script = Script { tokens: 10_000, gap_ms: 500, ..Script::QUICK };
const OPENED_AT_ONCE: usize = 32;
const STREAMS_ON_A_CONNECTION: usize = 200;
const SPARE_FILES: u64 = 800;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(10..=16_000))]
    streams: u32,
}

pub async fn run(Options { streams }: Options, stage: &Stage) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let start =
        |name: &str| Tacho::metering(stage, &folder.path().join(name), "").map(|tacho| tacho.proxy);
    let tacho = start("requests")?;
    tokio::time::sleep(Duration::from_secs(3)).await;
    print_heading(["Memory", "MiB", "KiB a stream"]);
    let idle = tacho.process.resident_mebibytes()?;
    println!("| Idle | {idle:.0} | |");

    let mut per_event = Vec::new();
    for (count, prompt_bytes) in [(streams / 10, 200), (streams, 200), (streams, 420_000)] {
        let tacho = start(&format!("{count}-{prompt_bytes}"))?;
        let load = Load { clients: count, prompt_bytes, script: ENDLESS, ..Load::PACED };
        per_event.push(hold_streams(stage, &tacho, load).await?);
        let peak = tacho.process.peak_mebibytes()?;
        let each = (peak - idle) * 1024.0 / f64::from(count);
        println!("| {count} streams, prompts of {prompt_bytes} bytes | {peak:.0} | {each:.0} |");
    }

    print_heading(["µs", "As it is", "Ten times", "Ratio"]);
    let print_row = |name: &str, [one, ten]: [f64; 2]| {
        println!("| {name} | {one:.0} | {ten:.0} | {:.1} |", ten / one)
    };
    let prompt = |prompt_bytes| Load { prompt_bytes, ..Load::LARGE };
    let output = |tokens| Load { script: Script { tokens, ..Script::QUICK }, ..Load::SMALL };
    for (name, loads) in [
        ("A prompt of 420 KB", [prompt(420_000), prompt(4_200_000)]),
        ("A blocking reply of 700 tokens", [output(700), output(7_000)]),
    ] {
        let mut figures = [Vec::new(), Vec::new()];
        for _ in 0..stage.rounds {
            for (load, figures) in loads.iter().zip(&mut figures) {
                figures.push(
                    load.cost(&tacho, stage.turn).await.map(|cost| Cost::per_request(&cost))?,
                );
            }
        }
        print_row(name, figures.map(median));
    }
    let rounds = [per_event[0] * f64::from(streams / 10), per_event[1] * f64::from(streams)];
    print_row(&format!("An event on each of {} streams", streams / 10), rounds);
    Ok(())
}

/// Opens the load's streams, and gives the microseconds of CPU for each event while all are open.
async fn hold_streams(stage: &Stage, tacho: &Proxy, load: Load) -> anyhow::Result<f64> {
    let (tokens, mut readers) = (Arc::<AtomicU64>::default(), JoinSet::new());
    // A stream of HTTP/1.1 takes two files, here and in Tacho. Those that do not fit share connections.
    let most = open_files_allowed().saturating_sub(SPARE_FILES + u64::from(load.clients));
    let most = most.min(open_files_allowed().saturating_sub(SPARE_FILES) / 2);
    let apart = u64::from(load.clients).min(most) as usize;

    let request = &load.request(&tacho.key);
    let opening = stream::iter(0..apart).map(|_| async {
        let mut client = Client::connect(tacho.address).await?;
        client.send(request).await?;
        client.read_until(|reply| wire::tokens_in(reply) > 0 || wire::is_whole(reply)).await?;
        ensure!(wire::tokens_in(&client.reply) > 0, "{}", String::from_utf8_lossy(&client.reply));
        Ok(client)
    });
    let mut opening = opening.buffer_unordered(OPENED_AT_ONCE);
    while let Some(client) = opening.try_next().await? {
        readers.spawn(count_tokens(client, tokens.clone()));
    }
    for share in (apart..load.clients as usize).collect::<Vec<_>>().chunks(STREAMS_ON_A_CONNECTION)
    {
        let mut connection = connect_http2(tacho.address).await?;
        for _ in share {
            let request = http::Request::post("http://bench/v1/chat/completions")
                .header("authorization", format!("Bearer {}", tacho.key))
                .body(Full::from(load.body()))?;
            let (mut body, tokens) =
                (connection.send_request(request).await?.into_body(), tokens.clone());
            readers.spawn(async move {
                loop {
                    let frame = body.frame().await.context("a stream ended")??;
                    tokens.fetch_add(
                        wire::tokens_in(&frame.into_data().unwrap_or_default()),
                        Ordering::Relaxed,
                    );
                }
            });
        }
    }

    let read = || anyhow::Ok((tacho.process.cpu_time()?, tokens.load(Ordering::Relaxed)));
    let before = read()?;
    tokio::time::sleep(stage.turn * stage.rounds.into()).await;
    let after = read()?;
    if let Some(ended) = readers.try_join_next() {
        match ended?? {}
    }
    readers.shutdown().await;
    Ok((after.0 - before.0).as_secs_f64() * 1e6 / (after.1 - before.1) as f64)
}

async fn count_tokens(mut client: Client, tokens: Arc<AtomicU64>) -> anyhow::Result<Infallible> {
    loop {
        client.reply.clear();
        client.read_until(|reply| !reply.is_empty()).await?;
        ensure!(!wire::is_whole(&client.reply), "a stream ended");
        tokens.fetch_add(wire::tokens_in(&client.reply), Ordering::Relaxed);
    }
}

async fn connect_http2(address: SocketAddr) -> anyhow::Result<http2::SendRequest<Full<Bytes>>> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
