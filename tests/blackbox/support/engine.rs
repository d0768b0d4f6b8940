//! `tacho engine serve`, on a port of its own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{Client, command, eventually};

pub struct EngineAlone {
    pub client: Client,
    child: Child,
}

impl EngineAlone {
    pub fn start(flags: &[&str]) -> EngineAlone {
        EngineAlone::start_as(command(), flags)
    }

    pub fn start_as(mut command: Command, flags: &[&str]) -> EngineAlone {
        command.args(["engine", "serve", "--listen", "127.0.0.1:0", "--threads", "2"]).args(flags);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let told = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .expect("it did not start")
            .unwrap();
        let address = told.rsplit_once("http://").unwrap().1.trim_end_matches("/v1");
        EngineAlone { client: Client::new(address.parse().unwrap()), child }
    }

    pub fn terminate(&mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        eventually(|| self.child.try_wait().unwrap())
    }
}

impl Drop for EngineAlone {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
