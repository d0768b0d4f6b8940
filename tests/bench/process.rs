//! A program under measurement, and what Linux says of it.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::process::Child;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process, setrlimit};

/// It is stopped when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn cpu_time(&self) -> anyhow::Result<Duration> {
        cpu_time(self.0.id())
    }

    pub fn resident_mebibytes(&self) -> anyhow::Result<f64> {
        self.mebibytes("VmRSS:")
    }

    /// The most that it has had resident.
    pub fn peak_mebibytes(&self) -> anyhow::Result<f64> {
        self.mebibytes("VmHWM:")
    }

    fn mebibytes(&self, label: &str) -> anyhow::Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kibibytes =
            status.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
        Ok(kibibytes.context("the process has ended")?.parse::<f64>()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

/// User and system time of all a process's threads, and of its workers.
pub fn cpu_time(id: u32) -> anyhow::Result<Duration> {
    let mut ticks = 0;
    for process in fs::read_dir("/proc").context("this benchmark needs Linux")?.flatten() {
        let Ok(stat) = fs::read_to_string(process.path().join("stat")) else { continue };
        let Some((_, after_name)) = stat.rsplit_once(") ") else { continue };
        let fields: Vec<&str> = after_name.split(' ').collect();
        let own = id.to_string();
        // proc_pid_stat(5), counting from the state: the parent is at 1, the two times at 11 and 12.
        if process.file_name() == *own || fields[1] == own {
            ticks += fields[11].parse::<u32>()? + fields[12].parse::<u32>()?;
        }
    }
    Ok(Duration::from_millis(10) * ticks)
}

pub fn free_address() -> std::io::Result<SocketAddr> {
    TcpListener::bind("127.0.0.1:0")?.local_addr()
}

pub fn allow_many_open_files() -> std::io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

pub fn open_files_allowed() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
