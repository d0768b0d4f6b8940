//! The log's levels, and the debug lines that explain what became of a request.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::management::failure;
use crate::support::*;

fn lines_about(tacho: &Tacho, id: &Value) -> Vec<Value> {
    let lines = tacho
        .log()
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect::<Vec<Value>>();
    lines.into_iter().filter(|line| line["id"] == *id).collect()
}

fn messages(lines: &[Value]) -> Vec<&str> {
    lines.iter().map(|line| line["message"].as_str().unwrap()).collect()
}

#[test]
fn debug_lines_explain_admission_routing_and_a_retry_and_hold_no_text() {
    let (upstream, mut tacho) = rig("vllm", "api_key_env = 'ENGINE_KEY'\n[log]\nlevel = 'trace'");
    let calls = AtomicU32::new(0);
    upstream.answer(move |wire| match calls.fetch_add(1, Ordering::Relaxed) {
        0 => refuse(wire, 500, "prompt-marker"),
        _ => hello(wire),
    });
    let client = tacho.client_of(
        json!({"name": "team", "limits": {"budgets": [{"tokens": 500, "per": "day"}]}}),
        json!({}),
    );
    let prompt = json!({"messages": [{"role": "user", "content": "prompt-marker"}]});
    let reply = client.post(CHAT, with(request(false), prompt));
    let receipt = client.get(&format!("/v1/receipts/{}", reply.id())).json();
    tacho.terminate();

    let lines = lines_about(&tacho, &receipt["id"]);
    assert_eq!(
        messages(&lines),
        [
            "admitted",
            "routed",
            "attempt failed",
            "retry decided",
            "backing off",
            "routed",
            "request"
        ]
    );
    assert_has(&lines[1], json!({"level": "debug", "upstream": "engine", "reason": "only"}));
    assert_has(&lines[3], json!({"trigger": "error", "retries": 1}));
    assert_eq!(lines[5]["reason"], "retry");
    let latency = &receipt["latency"];
    assert_has(
        &lines[6],
        json!({"queue_ms": latency["queue_ms"], "budget_wait_ms": latency["budget_wait_ms"]}),
    );
    assert!(!tacho.log().contains("marker"));
}

#[test]
fn each_module_can_have_a_level_and_a_reload_changes_it() {
    let (upstream, mut tacho) = rig("vllm", "");
    let mut ids = Vec::new();
    let levels = [
        ("info", &["request"][..]),
        ("warn, Proxy=DEBUG", &["routed"]),
        ("error,requests=info", &["request"]),
        ("off", &[]),
    ];
    for (level, _) in levels {
        let settings = format!("[log]\nlevel = '{level}'");
        assert_eq!(tacho.reload(&config(&upstream.url(), "vllm", &settings)).status, 200);
        ids.push(tacho.receipt(&tacho.chat(request(false)))["id"].clone());
    }
    tacho.terminate();
    for (id, (level, expected)) in ids.iter().zip(levels) {
        assert_eq!(messages(&lines_about(&tacho, id)), expected, "{level}");
    }
}

#[test]
fn the_variable_wins_over_the_file_and_a_wrong_level_is_named() {
    let upstream = Upstream::start();
    let config = config(&upstream.url(), "vllm", "[log]\nlevel = 'off'");
    let mut tacho =
        Tacho::with_config_and(&config, |command| _ = command.env("TACHO_LOG", "debug"));
    let receipt = tacho.receipt(&tacho.chat(request(false)));
    tacho.terminate();
    assert_eq!(messages(&lines_about(&tacho, &receipt["id"])), ["routed", "request"]);

    for (value, expected) in
        [("loud", "`loud` is not a level"), ("hyper=debug", "`hyper` is not a module")]
    {
        let mut check = command();
        let told = failure(
            check.args(["check", "--upstream", "http://127.0.0.1:9"]).env("TACHO_LOG", value),
        );
        assert!(told.contains(&format!("TACHO_LOG: {expected}")), "{told}");
    }
}

#[test]
fn a_reader_that_stalls_costs_lines_and_holds_up_neither_requests_nor_the_exit() {
    let upstream = Upstream::start();
    let (_unread, pipe) = std::io::pipe().unwrap();
    let config = config(&upstream.url(), "vllm", "[log]\nlevel = 'debug'");
    let mut tacho = Tacho::with_config_and(&config, move |command| {
        command.stderr(pipe.try_clone().unwrap());
    });
    let has_dropped_lines = (0..100).any(|_| {
        for _ in 0..100 {
            assert_eq!(tacho.chat(request(false)).status, 200);
        }
        tacho.metric("tacho_log_lines_dropped_total", &[]) > 0.0
    });
    assert!(has_dropped_lines);
    tacho.terminate();
}
