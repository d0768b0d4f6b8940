//! `tacho observe`.

mod gpu;
mod print;
mod source;
mod tail;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;
use tacho_core::observe::logs::Log;
use tacho_core::observe::logs::pcie::{Dmon, Link, PcieReport};
use tacho_core::observe::logs::report::LogReport;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use self::source::{Piece, Source};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho observe server.log
  tacho observe --unit llama-server --since today --json
  tacho observe --unit halogen --user --follow
  tacho observe server.log --follow --pcie
  tacho observe server.log --dmon dmon.txt --pcie-link 4x16")]
pub struct Observe {
    /// A log of llama.cpp's server or halogen-flash-server [default: standard input]
    file: Option<PathBuf>,
    /// Read this systemd unit's journal, through journalctl
    #[arg(long, short, conflicts_with = "file")]
    unit: Option<String>,
    /// The unit is one of your own, not the system's
    #[arg(long, requires = "unit", conflicts_with = "file")]
    user: bool,
    /// Where to begin in the journal, in journalctl's words: today, "1 hour ago"
    #[arg(long, value_name = "TIME", requires = "unit", conflicts_with = "file")]
    #[arg(allow_hyphen_values = true)]
    since: Option<String>,
    /// Keep reading, and report again when there is something new
    #[arg(long, short)]
    follow: bool,
    /// The least time between two reports of --follow
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = interval)]
    #[arg(requires = "follow")]
    interval: Duration,
    /// Add PCIe traffic from the output of `nvidia-smi dmon -s t`; - is standard input
    #[arg(long, value_name = "FILE", group = "traffic")]
    dmon: Option<PathBuf>,
    /// Add PCIe traffic by running nvidia-smi: for 5 seconds, or as long as --follow
    #[arg(long, group = "traffic")]
    pcie: bool,
    /// The link's generation and lanes, such as 4x16 [default: ask nvidia-smi]
    #[arg(long, value_name = "GENxLANES", value_parser = link, requires = "traffic")]
    pcie_link: Option<Link>,
    /// Print JSON; with --follow, a line for each report
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Observation {
    #[serde(flatten)]
    log: LogReport,
    /// Only where the latest run logged no VRAM of its own.
    nvidia_smi_vram: Option<Vec<gpu::Memory>>,
    pcie: Option<PcieReport>,
}

impl Observe {
    pub fn run(self) -> anyhow::Result<()> {
        super::block_on(self.watch())
    }

    async fn watch(&self) -> anyhow::Result<()> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut log_source = self.log_source()?;
        let mut dmon_source = self.dmon_source()?;
        let has_log = log_source.is_open();
        let mut log = Log::default();
        let mut dmon = Dmon::default();
        let first = Instant::now() + self.interval.min(Duration::from_millis(500));
        let mut ticks = interval_at(first, self.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut shown = None;
        // The sampling of --follow has no end of its own, so it ends with the log.
        let ends_with_log = has_log && self.follow && self.pcie;
        while log_source.is_open() || (dmon_source.is_open() && !ends_with_log) {
            tokio::select! {
                _ = interrupt.recv() => break,
                _ = terminate.recv() => break,
                piece = log_source.next() => match piece? {
                    Piece::Bytes(bytes) => log.feed(&bytes),
                    Piece::Break => log.end_line(),
                },
                piece = dmon_source.next() => match piece? {
                    Piece::Bytes(bytes) => dmon.feed(&bytes),
                    Piece::Break => dmon.end_line(),
                },
                _ = ticks.tick(), if self.follow => {
                    let progress = Some((log.lines_used(), dmon.rows()));
                    if std::mem::replace(&mut shown, progress) != progress && !self.show(&log, has_log, &dmon)? {
                        return Ok(());
                    }
                }
            }
        }
        self.show(&log, has_log, &dmon).map(drop)
    }

    fn log_source(&self) -> anyhow::Result<Source> {
        if let Some(unit) = &self.unit {
            let mut journal = Command::new("journalctl");
            journal.arg(format!("--{}={unit}", if self.user { "user-unit" } else { "unit" }));
            journal.args(["--output=json", "--all", "--no-pager"]);
            journal.args(self.since.iter().map(|time| format!("--since={time}")));
            if self.follow {
                journal.args(["--follow", "--no-tail"]);
            }
            return Source::program(journal);
        }
        let dmon_is_piped = self.dmon.as_deref().is_some_and(source::is_standard_input);
        match &self.file {
            Some(path) => {
                let is_shared = dmon_is_piped && source::is_standard_input(path);
                ensure!(!is_shared, "the log and --dmon cannot both be standard input");
                Ok(Source::path(path, self.follow))
            }
            None if dmon_is_piped => Ok(Source::none()),
            None if std::io::stdin().is_terminal() => {
                ensure!(self.has_traffic(), "name a log's file or a --unit, or pipe a log in");
                Ok(Source::none())
            }
            None => Ok(Source::path("-".as_ref(), self.follow)),
        }
    }

    fn dmon_source(&self) -> anyhow::Result<Source> {
        match &self.dmon {
            Some(path) => Ok(Source::path(path, self.follow)),
            None if self.pcie => Source::program(gpu::dmon(self.follow)),
            None => Ok(Source::none()),
        }
    }

    fn has_traffic(&self) -> bool {
        self.pcie || self.dmon.is_some()
    }

    /// False if the reader has gone.
    fn show(&self, log: &Log, has_log: bool, dmon: &Dmon) -> anyhow::Result<bool> {
        let mut log = log.report();
        if !has_log {
            log.no_timings = Some("No log was given.");
        }
        let lacks_vram = log.runs.last().is_some_and(|run| run.setup.vram.is_none());
        let lacks_link = self.has_traffic() && self.pcie_link.is_none();
        let gpus = if lacks_vram || lacks_link { gpu::query() } else { Vec::new() };
        let memory = gpus.iter().filter_map(|gpu| gpu.memory).collect::<Vec<_>>();
        let link_of =
            |index| self.pcie_link.or_else(|| gpus.iter().find(|gpu| gpu.index == index)?.link);
        let report = Observation {
            log,
            nvidia_smi_vram: (lacks_vram && !memory.is_empty()).then_some(memory),
            pcie: self.has_traffic().then(|| dmon.report(link_of)),
        };
        Ok(super::try_print_line(match (self.json, self.follow) {
            (true, true) => serde_json::to_string(&report)?,
            (true, false) => serde_json::to_string_pretty(&report)?,
            (false, true) => print::text(&report) + "\n",
            (false, false) => print::text(&report),
        }))
    }
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(86_400);
    let duration =
        humantime::parse_duration(text).ok().filter(|duration| allowed.contains(duration));
    duration.ok_or("give a duration from 10ms to 1day, such as 30s")
}

fn link(text: &str) -> Result<Link, &'static str> {
    let parts = text.split_once('x');
    parts
        .and_then(|(generation, lanes)| {
            Link::new(generation.parse().ok()?, lanes.parse().ok()?, "flag")
        })
        .ok_or("give a generation from 1 to 6 and the number of lanes, such as 4x16")
}
