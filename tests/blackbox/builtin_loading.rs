//! Models of the built-in engine that are loaded on first use, and unloaded when idle.

use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

/// A copy of a tiny checkpoint, served as `chat`, whose load can be held up or spoilt.
struct Checkpoint {
    folder: tempfile::TempDir,
    config: Vec<u8>,
}

impl Checkpoint {
    fn new() -> Checkpoint {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("chat")).unwrap();
        for file in std::fs::read_dir(tiny("qwen3")).unwrap().map(Result::unwrap) {
            std::fs::copy(file.path(), folder.path().join("chat").join(file.file_name())).unwrap();
        }
        Checkpoint { folder, config: std::fs::read(tiny("qwen3/config.json")).unwrap() }
    }

    /// `settings` are more keys of the upstream, and then tables.
    fn serve(&self, settings: &str) -> Tacho {
        let model = self.folder.path().join("chat");
        let upstream = builtin_upstream("own", model.to_str().unwrap(), "unload_after = '1h'");
        Tacho::with_config(&(upstream + settings))
    }

    fn config_file(&self) -> PathBuf {
        self.folder.path().join("chat/config.json")
    }

    /// Makes its config a named pipe, so that one load waits for [`Checkpoint::write_config`], and a second for ever.
    fn hold_up(&self) {
        std::fs::remove_file(self.config_file()).unwrap();
        assert!(Command::new("mkfifo").arg(self.config_file()).status().unwrap().success());
    }

    fn write_config(&self) {
        std::fs::write(self.config_file(), &self.config).unwrap();
    }
}

fn brief(model: &str) -> Value {
    let messages = json!([{"role": "user", "content": "a b ".repeat(30)}]);
    json!({"model": model, "messages": messages, "max_tokens": 2, "ignore_eos": true})
}

