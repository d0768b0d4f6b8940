//! The built-in engine's drafts, host tier and sessions, behind the gateway.

use crate::support::*;

fn in_process(settings: &str) -> String {
    format!(
        "kind = \"builtin\"\nmodel = {:?}\nengine = {{ threads = 1, {settings} }}",
        tiny("qwen2")
    )
}

fn serving(upstream: &str) -> Tacho {
    Tacho::with_config(&format!("[[upstreams]]\nname = \"own\"\n{upstream}"))
}

/// A greedy reply to a prompt of 200 tokens, which is another for each `first`.
fn complete(client: &Client, first: u32) -> Value {
    let prompt = (first..first + 200).collect::<Vec<_>>();
    let request = json!({"model": "qwen2", "prompt": prompt, "max_tokens": 7, "temperature": 0, "ignore_eos": true});
    client.post("/v1/completions", request).json()
}

fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn a_session_is_freed_for_its_own_tenant_alone() {
    let alone = EngineAlone::start(&["--model", &tiny("qwen2")]);
    let by_url = format!("url = \"http://{}\"", alone.client.address);
    let shared = in_process("kv_tokens = 2048") + "\nshare_cache = true";
    for (upstream, header) in [
        (in_process("kv_tokens = 2048"), "x-tacho-session"),
        (by_url, "x-claude-code-session-id"),
        (shared, "x-tacho-session"),
    ] {
        let tacho = serving(&upstream);
        let other = tacho.client.bearer(tacho.new_key("other")["key"].as_str().unwrap());
        let in_session = tacho.client.header(header, "run 7/β%41");
        let path = "/v1/sessions/run%207%2F%CE%B2%2541";
        let released = |client: &Client| client.delete(path).json()["released_tokens"].clone();
        assert_eq!([(); 2].map(|()| cached(&complete(&in_session, 0))), [0, 192], "{upstream}");
        complete(&tacho.client.header(header, "another"), 50);

        assert_eq!(released(&other.header("x-tacho-tenant", "default")), 0);
        assert_eq!(
            tacho.client.delete(path).json(),
            json!({"id": "run 7/β%41", "object": "session", "deleted": true, "released_tokens": 192}),
        );
        assert_eq!(released(&tacho.client), 0);
        assert_eq!([0, 50].map(|first| cached(&complete(&tacho.client, first))), [0, 192]);
        tacho.client.get(path).assert_error(405, "method_not_allowed");
        tacho.client.bearer("tacho_unknown").delete(path).assert_error(401, "invalid_api_key");
    }
}

#[test]
fn deleting_a_session_loads_no_model_and_tells_of_an_engine_that_is_gone() {
    let deleted = |tacho: &Tacho| tacho.client.delete("/v1/sessions/one").json()["deleted"].clone();
    let unloaded = serving(&in_process("unload_after = \"1h\""));
    assert_eq!(deleted(&unloaded), true);
    assert_eq!(unloaded.upstream("own")["model_state"], "unloaded");

    let mut alone = EngineAlone::start(&["--model", &tiny("qwen2")]);
    let in_session = alone.client.header("x-tacho-session", "a b");
    complete(&in_session, 0);
    assert_eq!(alone.client.delete("/v1/sessions/a%20b").json()["released_tokens"], 192);
    let tacho = serving(&format!("url = \"http://{}\"", alone.client.address));
    assert_eq!(deleted(&tacho), true);
    assert!(alone.terminate().success());
    assert_eq!([deleted(&tacho), deleted(&tacho)], [false, false]);
}

#[test]
fn only_so_many_sessions_are_deleted_at_once() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let tacho = serving(&format!("kind = \"builtin\"\nurl = \"http://{address}\""));
    let replies: Vec<_> = std::thread::scope(|scope| {
        let calls = [(); 20].map(|()| scope.spawn(|| tacho.client.delete("/v1/sessions/one")));
        calls.into_iter().map(|call| call.join().unwrap()).collect()
    });
    let (asked, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    assert_eq!((asked.len(), refused.len()), (16, 4));
    refused[0].assert_error(503, "overloaded");

    drop(silent);
    assert_eq!(tacho.client.delete("/v1/sessions/one").json()["deleted"], false);
}

#[test]
fn a_turn_comes_back_from_the_host_tier_and_is_the_same_with_a_draft_model() {
    let plain = serving(&in_process("kv_tokens = 4096, draft_tokens = 0"));
    let settings = format!(
        "kv_tokens = 256, host_cache = \"8MiB\", draft_model = {:?}",
        tiny("qwen2/model.gguf")
    );
    let tiered = serving(&in_process(&settings));
    assert!(tiered.banner.contains("; drafts with model"), "{}", tiered.banner);
    for (first, cached_tokens) in [(0, 0), (1, 0), (0, 192), (1, 192)] {
        let [expected, reply] = [&plain, &tiered].map(|tacho| complete(&tacho.client, first));
        assert_eq!((&reply["choices"], cached(&reply)), (&expected["choices"], cached_tokens));
    }
    assert!(tiered.metric("tacho_engine_host_cache_restored_bytes_total", &[]) > 0.0);
    assert!(tiered.metric("tacho_engine_drafter_seconds_total", &[]) > 0.0);
}

#[test]
fn a_draft_model_or_a_tier_that_cannot_serve_is_refused_at_the_start() {
    let refusal = |flags: &[&str]| {
        let mut command = command();
        command.args(["engine", "serve", "--listen", "127.0.0.1:0", "--model", &tiny("qwen2")]);
        let output = command.args(flags).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    for (flags, cause) in [
        (
            ["--draft-model", &tiny("llama3")],
            "llama3 cannot draft for qwen2, since their vocabularies differ",
        ),
        (["--host-cache", "1 kB"], "can hold no prefix"),
        (["--host-cache", "lots"], "expected a size, such as \"8GiB\""),
        #[cfg(target_os = "linux")]
        (["--host-cache", "900TiB"], "too little memory for a host_cache of 900.0 TiB"),
    ] {
        let refusal = refusal(&flags);
        assert!(refusal.contains(cause), "{refusal}");
    }
}
