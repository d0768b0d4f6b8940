//! How several models of the built-in engine share the machine's memory.
//!
//! A cache takes memory only as it is used, so a large `kv_tokens` makes memory short without using any.

use bytesize::ByteSize;

use crate::builtin::MODEL;
use crate::support::*;

const EMBEDDINGS: &str = "/v1/embeddings";

/// The setting that gives a model's cache this share of the free memory, by what the engine says of a larger one.
fn cache_of(model: &str, share: f64) -> String {
    const TOO_MANY: u32 = 4_000_000_000;
    let mut serve = command();
    serve.args(["engine", "serve", "--listen", "127.0.0.1:0", "--model", model, "--kv-tokens"]);
    serve.arg(TOO_MANY.to_string());
    let told = error_of(serve);
    let bytes = |before, after| {
        let figure = told.split_once(before).unwrap().1.split_once(after).unwrap().0;
        figure.parse::<ByteSize>().unwrap().0 as f64
    };
    let per_token = bytes("keys and values ", ",") / f64::from(TOO_MANY);
    format!("kv_tokens = {}", (share * bytes(", but ", " is free") / per_token) as u64)
}

/// An upstream, and a model on it, that both have this name.
fn named(name: &str, model: &str, engine: &str) -> String {
    builtin_upstream(name, model, engine)
        + &format!("[[models]]\nname = '{name}'\nupstreams = ['{name}']\n")
}

fn input(model: &str) -> Value {
    json!({"model": model, "input": "a b"})
}

#[test]
fn the_least_recently_used_model_gives_up_its_memory() {
    let embedder = tiny("families/bert");
    let cache = cache_of(&embedder, 0.4);
    let config = ["a", "b", "c"].map(|name| named(name, &embedder, &cache)).concat();
    let tacho = Tacho::with_config(&(config + &named("huge", &embedder, "kv_tokens = 4000000000")));
    assert!(tacho.log().contains("would not fit now"), "{}", tacho.log());

    for model in ["a", "b", "a", "c"] {
        assert_eq!(tacho.client.post(EMBEDDINGS, input(model)).status, 200);
    }
    let states = ["a", "b", "c"].map(|name| tacho.upstream(name)["model_state"].take());
    assert_eq!(states, ["loaded", "unloaded", "loaded"]);

    tacho.client.post(EMBEDDINGS, input("huge")).assert_error(503, "model_not_loaded");
    let told = tacho.upstream("huge")["last_error"].to_string();
    assert!(told.contains("too little memory"), "{told}");
}

#[test]
fn a_busy_model_keeps_its_memory_until_its_requests_end() {
    let embedder = tiny("families/bert");
    let tacho = Tacho::with_config(
        &[
            named("chat", MODEL, &cache_of(MODEL, 0.6)),
            named("large", &embedder, &cache_of(&embedder, 0.6)),
            named("small", &embedder, ""),
        ]
        .concat(),
    );
    let endless = json!({"stream": true, "ignore_eos": true, "max_tokens": 8_000});
    let mut stream = tacho.client.send("POST", CHAT, with(request(true), endless));
    stream.read_until("content");

    let leaving = tacho.client.send("POST", EMBEDDINGS, input("large"));
    tacho.wait_until_upstream("large", "model_state", "loading");
    drop(leaving);
    tacho.wait_until_upstream("large", "model_state", "unloaded");

    let waiting = tacho.client.send("POST", EMBEDDINGS, input("large"));
    tacho.wait_until_upstream("large", "model_state", "loading");
    assert_eq!(tacho.client.post(EMBEDDINGS, input("small")).status, 200, "it fits beside `chat`");
    assert_has(&tacho.upstream("chat"), json!({"model_state": "loaded", "in_flight": 1}));
    assert_eq!(tacho.upstream("large")["model_state"], "loading");

    drop(stream);
    assert_has(&tacho.receipt(&waiting.finish()), json!({"outcome": "ok", "flags": ["cold_load"]}));
    assert_eq!(tacho.upstream("chat")["model_state"], "unloaded");
}

#[test]
fn an_unloaded_model_leaves_no_memory_and_no_threads_behind() {
    let tacho = Tacho::with_flags(&["-m", MODEL, "--engine-threads", "2", "--unload-after", "0s"]);
    let engine_threads = || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", tacho.pid().as_raw_nonzero()));
        let names = threads
            .unwrap()
            .filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("comm")).ok());
        names
            .filter(|name| ["engine", "kernels", "model"].iter().any(|own| name.starts_with(own)))
            .count()
    };
    let before = tacho.resident_mebibytes();
    for _ in 0..2 {
        let endless = json!({"model": MODEL, "ignore_eos": true, "max_tokens": 8_000});
        let mut stream = tacho.client.send("POST", CHAT, with(request(true), endless));
        stream.read_until("content");
        assert!(tacho.resident_mebibytes() > before + 130 && engine_threads() >= 2);
        drop(stream);

        tacho.wait_until_upstream("builtin", "model_state", "unloaded");
        eventually(|| (engine_threads() == 0).then_some(()));
        // The pages of the program that have run since count too.
        let after = tacho.resident_mebibytes();
        assert!(after < before + 30, "{before} MiB before, and {after} after");
    }
}
