//! An engine that costs next to nothing, with replies in llama.cpp's shape.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const QUICK_TOKENS: usize = 8;
/// Long enough that the cost of the request itself, which other cases measure, hardly shows.
const PACED_TOKENS: usize = 400;
const PACE: Duration = Duration::from_millis(10);

const IDENTITY: &str = r#""created":1798189136,"id":"chatcmpl-FUwHjuyzd1LYGIVcUnmSLMCdIqUYwjZv","model":"smol","system_fingerprint":"b1-3c585b3""#;
const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

pub async fn start() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(serve(socket));
        }
    });
    Ok(address)
}

async fn serve(mut socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut request = Vec::with_capacity(4096);
    loop {
        read_request(&mut socket, &mut request).await?;
        // The options come after the prompt.
        let tail = &request[request.len().saturating_sub(200)..];
        let has = |option: &str| memmem::find(tail, option.as_bytes()).is_some();
        let running_count = has(r#""timings_per_token":true"#);
        if has(r#""paced":true"#) {
            stream_at_pace(&mut socket, running_count).await?;
        } else if has(r#""stream":true"#) {
            let tokens: String =
                (1..=QUICK_TOKENS).map(|count| token(count, running_count)).collect();
            socket
                .write_all([STREAM_HEAD, &tokens, &ending(QUICK_TOKENS)].concat().as_bytes())
                .await?;
        } else {
            let text = " token".repeat(QUICK_TOKENS);
            let choice = format!(
                r#"{{"finish_reason":"stop","index":0,"message":{{"role":"assistant","content":"{text}"}}}}"#
            );
            let body = format!(
                r#"{{"choices":[{choice}],{IDENTITY},"object":"chat.completion"{}}}"#,
                usage(QUICK_TOKENS)
            );
            let head = format!(
                "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n",
                body.len()
            );
            socket.write_all((head + &body).as_bytes()).await?;
        }
    }
}

async fn read_request(socket: &mut TcpStream, request: &mut Vec<u8>) -> io::Result<()> {
    request.clear();
    while crate::load::announced_end(request).is_none_or(|end| request.len() < end) {
        if socket.read_buf(request).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

async fn stream_at_pace(socket: &mut TcpStream, running_count: bool) -> io::Result<()> {
    socket.write_all(STREAM_HEAD.as_bytes()).await?;
    let mut beat = tokio::time::interval(PACE);
    for count in 1..=PACED_TOKENS {
        beat.tick().await;
        socket.write_all(token(count, running_count).as_bytes()).await?;
    }
    socket.write_all(ending(PACED_TOKENS).as_bytes()).await
}

fn token(count: usize, running_count: bool) -> String {
    let timings = format!(
        r#","timings":{{"cache_n":36,"prompt_n":1,"prompt_ms":17.109,"prompt_per_token_ms":17.109,"prompt_per_second":58.44876965339879,"predicted_n":{count},"predicted_ms":75.745,"predicted_per_token_ms":25.248333333333335,"predicted_per_second":39.60657469139877}}"#
    );
    chunk(
        r#"{"finish_reason":null,"index":0,"delta":{"content":" token"}}"#,
        if running_count { &timings } else { "" },
    )
}

fn ending(tokens: usize) -> String {
    let finish = chunk(r#"{"finish_reason":"stop","index":0,"delta":{}}"#, "");
    finish + &chunk("", &usage(tokens)) + "e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
}

fn usage(tokens: usize) -> String {
    format!(
        r#","usage":{{"completion_tokens":{tokens},"prompt_tokens":37,"prompt_tokens_details":{{"cached_tokens":36}}}}"#
    )
}

fn chunk(choice: &str, more: &str) -> String {
    let event = format!(
        "data: {{\"choices\":[{choice}],{IDENTITY},\"object\":\"chat.completion.chunk\"{more}}}\n\n"
    );
    format!("{:x}\r\n{event}\r\n", event.len())
}
