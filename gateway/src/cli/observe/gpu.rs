//! What `nvidia-smi` says of this machine.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::Serialize;
use tacho_core::observe::logs::pcie::Link;

use super::source::Program;

/// The generation drops while a GPU is idle, so its maximum is asked for. The width is the current
/// one, since a card of 16 lanes may sit in a slot of 4.
const QUERY: &str =
    "--query-gpu=index,memory.used,memory.total,pcie.link.gen.max,pcie.link.width.current";
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: u64 = 16 * 1024;

pub(super) struct Gpu {
    pub index: u8,
    pub memory: Option<Memory>,
    pub link: Option<Link>,
}

/// The memory of the whole GPU and at this moment, whoever uses it.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Memory {
    pub gpu: u8,
    pub used_mib: u64,
    pub total_mib: u64,
}

pub(super) fn dmon(is_endless: bool) -> Command {
    let mut command = Command::new("nvidia-smi");
    command.args(["dmon", "-s", "t"]);
    if !is_endless {
        command.args(["-c", "5"]);
    }
    command
}

/// Empty if there is no `nvidia-smi`, or no answer from it.
pub(super) fn query() -> Vec<Gpu> {
    answer().unwrap_or_default().lines().filter_map(gpu).collect()
}

fn answer() -> Option<String> {
    let mut command = Command::new("nvidia-smi");
    command.args([QUERY, "--format=csv,noheader,nounits"]).stderr(Stdio::null());
    let (_program, output) = Program::start(&mut command).ok()?;
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(std::io::read_to_string(output.take(MAX_ANSWER_BYTES))));
    receiver.recv_timeout(TIMEOUT).ok()?.ok()
}

/// A cell that the GPU cannot fill reads `[N/A]`.
fn gpu(row: &str) -> Option<Gpu> {
    let cells = row.split(',').map(str::trim).collect::<Vec<_>>();
    let [index, used, total, generation, lanes] = cells[..] else { return None };
    let index = index.parse().ok()?;
    let memory = used.parse().ok().zip(total.parse().ok());
    let link = generation.parse().ok().zip(lanes.parse().ok());
    Some(Gpu {
        index,
        memory: memory.map(|(used_mib, total_mib)| Memory { gpu: index, used_mib, total_mib }),
        link: link.and_then(|(generation, lanes)| Link::new(generation, lanes, "nvidia-smi")),
    })
}
