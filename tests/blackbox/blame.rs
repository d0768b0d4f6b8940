//! Each failure is put down to the right party: the client, the operator's account, or the engine.

use crate::support::*;

const OPENAI: &str = "kind = \"openai\"";

fn asking(number: usize) -> Value {
    json!({"model": "chat", "messages": [{"role": "user", "content": format!("Question {number}")}]})
}

#[test]
fn one_dead_account_in_a_pool_fails_no_request() {
    let refusals = [
        (401, json!({"message": "Incorrect API key provided"})),
        (402, json!({"message": "Insufficient Balance"})),
        (403, json!({"message": "Project lacks access"})),
        (404, json!({"message": "No such model"})),
        (429, json!({"message": "You exceeded your quota", "code": "insufficient_quota"})),
        (400, json!({"message": "Your credit balance is too low"})),
    ];
    for (status, error) in refusals {
        let ([dead, _live], tacho) =
            fleet([OPENAI; 2], "[routing]\nretries = 0\neject_for = \"1m\"");
        dead.answer(move |wire| wire.json(status, json!({"error": error})));
        for number in 0..30 {
            assert_eq!(tacho.chat(asking(number)).status, 200, "{status}");
        }
        assert_eq!(dead.posts().len(), 5, "{status}");
        let last_error = json!({"code": "upstream_account_error", "status": status});
        assert_has(&tacho.upstream("a"), json!({"state": "ejected", "last_error": last_error}));
    }
}

#[test]
fn an_account_s_error_is_told_to_the_operator_alone_and_each_attempt_is_logged() {
    let (upstream, tacho) = rig("openai", "api_key_env = \"ENGINE_KEY\"");
    let body =
        json!({"error": {"message": "org-marker may not use engine-key-marker"}}).to_string();
    upstream.answer(move |wire| wire.whole(401, "x-account: org-marker\r\n", &body));
    for (path, body) in [
        (CHAT, request(true)),
        (MESSAGES, with(request(false), json!({"max_tokens": 9}))),
        (RESPONSES, json!({"model": "chat", "input": "Hi"})),
    ] {
        let reply = tacho.client.post(path, body);
        assert_eq!(
            (reply.status, &reply.json()["error"]["code"]),
            (502, &json!("upstream_account_error"))
        );
        assert_eq!(
            (reply.header("x-should-retry"), reply.header("x-account")),
            (Some("false"), None)
        );
        assert!(!(reply.text() + &tacho.receipt(&reply).to_string()).contains("org-marker"));
        let last_error = tacho.upstream("engine")["last_error"].take();
        assert_eq!(last_error["request_id"], reply.id());
        assert!(
            last_error["message"].as_str().unwrap().contains("org-marker may not use [redacted]")
        );
        eventually(|| {
            let is_it = |line: &&str| line.contains("attempt failed") && line.contains(reply.id());
            tacho
                .log()
                .lines()
                .find(is_it)
                .map(|line| assert!(line.contains("engine") && line.contains("401")))
        });
    }
    assert!(!tacho.log().contains("org-marker"));
    assert!(!String::from_utf8_lossy(&tacho.stored_bytes()).contains("org-marker"));
}

#[test]
fn an_engine_s_500_to_bad_input_is_the_client_s_400() {
    let (upstream, tacho) = rig("llama.cpp", "[routing]\neject_after = 1");
    upstream.answer(|wire| {
        refuse(wire, 500, "image input is not supported - hint: provide the mmproj")
    });
    let reply = tacho.chat(request(false));
    assert!(reply.assert_error(400, "upstream_refused").contains("image input is not supported"));
    assert_eq!(upstream.posts().len(), 1);
    assert_has(&tacho.upstream("engine"), json!({"state": "up", "last_error": null}));
}

#[test]
fn a_cache_that_others_have_filled_is_no_long_prompt() {
    let ([full, _free], tacho) = fleet(["kind = \"llama.cpp\""; 2], "context_window = 8192");
    full.answer(|wire| refuse(wire, 500, "Context size has been exceeded."));
    assert!((0..6).all(|number| tacho.chat(asking(number)).status == 200));
    assert!(!full.posts().is_empty());
}

#[test]
fn an_upstream_that_never_counts_is_ejected() {
    let ([silent, _counting], tacho) = fleet(["", ""], "[routing]\neject_for = \"1m\"");
    silent.answer(|wire| wire.events([text("a"), finish()]).done());
    assert_eq!((0..30).filter(|&number| tacho.chat(asking(number)).status != 200).count(), 5);
}

#[test]
fn a_long_prompt_is_told_in_each_client_s_words_whether_relayed_or_translated() {
    for protocols in ["[\"chat\"]", "[\"chat\", \"messages\", \"responses\"]"] {
        let (upstream, tacho) = rig("llama.cpp", &format!("protocols = {protocols}"));
        upstream.answer(|wire| {
            refuse(wire, 400, "request (9 tokens) exceeds the available context size")
        });
        let message = tacho.client.post(MESSAGES, with(request(false), json!({"max_tokens": 9})));
        assert!(
            message.json()["error"]["message"].as_str().unwrap().starts_with("prompt is too long")
        );
        let response = tacho.client.post(RESPONSES, json!({"model": "chat", "input": "Hi"}));
        response.assert_error(400, "context_length_exceeded");
    }
}

#[test]
fn an_interrupted_reply_is_a_failure() {
    let (upstream, tacho) = rig("compatible", "[routing]\nretries = 0\neject_after = 0");
    for reason in ["abort", "server_interrupted", "insufficient_system_resource", "network_error"] {
        let ending = json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]});
        upstream
            .answer(move |wire| wire.events([text("The fir"), ending.clone(), usage(5, 2)]).done());
        let reply = tacho.chat(request(false));
        assert!(reply.assert_error(502, "upstream_error").contains(reason));
        assert_eq!(tacho.receipt(&reply)["outcome"], "failed");
    }
}

#[test]
fn a_reply_from_a_fallback_names_its_model() {
    let (own, other) = (Upstream::start(), Upstream::start());
    let tacho = Tacho::with_config(&format!(
        "{}[[upstreams]]\nname = \"b\"\nurl = \"{}\"\n[[models]]\nname = \"large\"\nupstreams = [\"b\"]",
        fleet_config([own.url()], [""], "fallbacks = [\"large\"]"),
        other.url()
    ));
    assert_eq!(tacho.chat(request(false)).header("x-tacho-served-model"), None);
    own.answer(|wire| refuse(wire, 500, "CUDA out of memory"));
    assert_eq!(tacho.chat(request(false)).header("x-tacho-served-model"), Some("large"));
    assert!(
        tacho.upstream("a")["last_error"]["message"].as_str().unwrap().contains("out of memory")
    );
}

#[test]
fn a_wording_is_blamed_on_the_client_only_where_it_is_sure_to_be() {
    let cases = [
        ("openrouter", 404, "No allowed providers are available for the selected model.", 404),
        ("compatible", 500, "CUDA error: out of memory while executing the model", 502),
    ];
    for (kind, status, message, told) in cases {
        let (upstream, tacho) = rig(kind, "[routing]\nretries = 0");
        upstream.answer(move |wire| refuse(wire, status, message));
        assert_eq!(tacho.chat(request(true)).status, told);
        assert_eq!(tacho.upstream("engine")["last_error"].is_null(), told == 404);
    }
}
