//! Real engines' replies, replayed.

use std::collections::BTreeSet;

use crate::support::*;

struct Recording {
    path: &'static str,
    request: Value,
    status: u16,
    headers: String,
    body: String,
}

impl Recording {
    fn load(name: &str) -> Recording {
        let read = |suffix| {
            std::fs::read_to_string(repository(&format!("tests/recordings/{name}.{suffix}")))
                .unwrap()
        };
        let (request, response) = (read("request.json"), read("response.http"));
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        let is_framing = |line: &&str| {
            ["content-length", "transfer-encoding"]
                .iter()
                .any(|name| line.to_lowercase().starts_with(name))
        };
        Recording {
            path: ["/v1/completions", "/v1/messages", "/v1/responses"]
                .into_iter()
                .find(|path| name.contains(&path["/v1".len()..]))
                .unwrap_or(CHAT),
            request: with(serde_json::from_str(&request).unwrap(), json!({"model": "chat"})),
            status: head[9..12].parse().unwrap(),
            headers: head
                .lines()
                .skip(1)
                .filter(|line| !is_framing(line))
                .map(|line| format!("{line}\r\n"))
                .collect(),
            body: body.into(),
        }
    }

    fn play_on(&self, upstream: &Upstream) {
        let (status, headers, body) = (self.status, self.headers.clone(), self.body.clone());
        upstream.answer(move |wire| wire.head(status, &headers).chunk(&body).end());
    }
}

/// Each recording's input, cached and output tokens, their source, and the method of its speed.
fn expectations() -> Vec<(&'static str, Value)> {
    let ok = |input: u64, cached: Option<u64>, output: u64, source: &str, method: &str| json!({"outcome": "ok", "tokens": {"input": input, "cached_input": cached, "output": output, "source": source}, "speed": {"method": method}});
    let llama = |output| ok(37, Some(36), output, "usage", "timings");
    let ollama = |input, output| ok(input, None, output, "usage", "usage_wall");
    let one_token = ok(37, Some(36), 1, "usage", "usage_wall");
    let drafted = json!({"engine": {"draft_tokens": 36, "draft_accepted": 36}});
    vec![
        ("llama.cpp-b9222/chat-blocking", llama(8)),
        ("llama.cpp-b9222/chat-logprobs-blocking", llama(3)),
        ("llama.cpp-b9222/chat-logprobs-stream", llama(3)),
        // The undercount that makes Tacho stream such calls.
        ("llama.cpp-b9222/chat-n2-blocking", llama(3)),
        ("llama.cpp-b9222/chat-n2-stream", llama(6)),
        ("llama.cpp-b9222/chat-one-token", one_token.clone()),
        ("llama.cpp-b9222/chat-stream-timings-only", ok(37, Some(36), 8, "timings", "timings")),
        (
            "llama.cpp-b9222/chat-stream-timings-per-token",
            ok(37, Some(36), 4, "timings", "timings"),
        ),
        ("llama.cpp-b9222/chat-stream-usage", llama(8)),
        ("llama.cpp-b9222/completions-stream", ok(3, Some(2), 3, "usage", "timings")),
        ("llama.cpp-b9222/messages-blocking", ok(37, Some(36), 4, "usage", "usage_wall")),
        ("llama.cpp-b9222/messages-stream", ok(37, Some(36), 4, "usage", "usage_wall")),
        ("llama.cpp-b9222/responses-stream", ok(37, Some(36), 4, "usage", "usage_wall")),
        ("ollama-0.24/messages-stream", ollama(16, 4)),
        ("llama.cpp-1.0/chat-blocking", ok(37, Some(0), 8, "usage", "timings")),
        ("llama.cpp-1.0/chat-n2-blocking", llama(6)),
        ("llama.cpp-1.0/chat-one-token", one_token),
        ("llama.cpp-1.0/chat-stream-usage", llama(8)),
        (
            "llama.cpp-1.0/completions-speculative",
            with(ok(71, Some(0), 40, "usage", "timings"), drafted),
        ),
        ("ollama-0.24/chat-blocking", ollama(16, 8)),
        ("ollama-0.24/chat-max-completion-tokens-ignored", ollama(16, 7)),
        (
            "ollama-0.24/chat-stream-no-usage",
            json!({"outcome": "rejected", "tokens": {"output": 5, "source": "estimated"}}),
        ),
        ("ollama-0.24/chat-stream-usage", ollama(16, 8)),
        ("ollama-0.24/completions-stream", ollama(12, 3)),
        (
            "ollama-0.24/unknown-model",
            json!({"outcome": "failed", "status": 502, "error": {"upstream_status": 404}}),
        ),
    ]
}

