//! What every proxy of one run is given alike.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::engine::Engine;
use crate::process::Process;

pub struct Stage {
    pub engine: Engine,
    pub threads: u16,
    pub rounds: u8,
    pub turn: Duration,
    proxy_cores: Option<CpuSet>,
}

impl Stage {
    pub fn new(engine: Engine, threads: u16, rounds: u8, turn: Duration) -> Stage {
        Stage { engine, threads, rounds, turn, proxy_cores: None }
    }

    /// The clients and the engine keep to one core, and each proxy, with all its threads, to others.
    pub fn pinned(self) -> anyhow::Result<Stage> {
        let allowed = sched_getaffinity(None)?;
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect::<Vec<_>>();
        let threads = usize::from(self.threads);
        ensure!(cores.len() > threads, "{threads} threads and the clients need more cores");
        let set_of = |cores: &[usize]| {
            let mut set = CpuSet::new();
            for &core in cores.iter() {
                set.set(core);
            }
            set
        };
        sched_setaffinity(None, &set_of(&cores[..1]))?;
        Ok(Stage { proxy_cores: Some(set_of(&cores[cores.len() - threads..])), ..self })
    }

    pub fn spawn(&self, command: &mut Command) -> anyhow::Result<Process> {
        let own = sched_getaffinity(None)?;
        // A child has the cores of the thread that starts it.
        sched_setaffinity(None, self.proxy_cores.as_ref().unwrap_or(&own))?;
        let child = command.spawn();
        sched_setaffinity(None, &own)?;
        Ok(Process(child.with_context(|| format!("cannot run {:?}", command.get_program()))?))
    }
}
