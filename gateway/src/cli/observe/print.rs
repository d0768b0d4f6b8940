//! The report as text.

use std::fmt::Display;

use tacho_core::meter::spread::Spread;
use tacho_core::observe::logs::pcie::{GpuTraffic, PcieReport, Traffic};
use tacho_core::observe::logs::report::{Buffer, LineCounts, LogReport, PrefixReuse, RunReport};

use super::Observation;
use super::gpu::Memory;

pub(super) fn text(Observation { log, nvidia_smi_vram, pcie }: &Observation) -> String {
    let mut parts = log.runs.iter().map(run).collect::<Vec<_>>();
    parts.extend(nvidia_smi_vram.as_deref().map(vram_now));
    parts.extend(pcie.as_ref().map(traffic));
    parts.push(summary(log));
    parts.join("\n\n")
}

fn run(run: &RunReport) -> String {
    let engine = run.engine.map_or("unknown engine", Into::into);
    let mut lines = vec![format!("Run {}: {engine}", run.run)];
    let spreads = [
        ("Decode, tokens/s", run.decode_tokens_per_second, 1.0),
        ("Engine's tg_3s", run.tg_3s, 1.0),
        ("Prefill, tokens/s", run.prefill.map(|prefill| prefill.tokens_per_second), 1.0),
        ("Draft acceptance, %", run.draft_acceptance, 100.0),
        ("Tokens/draft round", run.tokens_per_draft_round, 1.0),
    ];
    if spreads.iter().any(|(_, spread, _)| spread.is_some()) {
        lines.push(row("", columns(["MIN", "P5", "P50", "P95", "P99", "MAX", "SAMPLES"])));
    }
    for (title, spread, scale) in spreads {
        lines.extend(spread.map(|spread| row(title, quantiles(spread, scale))));
    }
    let setup = &run.setup;
    let prompts = run.prefill.map(|prefill| match (prefill.min_tokens, prefill.max_tokens) {
        (min, max) if min == max => format!("{max} uncached tokens"),
        (min, max) => format!("{min} to {max} uncached tokens"),
    });
    let caches = setup.kv_cache_mib.as_ref().map(|sizes| listed(sizes, |mib| format!("{mib} MiB")));
    lines.extend([
        row("Longest prompts", known(prompts)),
        row("Prefix reuse", known(run.prefix_reuse.map(reuse))),
        row("Requests finished", run.requests),
        row("Tasks cancelled", known(run.cancelled_tasks)),
        row("Tasks failed", known(run.failed_tasks)),
        row("Slots", known(setup.slots)),
        row("Context per slot", known(setup.context_per_slot)),
        row("Context", known(setup.context)),
        row("KV cache", known(caches)),
        row("VRAM", known(setup.vram.as_ref().map(|buffers| listed(buffers, buffer)))),
    ]);
    lines.join("\n")
}

fn quantiles(Spread { samples, min, p5, p50, p95, p99, max }: Spread, scale: f64) -> String {
    let figures = [min, p5, p50, p95, p99, max].map(|figure| format!("{:.1}", figure * scale));
    columns(figures.into_iter().chain([samples.to_string()]))
}

fn reuse(reuse: PrefixReuse) -> String {
    let PrefixReuse { requests, requests_with_reuse, prompt_tokens, cached_tokens, share, .. } =
        reuse;
    let bound = if reuse.is_upper_bound { "at most " } else { "" };
    format!(
        "{bound}{} ({cached_tokens} of {prompt_tokens} tokens), in {requests_with_reuse} of {requests} requests",
        known(share.map(percent))
    )
}

fn buffer(Buffer { device, holds, mib }: &Buffer) -> String {
    format!("{device} {} {mib} MiB", <&str>::from(*holds))
}

fn vram_now(gpus: &[Memory]) -> String {
    let rows = gpus.iter().map(|Memory { gpu, used_mib, total_mib }| {
        row(&format!("GPU {gpu}"), format!("{used_mib} of {total_mib} MiB"))
    });
    let rows = rows.collect::<Vec<_>>().join("\n");
    format!("VRAM in use on this machine now, by all processes (nvidia-smi)\n{rows}")
}

fn traffic(report: &PcieReport) -> String {
    let mut parts = report.gpus.iter().map(gpu_traffic).collect::<Vec<_>>();
    if parts.is_empty() {
        parts.push(
            "No PCIe samples. Give the output of `nvidia-smi dmon -s t`, with its header.".into(),
        );
    }
    if report.lines_skipped > 0 {
        parts.push(format!("Lines of dmon skipped: {}.", report.lines_skipped));
    }
    parts.join("\n")
}

fn gpu_traffic(GpuTraffic { gpu, link, rx, tx }: &GpuTraffic) -> String {
    let link = link.map_or("unknown: give --pcie-link for shares".into(), |link| {
        let source =
            if link.source == "flag" { "--pcie-link" } else { "this machine's nvidia-smi" };
        format!(
            "{}.0 x{}, {} MB/s each way, by {source}",
            link.generation, link.lanes, link.mb_per_second
        )
    });
    let rate = |mb: f64, share: Option<f64>| match share {
        Some(share) => format!("{mb} MB/s ({})", percent(share)),
        None => format!("{mb} MB/s"),
    };
    let direction = |traffic: &Traffic| {
        let peak = rate(traffic.peak_mb_per_second, traffic.peak_share);
        format!("peak {peak}, idle {}", rate(traffic.idle_mb_per_second, traffic.idle_share))
    };
    let [rx, tx] = [rx, tx].map(|traffic| known(traffic.as_ref().map(direction)));
    let rows = [row("Link", link), row("To the GPU", rx), row("From the GPU", tx)];
    format!("PCIe of GPU {gpu}\n{}", rows.join("\n"))
}

fn summary(log: &LogReport) -> String {
    let LineCounts { used, unknown, damaged } = log.lines;
    let mut lines = Vec::from_iter(log.no_timings.map(|cause| format!("No timings. {cause}")));
    lines.extend(log.restarts.map(|count| format!("Restarts: {count}.")));
    if log.runs_left_out > 0 {
        lines.push(format!("Runs left out: {}.", log.runs_left_out));
    }
    lines
        .push(format!("Lines: {used} used; {unknown} unknown and {damaged} damaged were skipped."));
    lines.join("\n")
}

fn row(title: &str, value: impl Display) -> String {
    format!("  {title:20} {value}")
}

fn columns(cells: impl IntoIterator<Item = impl Display>) -> String {
    cells.into_iter().map(|cell| format!("{cell:>7}")).collect::<Vec<_>>().join(" ")
}

fn listed<T>(items: &[T], show: impl Fn(&T) -> String) -> String {
    items.iter().map(show).collect::<Vec<_>>().join(", ")
}

fn known(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}