#[test]
fn every_recording_has_an_expectation() {
    let folders = std::fs::read_dir(repository("tests/recordings")).unwrap().flatten();
    let files =
        folders.filter_map(|folder| std::fs::read_dir(folder.path()).ok()).flatten().flatten();
    let paths = files.map(|file| file.path().to_string_lossy().into_owned());
    let names = paths.filter_map(|path| {
        Some(path.strip_suffix(".response.http")?.rsplit_once("recordings/")?.1.to_owned())
    });
    assert_eq!(
        names.collect::<BTreeSet<_>>(),
        expectations().into_iter().map(|(name, _)| name.into()).collect()
    );
}

#[test]
fn every_recording_reaches_the_client_unchanged_and_is_counted_rightly() {
    for kind in ["llama.cpp", "ollama", "compatible"] {
        let (upstream, tacho) = rig(kind, "\nprotocols = [\"chat\", \"messages\", \"responses\"]");
        for (name, expected) in expectations()
            .into_iter()
            .filter(|(name, _)| kind == "compatible" || name.starts_with(kind))
        {
            let recording = Recording::load(name);
            recording.play_on(&upstream);
            let reply = tacho.client.post(recording.path, &recording.request);
            assert_has(&tacho.receipt(&reply), expected.clone());
            assert_eq!(reply.header("access-control-allow-origin"), None);
            if expected["outcome"] == "rejected" {
                reply.assert_error_event();
            } else if expected["status"] == 502 {
                reply.assert_error(502, "upstream_account_error");
            } else if (kind, recording.path) != ("compatible", "/v1/completions") {
                assert_eq!(
                    (reply.status, reply.text()),
                    (recording.status, recording.body),
                    "{kind} {name}"
                );
            }
        }
    }
}

#[test]
fn a_recorded_stream_is_put_together_into_the_recorded_blocking_reply() {
    let pairs = [
        ("llama.cpp", "llama.cpp-b9222/chat-stream-usage", "llama.cpp-b9222/chat-blocking"),
        ("llama.cpp", "llama.cpp-b9222/chat-n2-stream", "llama.cpp-b9222/chat-n2-blocking"),
        (
            "compatible",
            "llama.cpp-b9222/chat-logprobs-stream",
            "llama.cpp-b9222/chat-logprobs-blocking",
        ),
        ("llama.cpp", "llama.cpp-1.0/chat-stream-usage", "llama.cpp-1.0/chat-blocking"),
        ("ollama", "ollama-0.24/chat-stream-usage", "ollama-0.24/chat-blocking"),
    ];
    for (kind, stream, blocking) in pairs {
        let (upstream, tacho) = rig(kind, "");
        Recording::load(stream).play_on(&upstream);
        let Recording { request, body, .. } = Recording::load(blocking);
        let mut expected: Value = serde_json::from_str(&body).unwrap();
        match blocking {
            "llama.cpp-b9222/chat-n2-blocking" => {
                expected["usage"] = with(
                    expected["usage"].take(),
                    json!({"completion_tokens": 6, "total_tokens": 43}),
                );
            }
            // It was recorded first, with a cold cache.
            "llama.cpp-1.0/chat-blocking" => {
                expected["usage"]["prompt_tokens_details"]["cached_tokens"] = 36.into()
            }
            _ => {}
        }
        assert_eq!(
            apart_from_the_occasion(tacho.chat(request).json()),
            apart_from_the_occasion(expected),
            "{stream}"
        );
    }
}

/// Blanks the values that differ between two runs, and keeps their names.
fn apart_from_the_occasion(mut reply: Value) -> Value {
    for name in ["id", "created"] {
        assert!(!reply[name].take().is_null());
    }
    if let Some(timings) = reply.get_mut("timings").and_then(Value::as_object_mut) {
        timings.values_mut().for_each(|value| *value = Value::Null);
    }
    reply
}
