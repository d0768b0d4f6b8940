//! Clients that each keep one connection busy, and check every reply.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

/// Paced streams start over this long, so that their events do not come in step.
const STAGGER: Duration = Duration::from_millis(200);

const GIVE_UP_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Load {
    pub model: &'static str,
    pub clients: u32,
    pub stream: bool,
    pub prompt_bytes: usize,
    /// Whether tokens come one by one as from a real engine, and not all at once.
    pub paced: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub requests: u64,
    pub events: u64,
}

impl Load {
    pub async fn run(
        self,
        address: SocketAddr,
        key: &str,
        length: Duration,
    ) -> anyhow::Result<Tally> {
        let request: Arc<str> = self.request(key).into();
        let until = Instant::now() + length;
        let mut clients = JoinSet::new();
        for number in 0..self.clients {
            let delay = if self.paced {
                STAGGER.mul_f64(fastrand::Rng::with_seed(number.into()).f64())
            } else {
                Duration::ZERO
            };
            clients.spawn(tokio::time::timeout(
                length + GIVE_UP_AFTER,
                keep_busy(address, request.clone(), delay, until),
            ));
        }
        let mut total = Tally::default();
        while let Some(tally) = clients.join_next().await {
            let tally = tally?.context("a reply never ended")??;
            total = Tally {
                requests: total.requests + tally.requests,
                events: total.events + tally.events,
            };
        }
        Ok(total)
    }

    pub fn request(self, key: &str) -> String {
        let line =
            r#"Explain why `let total = items.len() * 2;` prints \"42\" here, step by step.\n"#;
        let prompt = line.repeat(self.prompt_bytes.div_ceil(line.len()));
        let Load { model, stream, paced, .. } = self;
        let body = format!(
            r#"{{"model":"{model}","messages":[{{"role":"user","content":"{prompt}"}}],"stream":{stream},"paced":{paced}}}"#
        );
        format!(
            "POST /v1/chat/completions HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer {key}\r\n\
             content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
    }
}

async fn keep_busy(
    address: SocketAddr,
    request: Arc<str>,
    delay: Duration,
    until: Instant,
) -> anyhow::Result<Tally> {
    tokio::time::sleep(delay).await;
    let mut socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let (mut tally, mut reply) = (Tally::default(), Vec::with_capacity(4096));
    while Instant::now() < until {
        exchange(&mut socket, &request, &mut reply).await?;
        tally.requests += 1;
        tally.events += memmem::find_iter(&reply, br#""content":" token""#).count() as u64;
    }
    Ok(tally)
}

/// Sends one request, and reads all of its reply, which must be a success.
pub async fn exchange(
    socket: &mut TcpStream,
    request: &str,
    reply: &mut Vec<u8>,
) -> anyhow::Result<()> {
    socket.write_all(request.as_bytes()).await?;
    reply.clear();
    while !reply.ends_with(b"\r\n0\r\n\r\n") && announced_end(reply) != Some(reply.len()) {
        ensure!(socket.read_buf(reply).await? > 0, "the proxy closed the connection");
    }
    let is_complete = memmem::rfind(reply, br#""finish_reason":"stop""#).is_some();
    ensure!(
        reply.starts_with(b"HTTP/1.1 200") && is_complete,
        "{}",
        String::from_utf8_lossy(reply)
    );
    Ok(())
}

/// Where an HTTP message that has a `content-length` ends.
pub fn announced_end(message: &[u8]) -> Option<usize> {
    let head_length = memmem::find(message, b"\r\n\r\n")? + 4;
    let mut headers = std::str::from_utf8(&message[..head_length])
        .ok()?
        .lines()
        .filter_map(|line| line.split_once(": "));
    let (_, length) = headers.find(|(name, _)| name.eq_ignore_ascii_case("content-length"))?;
    Some(head_length + length.parse::<usize>().ok()?)
}
