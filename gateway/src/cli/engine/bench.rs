//! `tacho engine bench`.

use std::num::{NonZeroU8, NonZeroU16};

use anyhow::ensure;
use tacho_engine::bench::{self, BenchReport};
use tacho_engine::{AnyDevice, DeviceChoice, Quant, RandomShape, Settings};

use super::flags::{ModelFlags, ServingFlags, one_of};
use crate::cli::print_line;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Random weights in the shape of such a model, which need no file. Without this or --model, a GPU
    /// runs both in each quant, and a CPU the smaller
    #[arg(long, value_parser = one_of::<RandomShape>(), conflicts_with = "model")]
    shape: Option<RandomShape>,
    /// How often each case is run; the median counts
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZeroU8,
    #[command(flatten)]
    flags: ModelFlags,
}

pub(super) fn run(
    Options { shape, rounds, flags }: Options,
    threads: Option<NonZeroU16>,
) -> anyhow::Result<()> {
    let is_random = flags.model.is_empty();
    let rounds = rounds.get().into();
    let settings = Settings::from(flags.entry(threads, ServingFlags::default())?);
    let device = tacho_engine::device(settings.device, threads)?;
    if !is_random || shape.is_some() || matches!(device, AnyDevice::Cpu(_)) {
        let shape = shape.or(is_random.then_some(RandomShape::OneBillion));
        show(&bench::run(device, &settings, shape, rounds)?);
        return Ok(());
    }
    let quants =
        settings.quant.map_or(vec![Quant::None, Quant::Q8_0, Quant::Q4_0], |quant| vec![quant]);
    let mut checked = Some(device);
    let mut has_run = false;
    for shape in [RandomShape::OneBillion, RandomShape::EightBillion] {
        for &quant in &quants {
            let device = checked
                .take()
                .map_or_else(|| tacho_engine::unchecked_device(DeviceChoice::Cuda, threads), Ok)?;
            // A GPU with no room for one may have it for the next.
            match bench::run(
                device,
                &Settings { quant: Some(quant), ..settings.clone() },
                Some(shape),
                rounds,
            ) {
                Ok(report) => {
                    show(&report);
                    has_run = true;
                }
                Err(cause) if cause.is_lack_of_memory() => {
                    print_line(format_args!("Random weights, {shape}: left out, since {cause}\n"))
                }
                Err(cause) => return Err(cause.into()),
            }
        }
    }
    ensure!(has_run, "the GPU has room for none of them");
    Ok(())
}

fn show(BenchReport { summary, bytes_per_second, cases }: &BenchReport) {
    let per_token = summary.bytes_per_step as f64 / 1e9;
    let bandwidth = bytes_per_second / 1e9;
    print_line(format_args!(
        "{}\n  {summary}\n  A token reads {per_token:.2} GB of weights. Memory reads at {bandwidth:.1} GB/s\n",
        summary.name
    ));
    for case in cases {
        let share =
            case.share_of_bandwidth.map(|share| format!("  {:3.0}% of that", share * 100.0));
        print_line(format_args!(
            "{:22} {:8.1} tokens/s{}",
            case.name,
            case.tokens_per_second,
            share.unwrap_or_default()
        ));
    }
    print_line(format_args!(""));
}
