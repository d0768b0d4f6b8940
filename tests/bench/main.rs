//! The CPU that Tacho spends on a request and on a streamed event, beside nginx in the same run.
//!
//! `docs/performance.md` has the method. It needs Linux, and `nginx` on the path.

mod cluster;
mod engine;
mod inference;
mod ledger;
mod load;
mod proxies;

use std::time::Duration;

use anyhow::ensure;
use clap::Parser;

use self::load::{Load, Tally};
use self::proxies::Proxy;

#[derive(Parser)]
struct Options {
    /// Run only the cases whose names contain this
    filter: Option<String>,
    /// Tacho's threads, and nginx's workers
    #[arg(long, default_value_t = 1)]
    threads: u16,
    /// How often each proxy takes its turn; the median counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The length of a turn
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    seconds: u8,
    /// Cargo passes this
    #[arg(long, hide = true, global = true)]
    bench: bool,
    #[command(subcommand)]
    other: Option<Other>,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Time the start, reports and pages of receipts on a large ledger
    Ledger(ledger::Options),
    /// Time the built-in engine beside llama.cpp
    Engine(inference::Options),
    /// Time a replica beside a single node. tests/bench/cluster/run starts the stores and calls this
    Cluster(cluster::Stores),
}

struct Case {
    name: &'static str,
    load: Load,
    per_event: bool,
}

fn cases() -> Vec<Case> {
    let small =
        Load { model: "plain", clients: 32, stream: false, prompt_bytes: 200, paced: false };
    let paced = Load { clients: 100, stream: true, paced: true, ..small };
    let per_request = |name, load| Case { name, load, per_event: false };
    vec![
        per_request("small request, blocking", small),
        per_request("small request, streaming", Load { stream: true, ..small }),
        per_request("small request, one client", Load { clients: 1, ..small }),
        per_request("420 KB prompt", Load { clients: 8, prompt_bytes: 420_000, ..small }),
        Case { name: "streamed event", load: paced, per_event: true },
        Case {
            name: "streamed event, llama.cpp",
            load: Load { model: "llama", ..paced },
            per_event: true,
        },
    ]
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let engine = engine::start().await?;
    match options.other {
        Some(Other::Ledger(sizes)) => {
            return ledger::run(sizes, engine, options.threads, options.rounds).await;
        }
        Some(Other::Engine(files)) => return inference::run(files, options.rounds),
        Some(Other::Cluster(stores)) => {
            let turn = Duration::from_secs(options.seconds.into());
            return cluster::run(&stores, engine, options.rounds, turn).await;
        }
        None => {}
    }
    let folder = tempfile::tempdir()?;
    let nginx = Proxy::nginx(folder.path(), engine, options.threads).await?;
    let tacho = Proxy::tacho(folder.path(), engine, options.threads)?;
    let turn = Duration::from_secs(options.seconds.into());

    println!("| Case | nginx, µs | Tacho, µs | Ratio |\n|---|--:|--:|--:|");
    let mut served_by_tacho = 0;
    let is_wanted = |case: &Case| case.name.contains(options.filter.as_deref().unwrap_or(""));
    for case in cases().into_iter().filter(is_wanted) {
        let (mut theirs, mut ours) = (Vec::new(), Vec::new());
        for _ in 0..options.rounds {
            theirs.push(measure(&nginx, &case, turn).await?.0);
            let (cost, tally) = measure(&tacho, &case, turn).await?;
            ours.push(cost);
            served_by_tacho += tally.requests;
        }
        let (theirs, ours) = (median(theirs), median(ours));
        println!("| {} | {theirs:.1} | {ours:.1} | {:.2} |", case.name, ours / theirs);
    }
    drop(tacho);
    let receipts = proxies::successful_receipts(folder.path())?;
    ensure!(receipts == served_by_tacho, "{served_by_tacho} requests left {receipts} receipts");
    println!("\nEach of Tacho's {receipts} requests has its receipt.");
    Ok(())
}

/// Microseconds of the proxy's CPU for each request or event.
async fn measure(proxy: &Proxy, case: &Case, turn: Duration) -> anyhow::Result<(f64, Tally)> {
    let before = proxy.cpu_time()?;
    let tally = case.load.run(proxy.address, &proxy.key, turn).await?;
    // Storing the last receipts is part of the cost.
    tokio::time::sleep(Duration::from_millis(400)).await;
    let spent = proxy.cpu_time()? - before;
    let units = if case.per_event { tally.events } else { tally.requests };
    Ok((spent.as_secs_f64() * 1e6 / units as f64, tally))
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}
