//! Finding out what an upstream is and which models it has.

use crate::support::*;

fn listing(upstream: &Upstream, models: Value) {
    upstream.answer_gets(move |received, wire| match received.target.as_str() {
        "/v1/models" => wire.json(200, json!({"data": models})),
        _ => wire.whole(404, "", ""),
    });
}

fn model_names(tacho: &Tacho) -> Vec<Value> {
    tacho.client.get("/v1/models").json()["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|model| model["id"].clone())
        .collect()
}

#[test]
fn each_engine_is_recognised() {
    let upstream = Upstream::start();
    let detected = || {
        let banner = Tacho::with_config(&config(&upstream.url(), "auto", "")).banner.clone();
        banner.split_once("/v1 (").unwrap().1.split_once(')').unwrap().0.to_owned()
    };
    let owners = [
        ("llamacpp", "llama.cpp"),
        ("vllm", "vllm"),
        ("sglang", "sglang"),
        ("library", "ollama"),
        ("acme", "compatible"),
    ];
    for (owner, kind) in owners {
        listing(&upstream, json!([{"id": "smol", "owned_by": owner}]));
        assert_eq!(detected(), kind);
    }
    upstream.answer_gets(|_, wire| wire.whole(503, "server: llama.cpp\r\n", "{}"));
    assert_eq!(detected(), "llama.cpp", "it is still loading its model");
    upstream.answer_gets(|received, wire| {
        wire.json(200, json!({"data": null, "version": received.target.strip_prefix("/api/")}))
    });
    assert_eq!(detected(), "ollama", "it has no models yet");
    upstream.answer_gets(|_, wire| wire.whole(404, "", "<html></html>"));
    assert_eq!(detected(), "compatible");
}

#[test]
fn an_upstream_that_is_down_at_start_is_picked_up_when_it_comes() {
    let (socket, address) = reserved_port();
    let url = format!("http://{address}");
    let (listed, configured) =
        (Tacho::with_flags(&["--upstream", &url]), Tacho::with_config(&config(&url, "auto", "")));
    assert!(listed.banner.contains("cannot be reached"), "{}", listed.banner);
    assert_eq!(listed.client.get("/readyz").status, 200);
    assert!(
        listed
            .chat(request(false))
            .assert_error(502, "upstream_unreachable")
            .contains("No models are known yet")
    );

    let upstream = Upstream::on_with(socket, |upstream| {
        listing(upstream, json!([{"id": "chat", "owned_by": "llamacpp"}]))
    });
    for tacho in [listed, configured] {
        assert_eq!(tacho.chat(request(false)).status, 200);
        assert_eq!(upstream.last_post().json()["timings_per_token"], true);
    }
}

#[test]
fn listed_models_are_served_and_equal_names_are_pooled() {
    let (a, b) = (Upstream::start(), Upstream::start());
    listing(
        &a,
        json!([{"id": "chat", "max_model_len": 4096}, {"id": "org/only-a", "max_model_len": 8192}, {"id": "bad\nname"}, 7]),
    );
    listing(&b, json!([{"id": "chat", "max_model_len": 2048}, {"id": "tagged:latest"}]));
    let tacho = Tacho::with_flags(&[
        "--upstream",
        &a.url(),
        "--upstream",
        &b.url(),
        "--upstream-key-env",
        "ENGINE_KEY",
    ]);
    assert_eq!(model_names(&tacho), ["chat", "org/only-a", "tagged:latest"]);
    assert_has(
        &tacho.client.get("/v1/models/chat").json(),
        json!({"id": "chat", "object": "model", "context_window": 2048}),
    );
    for path in ["/v1/models/org/only-a", "/v1/models/org%2Fonly-a"] {
        assert_eq!(tacho.client.get(path).json()["id"], "org/only-a");
    }
    tacho.client.get("/v1/models/nope").assert_error(404, "model_not_found");

    (0..4)
        .for_each(|_| assert_eq!(tacho.receipt(&tacho.chat(request(false)))["cost"], json!(null)));
    assert_eq!((a.posts().len(), b.posts().len()), (2, 2));
    assert_eq!(b.last_post().header("authorization"), Some("Bearer engine-key-marker"));
    assert_eq!(tacho.chat(with(request(false), json!({"model": "tagged"}))).status, 200);

    listing(&b, json!([{"id": "new"}]));
    eventually(|| {
        (tacho.chat(with(request(false), json!({"model": "new"}))).status == 200).then_some(())
    });
    assert_eq!(model_names(&tacho), ["chat", "new", "org/only-a"]);
}

#[test]
fn the_list_of_models_does_not_wait_for_an_upstream_that_hangs() {
    let (a, b) = (Upstream::start(), Upstream::start());
    listing(&a, json!([{"id": "of-a"}]));
    listing(&b, json!([{"id": "of-b"}]));
    let tacho = Tacho::with_flags(&["--upstream", &a.url(), "--upstream", &b.url()]);
    listing(&a, json!([{"id": "new"}]));
    b.answer_gets(|_, wire| wire.stall());
    sleep_ms(1_100);
    let asked = std::time::Instant::now();
    assert_eq!(model_names(&tacho), ["new", "of-b"]);
    // The call to the upstream itself is given five seconds.
    assert!(asked.elapsed().as_millis() < 4_900);
}

#[test]
fn configured_models_hide_the_upstream_s_own() {
    let (_upstream, tacho) = rig("auto", "");
    assert_eq!(model_names(&tacho), ["chat"]);
    let (_upstream, tacho) = rig("auto", "discover_models = true");
    assert_eq!(model_names(&tacho), ["chat", "smol"]);
}

#[test]
fn an_upstream_that_will_not_say_what_it_is_holds_requests_only_until_it_has_been_asked() {
    let upstream = Upstream::start();
    upstream.answer_gets(|_, wire| wire.stall());
    let tacho =
        Tacho::with_config(&config(&upstream.url(), "auto", "timeouts = { queue = \"300ms\" }"));
    let queue_ms = || tacho.receipt(&tacho.chat(request(false)))["latency"]["queue_ms"].take();
    assert_between(&queue_ms(), 300.0, 2_000.0);

    upstream.answer_gets(|_, wire| wire.whole(503, "", ""));
    eventually(|| (queue_ms() == 0.0).then_some(()));
    listing(&upstream, json!([{"id": "smol", "owned_by": "llamacpp"}]));
    eventually(|| {
        (queue_ms() == 0.0 && upstream.last_post().json()["timings_per_token"] == true)
            .then_some(())
    });
}

#[test]
fn a_refusal_does_not_overturn_what_was_detected() {
    let upstream = Upstream::start();
    listing(&upstream, json!([{"id": "chat", "owned_by": "llamacpp"}]));
    let tacho = Tacho::with_flags(&["--upstream", &upstream.url()]);
    upstream.answer_gets(|_, wire| wire.whole(403, "", ""));
    eventually(|| {
        tacho.client.get("/v1/models/other").text().contains("answered 403").then_some(())
    });
    assert_eq!(tacho.chat(request(false)).status, 200);
    assert_eq!(upstream.last_post().json()["timings_per_token"], true);
}

#[test]
fn every_page_of_a_list_of_models_is_read() {
    let upstream = Upstream::on_with(reserved_port().0, |upstream| {
        upstream.answer_gets(|received, wire| {
            let (id, has_more) =
                if received.target.ends_with("after_id=a") { ("b", false) } else { ("a", true) };
            wire.json(200, json!({"data": [{"id": id}], "has_more": has_more, "last_id": id}));
        })
    });
    let tacho = Tacho::with_flags(&["--upstream", &upstream.url()]);
    assert_has(&tacho.client.get("/v1/models").json(), json!({"data": [{"id": "a"}, {"id": "b"}]}));
}

#[test]
fn text_embeddings_inference_is_known_by_its_info() {
    let upstream = Upstream::on_with(reserved_port().0, |upstream| {
        upstream.answer_gets(|received, wire| match &*received.target {
            "/info" => wire.json(200, json!({"model_id": "bge", "model_type": {"embedding": {}}, "max_input_length": 512})),
            "/health" => wire.whole(200, "", ""),
            _ => wire.whole(404, "", ""),
        })
    });
    let tacho = Tacho::with_flags(&["--upstream", &upstream.url()]);
    assert_has(
        &tacho.client.get("/v1/models").json(),
        json!({"data": [{"id": "bge", "context_window": 512}]}),
    );
    assert_eq!(tacho.every("upstreams?")[0]["kind"], "tei");
}

#[test]
fn sglang_is_asked_whether_it_is_ready_and_only_an_old_one_for_its_health() {
    for (ready, health, state) in [(503, 200, "down"), (404, 503, "down"), (200, 503, "up")] {
        let (upstream, tacho) = rig("sglang", "[routing]\ncheck_interval = \"1s\"");
        let checks = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
        let counter = checks.clone();
        upstream.answer_gets(move |received, wire| match &*received.target {
            "/ready" => {
                counter.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
                wire.json(ready, "{}")
            }
            "/health" => wire.json(health, "{}"),
            _ => wire.json(200, "{}"),
        });
        eventually(|| (checks.load(std::sync::atomic::Ordering::SeqCst) >= 3).then_some(()));
        assert_eq!(tacho.upstream("engine")["state"], state);
    }
}
