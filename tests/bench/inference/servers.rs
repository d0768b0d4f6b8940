//! An engine on loopback, and a client that times its tokens.

use std::io::{BufRead, BufReader};
use std::num::NonZeroU16;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::load::Proxy;
use crate::process::{Process, free_address};
use crate::stage::Stage;
use crate::tacho::Tacho;

pub struct Server {
    pub process: Process,
    url: String,
    key: String,
    agent: ureq::Agent,
    _data: Option<TempDir>,
}

/// When the first and the last event of a reply came.
pub struct Span(pub Instant, pub Instant);

impl Server {
    /// With the engine in its process, and every request metered.
    pub fn gateway(
        stage: &Stage,
        model: &Path,
        threads: NonZeroU16,
        context: usize,
    ) -> anyhow::Result<Server> {
        let (folder, model) = (tempfile::tempdir()?, model.canonicalize()?);
        let tables = format!(
            "[[upstreams]]\nname = \"own\"\nkind = \"builtin\"\nmodel = {model:?}\n\
             engine = {{ device = \"cpu\", threads = {threads}, kv_tokens = {context}, draft_tokens = 0 }}\n\
             [[models]]\nname = \"own\"\nupstreams = [\"own\"]\nupstream_model = {:?}",
            model.file_stem().unwrap_or_default()
        );
        Ok(Server::of(Tacho::metering(stage, folder.path(), &tables)?.proxy, Some(folder)))
    }

    pub fn llama(stage: &Stage, command: &mut Command) -> anyhow::Result<Server> {
        let address = free_address()?;
        command.args(["--host", "127.0.0.1", "--port", &address.port().to_string()]);
        let process = stage.spawn(command.stdout(Stdio::null()).stderr(Stdio::null()))?;
        let mut server = Server::of(Proxy { address, key: "none".into(), process }, None);
        for _ in 0..1_200 {
            if server.agent.get(format!("{}/health", server.url)).call().is_ok() {
                return Ok(server);
            }
            ensure!(server.process.0.try_wait()?.is_none(), "{command:?} has ended");
            std::thread::sleep(Duration::from_millis(100));
        }
        bail!("{command:?} did not start")
    }

    fn of(Proxy { address, key, process }: Proxy, data: Option<TempDir>) -> Server {
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .timeout_global(Some(Duration::from_secs(900)));
        Server {
            process,
            url: format!("http://{address}"),
            key,
            agent: agent.build().new_agent(),
            _data: data,
        }
    }

    /// Streams exactly `tokens`, sampled as llama.cpp does by default.
    pub fn generate(&self, prompt: &[u32], tokens: usize) -> anyhow::Result<Span> {
        let request = json!({
            "model": "own", "stream_options": {"include_usage": true},
            "prompt": prompt, "max_tokens": tokens, "ignore_eos": true, "stream": true, "seed": 1,
            "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05,
        });
        let call = self.agent.post(format!("{}/v1/completions", self.url));
        let reply = call
            .header("authorization", format!("Bearer {}", self.key))
            .send(request.to_string())?;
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
}