#[test]
fn a_lone_model_is_loaded_at_the_start_and_each_of_several_by_its_first_request() {
    let lone = Tacho::with_flags(&["--model", &tiny("qwen2")]);
    assert_eq!(lone.upstream("builtin")["model_state"], "loaded");

    let (embedder, chat) = (tiny("families/bert"), tiny("qwen2"));
    let tacho = Tacho::with_flags(&["-m", &embedder, "-m", &chat, "--engine-threads", "1"]);
    assert!(tacho.banner.contains("built in: bert, loaded on first use"), "{}", tacho.banner);
    assert!(tacho.banner.contains(r#"-d '{"model":"qwen2","messages""#), "{}", tacho.banner);
    assert_has(
        &tacho.client.get("/v1/models").json(),
        json!({"data": [
            {"id": "bert", "context_window": 128, "capabilities": ["embeddings"]},
            {"id": "qwen2", "context_window": 1_024},
        ]}),
    );
    assert_eq!(tacho.admin.get("/readyz").status, 200);
    assert_eq!(tacho.client.get("/api/ps").json()["models"], json!([]));

    let [cold, warm] = [(); 2].map(|()| tacho.receipt(&tacho.chat(brief("qwen2"))));
    assert_has(&cold, json!({"outcome": "ok", "flags": ["cold_load"]}));
    assert!(cold["attempts"][0]["load_ms"].is_f64(), "{cold}");
    assert_eq!((&warm["flags"], warm["attempts"][0].get("load_ms")), (&json!([]), None));
    assert_eq!(tacho.metric("tacho_ttft_seconds_count", &[]), 1.0);

    assert_has(&tacho.client.get("/api/ps").json(), json!({"models": [{"name": "qwen2"}]}));
    for (upstream, state, gauge) in [("builtin", "unloaded", 0.0), ("builtin-2", "loaded", 1.0)] {
        assert_eq!(tacho.upstream(upstream)["model_state"], state);
        let label = format!("upstream=\"{upstream}\"");
        assert_eq!(tacho.metric("tacho_upstream_model_loaded", &[&label]), gauge);
    }
}

#[test]
fn a_model_that_would_load_later_is_checked_at_the_start() {
    let (chat, embedder) = (tiny("qwen2"), tiny("families/bert"));
    let same_name = [tiny("qwen2/model.gguf"), tiny("qwen3/model.gguf")];
    for (flags, cause) in [
        (vec!["-m", &chat, "-m", "./nowhere"], "is not a file or a folder"),
        (vec!["-m", env!("CARGO_BIN_EXE_tacho"), "--unload-after", "1m"], "not a GGUF file"),
        (vec!["-m", &chat, "-m", &embedder, "--context", "512"], "more than the 128 tokens"),
        (vec!["-m", &same_name[0], "-m", &same_name[1]], "would both be served as model"),
    ] {
        let data = tempfile::tempdir().unwrap();
        let mut serve = command();
        serve.args(["serve", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]);
        serve.arg("--data-dir").arg(data.path()).args(&flags);
        let told = error_of(serve);
        assert!(told.contains(cause), "{told}");
    }
    let mut alone = command();
    alone.args(["engine", "serve", "--listen", "127.0.0.1:0", "-m", &chat, "-m", &embedder]);
    assert!(error_of(alone).contains("runs one --model"));
}

#[test]
fn an_idle_model_is_unloaded_however_often_it_is_checked_and_its_lost_cache_is_explained() {
    let often = "[routing]\ncheck_interval = '50ms'\n[telemetry]\nscrape_interval = '50ms'";
    let tacho = Tacho::with_config(
        &(builtin_upstream("own", &tiny("qwen2"), "unload_after = '400ms'") + often),
    );
    assert_eq!(tacho.chat(brief("qwen2")).status, 200);
    eventually(|| {
        tacho.client.get("/v1/models");
        (tacho.upstream("own")["model_state"] == "unloaded").then_some(())
    });
    sleep_ms(300);
    assert_has(&tacho.upstream("own"), json!({"model_state": "unloaded", "state": "up"}));

    let again = tacho.receipt(&tacho.chat(brief("qwen2")));
    assert_has(&again, json!({"flags": ["cold_load"], "cache": {"cause": "engine_restarted"}}));
}

#[test]
fn waiting_requests_share_one_load_are_bounded_and_may_leave() {
    let checkpoint = Checkpoint::new();
    let tacho = checkpoint.serve("concurrency = 3\nqueue = 1\ntimeouts = { connect = '50ms' }");
    checkpoint.hold_up();
    let send = || tacho.client.send("POST", CHAT, brief("chat"));
    let leaving = send();
    tacho.wait_until_upstream("own", "model_state", "loading");
    drop(leaving);
    let left = tacho.nth_receipt(1);
    assert_has(&left, json!({"outcome": "cancelled", "tokens": {"input": null}}));

    let waiting = [(); 4].map(|()| send());
    tacho.wait_until_upstream("own", "queued", 1);
    tacho.chat(brief("chat")).assert_error(429, "queue_full");
    sleep_ms(200);
    checkpoint.write_config();

    let receipts = waiting.map(|call| tacho.receipt(&call.finish()));
    let cold = receipts.iter().filter(|receipt| receipt["flags"] == json!(["cold_load"]));
    assert_eq!(cold.clone().count(), 3, "{receipts:?}");
    for receipt in cold {
        let ms = |pointer| receipt.pointer(pointer).unwrap().as_f64().unwrap();
        assert!(ms("/attempts/0/load_ms") >= 200.0, "{receipt}");
        assert!(ms("/latency/ttft_ms") >= ms("/attempts/0/load_ms"), "{receipt}");
        let apart = ms("/attempts/0/load_ms") + ms("/attempts/0/ms");
        assert!(apart <= ms("/latency/total_ms") + 0.01, "{receipt}");
        let path = format!("/admin/v1/requests/{}/explanation", receipt["id"].as_str().unwrap());
        assert!(tacho.admin.get(&path).text().contains("for the model to load"));
    }
}

#[test]
fn a_load_that_outlasts_a_request_goes_on_for_the_next() {
    let checkpoint = Checkpoint::new();
    let tacho = checkpoint.serve("timeouts = { first_token = '1s' }");
    checkpoint.hold_up();
    tacho.chat(brief("chat")).assert_error(503, "model_not_loaded");
    let told = tacho.upstream("own")["last_error"].to_string();
    assert!(told.contains("did not load chat within 1s"), "{told}");
    assert_has(&tacho.upstream("own"), json!({"model_state": "loading", "state": "up"}));

    checkpoint.write_config();
    tacho.wait_until_upstream("own", "model_state", "loaded");
    assert_has(&tacho.receipt(&tacho.chat(brief("chat"))), json!({"outcome": "ok", "flags": []}));
}

#[test]
fn a_failed_load_names_its_cause_to_the_operator_lets_a_fallback_serve_and_is_tried_again_later() {
    let checkpoint = Checkpoint::new();
    let models = "[[models]]\nname = 'chat'\nupstreams = ['own']\n\
                  [[models]]\nname = 'spare'\nupstreams = ['other']\n\
                  [[models]]\nname = 'either'\nupstreams = ['own']\nfallbacks = ['spare']";
    let tacho = checkpoint.serve(&(builtin_upstream("other", &tiny("qwen2"), "") + models));
    std::fs::remove_file(checkpoint.config_file()).unwrap();

    for _ in 0..20 {
        let reply = tacho.chat(brief("chat"));
        let told = reply.assert_error(503, "model_not_loaded");
        assert!(!told.contains("config.json") && reply.header("retry-after").is_some(), "{told}");
    }
    assert!(tacho.upstream("own")["last_error"].to_string().contains("has no config.json"));
    // Each failure doubles the pause, so a seventh would come only after a minute.
    assert!((1..7).contains(&tacho.log().matches("chat cannot be loaded").count()));
    assert_has(
        &tacho.upstream("own"),
        json!({"state": "up", "model_state": "failed", "last_error": {"code": "model_not_loaded"}}),
    );
    let served = tacho.receipt(&tacho.chat(brief("either")));
    assert_has(&served, json!({"outcome": "ok", "served_model": "spare"}));

    checkpoint.write_config();
    eventually(|| (tacho.chat(brief("chat")).status == 200).then_some(()));
}

#[test]
fn counting_tokens_and_benchmarks_load_the_model_too() {
    let tacho = Tacho::with_flags(&["--model", &tiny("qwen2"), "--unload-after", "0s"]);
    let count = tacho.client.post("/v1/messages/count_tokens", brief("qwen2"));
    assert_eq!(count.header("x-tacho-count"), Some("exact"), "{}", count.text());
    tacho.wait_until_upstream("builtin", "model_state", "unloaded");
    let run = tacho.admin.post("/admin/v1/benchmarks", json!({"model": "qwen2", "max_tokens": 4}));
    assert_eq!(run.status, 201, "{}", run.text());
}

#[test]
fn reloads_keep_what_is_loaded_and_an_upgrade_loads_it_again() {
    let first = |engine| builtin_upstream("first", &tiny("qwen2"), engine);
    let second = builtin_upstream("second", &tiny("qwen3"), "");
    let tacho = Tacho::with_config(&first(""));
    assert_eq!(tacho.chat(brief("qwen2")).status, 200);

    assert_eq!(tacho.reload(&(first("unload_after = '1h'") + &second)).status, 200);
    assert_eq!(tacho.upstream("second")["model_state"], "unloaded");
    let kept = tacho.receipt(&tacho.chat(brief("qwen2")));
    assert_has(&kept, json!({"flags": [], "cache": {"cause": "hit"}}));

    assert_eq!(tacho.reload(&(first("unload_after = '0s'") + &second)).status, 200);
    tacho.wait_until_upstream("first", "model_state", "unloaded");

    let tacho = tacho.upgraded();
    let loaded = tacho.receipt(&tacho.chat(brief("qwen3")));
    assert_has(&loaded, json!({"outcome": "ok", "flags": ["cold_load"]}));

    assert_eq!(tacho.reload(&first("")).status, 200);
    assert_eq!(tacho.upstream("first")["model_state"], "loaded");
    eventually(|| {
        (tacho.metric("tacho_engine_kv_capacity_tokens", &["qwen3"]) == 0.0).then_some(())
    });
}

#[test]
fn a_name_on_the_hub_is_not_taken_for_a_path_beside_the_file() {
    let cache = tempfile::tempdir().unwrap();
    let repository = cache.path().join("models--owner--repo");
    for folder in ["refs", "snapshots/abc"] {
        std::fs::create_dir_all(repository.join(folder)).unwrap();
    }
    std::fs::write(repository.join("refs/main"), "abc").unwrap();
    std::fs::copy(tiny("qwen3/model.gguf"), repository.join("snapshots/abc/m-Q4_K_M.gguf"))
        .unwrap();

    let names = ["owner/repo:Q4_K_M", "hf.co/owner/repo:Q4_K_M"];
    let config = builtin_upstream("a", names[0], "") + &builtin_upstream("b", names[1], "");
    let path = cache.path().to_owned();
    let tacho = Tacho::with_config_and(&config, move |command| {
        command.env("HF_HUB_CACHE", &path).env("HF_HUB_OFFLINE", "1");
    });
    for name in names {
        assert_has(
            &tacho.receipt(&tacho.chat(brief(name))),
            json!({"outcome": "ok", "model": name}),
        );
    }
}
