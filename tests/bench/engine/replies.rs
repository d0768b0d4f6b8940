//! The engine's bytes, in llama.cpp's shape.

use crate::script::{Fault, Script};

const IDENTITY: &str = r#""created":1798189136,"id":"chatcmpl-FUwHjuyzd1LYGIVcUnmSLMCdIqUYwjZv","model":"smol","system_fingerprint":"b1-3c585b3""#;
pub const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

pub struct Replies {
    pub script: Script,
    route: Route,
    has_running_count: bool,
}

#[derive(PartialEq)]
enum Route {
    Chat,
    Completions,
    Embeddings,
}

impl Replies {
    pub fn new(request: &[u8], script: Script, has_running_count: bool) -> Replies {
        let route = match request {
            _ if request.starts_with(b"POST /v1/completions") => Route::Completions,
            _ if request.starts_with(b"POST /v1/embeddings") => Route::Embeddings,
            _ => Route::Chat,
        };
        Replies { script, route, has_running_count }
    }

    pub fn whole(&self) -> String {
        let (text, usage) = (" token".repeat(self.script.tokens as usize), self.usage());
        if self.route == Route::Embeddings {
            let usage = format!(r#"{{"prompt_tokens":{}}}"#, self.script.input_tokens());
            return format!(r#"{{"data":[{{"index":0,"embedding":[0.5]}}],"usage":{usage}}}"#);
        }
        let choice = format!(
            r#"{{"finish_reason":"stop","index":0,"message":{{"role":"assistant","content":"{text}"}}}}"#
        );
        format!(r#"{{"choices":[{choice}],{IDENTITY},"object":"chat.completion"{usage}}}"#)
    }

    pub fn stream(&self) -> String {
        let tokens = (1..=self.script.tokens).map(|count| self.token(count)).collect::<String>();
        [STREAM_HEAD, &tokens, &self.ending()].concat()
    }

    pub fn token(&self, count: u32) -> String {
        let choice = match self.route {
            Route::Completions => r#"{"finish_reason":null,"index":0,"text":" token"}"#,
            _ => r#"{"finish_reason":null,"index":0,"delta":{"content":" token"}}"#,
        };
        if !self.has_running_count {
            return chunk(choice, "");
        }
        let cached = self.script.input_tokens() - 1;
        let timings = format!(
            r#","timings":{{"cache_n":{cached},"prompt_n":1,"prompt_ms":17.109,"prompt_per_token_ms":17.109,"prompt_per_second":58.44876965339879,"predicted_n":{count},"predicted_ms":75.745,"predicted_per_token_ms":25.248333333333335,"predicted_per_second":39.60657469139877}}"#
        );
        chunk(choice, &timings)
    }

    pub fn ending(&self) -> String {
        if matches!(self.script.fault, Fault::Cut | Fault::Stall) {
            return String::new();
        }
        let finish = match self.route {
            Route::Completions => r#"{"finish_reason":"stop","index":0,"text":""}"#,
            _ => r#"{"finish_reason":"stop","index":0,"delta":{}}"#,
        };
        chunk(finish, "") + &chunk("", &self.usage()) + "e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
    }

    fn usage(&self) -> String {
        let (input, tokens) = (self.script.input_tokens(), self.script.tokens);
        let output = match self.script.fault {
            Fault::NoUsage => return String::new(),
            Fault::BadUsage => format!("\"{tokens}\""),
            _ => tokens.to_string(),
        };
        let (cached, total) = (input - 1, input + tokens);
        format!(
            r#","usage":{{"completion_tokens":{output},"prompt_tokens":{input},"total_tokens":{total},"prompt_tokens_details":{{"cached_tokens":{cached}}}}}"#
        )
    }
}

/// For the proxies' checks and questions, and for exports by OTLP.
pub fn to_other(request: &[u8]) -> String {
    let path = request.split(|&byte| byte == b' ').nth(1).unwrap_or_default();
    match path {
        b"/v1/models" => {
            document(200, r#"{"object":"list","data":[{"id":"plain","object":"model"}]}"#)
        }
        b"/health" | b"/v1/traces" | b"/v1/metrics" => document(200, ""),
        _ => document(404, "{}"),
    }
}

pub fn document(status: u16, body: &str) -> String {
    let length = body.len();
    format!(
        "HTTP/1.1 {status} OK\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n{body}"
    )
}

fn chunk(choice: &str, more: &str) -> String {
    let event = format!(
        "data: {{\"choices\":[{choice}],{IDENTITY},\"object\":\"chat.completion.chunk\"{more}}}\n\n"
    );
    format!("{:x}\r\n{event}\r\n", event.len())
}
