//! `tacho engine check`.

use std::num::NonZeroU16;

use anyhow::ensure;
use tacho_engine::DeviceChoice;
use tacho_engine::kernels::cuda::{self, Usage};

use super::flags::one_of;
use crate::cli::print_line;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Whose kernels
    #[arg(long, value_parser = one_of::<DeviceChoice>(), default_value = "auto")]
    device: DeviceChoice,
    /// Only compile the CUDA kernels, which needs NVRTC but no GPU, and list their registers and spills
    #[arg(long, value_name = "sm_NN", value_parser = architecture)]
    compile: Option<u32>,
}

pub(super) fn run(
    Options { device, compile }: Options,
    threads: Option<NonZeroU16>,
) -> anyhow::Result<()> {
    if let Some(architecture) = compile {
        ensure!(
            device != DeviceChoice::Cpu,
            "--compile is for the CUDA kernels, not the device cpu"
        );
        return list(architecture);
    }
    let mut device = tacho_engine::unchecked_device(device, threads)?;
    let outcomes = device.check()?;
    for outcome in &outcomes {
        let verdict = match (outcome.has_passed(), outcome.depends_on_batch) {
            (true, _) => "ok",
            (false, false) => "TOO FAR OFF",
            (false, true) => "DEPENDS ON ITS BATCH",
        };
        print_line(format_args!(
            "{:34} error {:.1e}, allowed {:.1e}  {verdict}",
            outcome.name, outcome.error, outcome.tolerance
        ));
    }
    let failures = outcomes.iter().filter(|outcome| !outcome.has_passed()).count();
    ensure!(failures == 0, "{failures} of {} checks failed on {}", outcomes.len(), device.name());
    print_line(format_args!("\nAll {} checks passed on {}.", outcomes.len(), device.name()));
    Ok(())
}

fn list(architecture: u32) -> anyhow::Result<()> {
    let (version, kernels) = cuda::usage(architecture)?;
    print_line(format_args!(
        "{:16} {:>9} {:>13} {:>12}",
        "KERNEL", "REGISTERS", "SPILLED BYTES", "SHARED BYTES"
    ));
    for Usage { name, registers, spilled_bytes, shared_bytes } in &kernels {
        print_line(format_args!("{name:16} {registers:9} {spilled_bytes:13} {shared_bytes:12}"));
    }
    let spilling = kernels.iter().filter(|kernel| kernel.spilled_bytes > 0).count();
    let all = kernels.len();
    ensure!(
        spilling == 0,
        "{spilling} of {all} kernels spill on sm_{architecture} with NVRTC {version}; they work, but more slowly"
    );
    print_line(format_args!(
        "\nAll {all} kernels compile for sm_{architecture} with NVRTC {version}, and none spills."
    ));
    Ok(())
}

fn architecture(text: &str) -> Result<u32, &'static str> {
    let number = text.strip_prefix("sm_").and_then(|number| number.parse().ok());
    number
        .filter(|number| (80..1_000).contains(number))
        .ok_or("expected sm_80 or later, such as sm_90")
}
