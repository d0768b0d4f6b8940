//! An engine on loopback, and a client that times its tokens.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

pub struct Server {
    child: Child,
    url: String,
    agent: ureq::Agent,
}

/// When the first and the last event of a reply came.
pub struct Span(pub Instant, pub Instant);

impl Server {
    /// `address` gives the flags that make it listen on a port.
    pub fn start(
        mut command: Command,
        address: impl Fn(u16) -> Vec<String>,
    ) -> anyhow::Result<Server> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let child = command.args(address(port)).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .timeout_global(Some(Duration::from_secs(900)));
        let (url, agent) = (format!("http://127.0.0.1:{port}"), agent.build().new_agent());
        let mut server =
            Server { child: child.with_context(|| format!("cannot run {command:?}"))?, url, agent };
        for _ in 0..1_200 {
            if server.agent.get(format!("{}/health", server.url)).call().is_ok() {
                return Ok(server);
            }
            ensure!(server.child.try_wait()?.is_none(), "{command:?} has ended");
            std::thread::sleep(Duration::from_millis(100));
        }
        bail!("{command:?} did not start")
    }

    /// Streams exactly `tokens`, sampled as llama.cpp does by default.
    pub fn generate(&self, prompt: &[u32], tokens: usize) -> anyhow::Result<Span> {
        let request = json!({
            "prompt": prompt, "max_tokens": tokens, "ignore_eos": true, "stream": true, "seed": 1,
            "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05,
        });
        let reply =
            self.agent.post(format!("{}/v1/completions", self.url)).send(request.to_string())?;
        let (mut times, mut last) = (Vec::new(), String::new());
        for line in BufReader::new(reply.into_body().into_reader()).lines() {
            if let Some(event) = line?.strip_prefix("data: ").filter(|event| event.starts_with('{'))
            {
                times.push(Instant::now());
                last = event.into();
            }
        }
        let counted = serde_json::from_str::<Value>(&last)?["usage"]["completion_tokens"].take();
        ensure!(
            counted == tokens,
            "{tokens} tokens were asked for, and the reply ended with {last}"
        );
        Ok(Span(times[0], times[times.len() - 1]))
    }

    /// The most that it has had resident.
    pub fn peak_mebibytes(&self) -> anyhow::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let kibibytes =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
        Ok(kibibytes.context("this benchmark needs Linux")?.parse::<f64>()? / 1024.0)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
