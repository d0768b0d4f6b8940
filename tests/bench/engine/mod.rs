//! An engine that costs next to nothing, does what each request's script says, and logs what it sent.

mod replies;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memchr::memmem;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use self::replies::{Replies, STREAM_HEAD, document};
use crate::script::{Fault, Script};

#[derive(Clone)]
pub struct Engine {
    pub address: SocketAddr,
    log: Arc<Mutex<HashMap<u32, Sent>>>,
}

/// The latest answer to one script.
#[derive(Clone, Copy, Default)]
pub struct Sent {
    pub tokens: u32,
    /// Just before the first token and the last were written.
    pub span: Option<(Instant, Instant)>,
}

impl Engine {
    pub async fn start() -> io::Result<Engine> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let listener = socket.listen(4096)?;
        let engine = Engine { address: listener.local_addr()?, log: Arc::default() };
        let serving = engine.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serving.clone().serve(socket));
            }
        });
        Ok(engine)
    }

    pub fn take_from_log(&self, number: u32) -> Option<Sent> {
        self.log.lock().remove(&number)
    }

    async fn serve(self, mut socket: TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let mut request = Vec::with_capacity(4096);
        loop {
            read_request(&mut socket, &mut request).await?;
            let Some(script) = Script::find_in(&request) else {
                socket.write_all(replies::to_other(&request).as_bytes()).await?;
                continue;
            };
            // The options come after the prompt.
            let tail = &request[request.len().saturating_sub(600)..];
            let has = |option: &str| memmem::rfind(tail, option.as_bytes()).is_some();
            let replies = Replies::new(&request, script, has(r#""timings_per_token":true"#));
            let is_stream = has(r#""stream":true"#);
            if script.gap_ms > 0 {
                request = Vec::new();
            }
            self.answer(&mut socket, &replies, is_stream).await?;
            match script.fault {
                Fault::Cut | Fault::SilentClose => return Ok(()),
                Fault::Stall => return socket.read_u8().await.map(drop),
                _ => {}
            }
        }
    }

    async fn answer(
        &self,
        socket: &mut TcpStream,
        replies: &Replies,
        is_stream: bool,
    ) -> io::Result<()> {
        let Script { number, tokens, first_ms, gap_ms, fault } = replies.script;
        let is_first = number == 0 || self.log.lock().insert(number, Sent::default()).is_none();
        if fault == Fault::Refusal || (fault == Fault::ErrorOnce && is_first) {
            let status = if fault == Fault::Refusal { 400 } else { 500 };
            let error = document(status, r#"{"error":{"message":"as the script says"}}"#);
            return socket.write_all(error.as_bytes()).await;
        }
        if !is_stream || gap_ms == 0 {
            let reply = if is_stream { replies.stream() } else { document(200, &replies.whole()) };
            if gap_ms > 0 {
                tokio::time::sleep(replies.script.length()).await;
            }
            self.note(number, tokens);
            return write(socket, &reply, fault).await;
        }
        socket.write_all(STREAM_HEAD.as_bytes()).await?;
        let milliseconds = |ms: u32| Duration::from_millis(ms.into());
        let first = tokio::time::Instant::now() + milliseconds(first_ms);
        let mut beat = tokio::time::interval_at(first, milliseconds(gap_ms));
        for count in 1..=tokens {
            let token = replies.token(count);
            beat.tick().await;
            self.note(number, count);
            write(socket, &token, fault).await?;
        }
        write(socket, &replies.ending(), fault).await
    }

    fn note(&self, number: u32, tokens: u32) {
        if let Some(sent) = self.log.lock().get_mut(&number) {
            let now = Instant::now();
            *sent = Sent { tokens, span: Some((sent.span.map_or(now, |span| span.0), now)) };
        }
    }
}

async fn write(socket: &mut TcpStream, text: &str, fault: Fault) -> io::Result<()> {
    if fault != Fault::Shreds {
        return socket.write_all(text.as_bytes()).await;
    }
    for shred in text.as_bytes().chunks(61) {
        socket.write_all(shred).await?;
        tokio::task::yield_now().await;
    }
    Ok(())
}

async fn read_request(socket: &mut TcpStream, request: &mut Vec<u8>) -> io::Result<()> {
    request.clear();
    let is_bare = |request: &[u8]| !request.starts_with(b"POST") && request.ends_with(b"\r\n\r\n");
    while !crate::wire::is_whole(request) && !is_bare(request) {
        request.reserve(4096);
        if socket.read_buf(request).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}
