//! `tacho engine`.

pub(super) mod flags;

use std::net::SocketAddr;
use std::num::{NonZeroU8, NonZeroU16};
use std::sync::Arc;

use anyhow::{Context, ensure};
use tacho_engine::kernels::{Device, check};
use tacho_engine::{DeviceChoice, Engine, Metrics};

use self::flags::{ModelFlags, ServingFlags};
use super::{block_on, place, say};
use crate::config::{LogFormat, listen_address};
use crate::server::EngineServer;
use crate::telemetry;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho engine serve --model Qwen/Qwen3-0.6B --listen 127.0.0.1:8080
  tacho engine bench --model model.gguf --threads 4
  tacho engine check")]
pub(super) struct Options {
    #[command(subcommand)]
    action: Action,
    /// Threads that compute [default: one a core, up to 32]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<NonZeroU16>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Serve a model with no gateway in front, and so with no keys
    Serve {
        /// Where clients connect
        #[arg(long, value_name = "ADDR", value_parser = listen_address, default_value = "127.0.0.1:4102")]
        listen: SocketAddr,
        #[command(flatten)]
        model: ModelFlags,
        #[command(flatten)]
        serving: ServingFlags,
    },
    /// Measure prefill and decode, and the share of memory bandwidth that decode reaches
    Bench {
        /// How often each case is run; the median counts
        #[arg(long, value_name = "N", default_value = "3")]
        rounds: NonZeroU8,
        #[command(flatten)]
        model: ModelFlags,
    },
    /// Compare every kernel with the reference, on random numbers
    Check {
        /// Whose kernels
        #[arg(long, value_parser = flags::one_of::<DeviceChoice>(), default_value = "auto")]
        device: DeviceChoice,
    },
}

pub(super) fn run(Options { action, threads }: Options) -> anyhow::Result<()> {
    telemetry::log::start(LogFormat::Auto)?;
    match action {
        Action::Serve { listen, model, serving } => {
            let server = EngineServer::bind(listen).with_context(|| {
                format!("cannot listen on {listen} (choose another address with --listen)")
            })?;
            let engine = Engine::start(
                &model.entry(threads, serving).into(),
                &Arc::new(Metrics::default()),
            )?;
            super::give_back_freed_memory();
            let (url, summary) = (place::url(server.address()), engine.summary.clone());
            let announce =
                || say(format_args!("Serving {} at {url}/v1\n  {summary}", summary.name));
            block_on(server.run(engine, announce))
        }
        Action::Bench { rounds, model } => {
            let settings = model.entry(threads, ServingFlags::default()).into();
            let report = tacho_engine::bench::run(&settings, rounds.get().into())?;
            let (summary, gigabytes) = (&report.summary, report.bytes_per_second / 1e9);
            say(format_args!(
                "{}\n  {summary}\n  Memory reads at {gigabytes:.1} GB/s\n",
                summary.name
            ));
            for case in report.cases {
                let share =
                    case.share_of_bandwidth.map(|it| format!("  {:3.0}% of that", it * 100.0));
                say(format_args!(
                    "{:22} {:8.1} tokens/s{}",
                    case.name,
                    case.tokens_per_second,
                    share.unwrap_or_default()
                ));
            }
            Ok(())
        }
        Action::Check { device } => {
            let mut device = tacho_engine::device(device, threads)?;
            let outcomes = check::check(&mut device)?;
            for it in &outcomes {
                let verdict = match (it.has_passed(), it.is_independent) {
                    (true, _) => "ok",
                    (false, true) => "TOO FAR OFF",
                    (false, false) => "DEPENDS ON ITS BATCH",
                };
                say(format_args!(
                    "{:34} error {:.1e}, allowed {:.1e}  {verdict}",
                    it.name, it.error, it.tolerance
                ));
            }
            let failures = outcomes.iter().filter(|it| !it.has_passed()).count();
            ensure!(
                failures == 0,
                "{failures} of {} checks failed on {}",
                outcomes.len(),
                device.name()
            );
            say(format_args!("\nAll {} checks passed on {}.", outcomes.len(), device.name()));
            Ok(())
        }
    }
}
