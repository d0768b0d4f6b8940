//! The choice among a model's upstreams, their health, and draining them.

use crate::support::*;

fn conversation(number: usize, turns: usize) -> Value {
    let mut messages = vec![json!({"role": "system", "content": "Be brief. ".repeat(300)})];
    for turn in 0..turns {
        messages.extend((turn > 0).then(|| json!({"role": "assistant", "content": "Hello"})));
        messages.push(json!({"role": "user", "content": format!("Question {turn} of {number}")}));
    }
    json!({"model": "chat", "messages": messages})
}

fn only_attempt(tacho: &Tacho, body: Value) -> String {
    attempts(tacho, &tacho.chat(body)).join(", ")
}

#[test]
fn conversations_spread_and_then_stay_even_through_a_reload() {
    let (_upstreams, tacho) = fleet(["", "", ""], "");
    let homes =
        (0..6).map(|number| only_attempt(&tacho, conversation(number, 1))).collect::<Vec<_>>();
    assert_eq!(homes, ["a", "b", "c", "a", "b", "c"].map(|name| format!("{name} least_loaded")));
    for turns in 2..5 {
        for number in [4, 0, 5, 1, 3, 2] {
            let expected = homes[number].replace("least_loaded", "affinity");
            assert_eq!(only_attempt(&tacho, conversation(number, turns)), expected);
        }
        assert_eq!(tacho.admin.post("/admin/v1/reload", "").status, 200);
    }
}

#[test]
fn a_conversation_leaves_a_home_that_stays_full_and_settles_where_it_went() {
    let ([a, _b], tacho) = fleet(["concurrency = 1", "concurrency = 1"], "");
    assert_eq!(only_attempt(&tacho, conversation(0, 1)), "a least_loaded");
    let gate = Gate::before_output(&a);
    let long = tacho.client.send("POST", CHAT, conversation(0, 2));
    a.wait_for_posts(2);
    let moved = tacho.chat(conversation(0, 3));
    assert_eq!(attempts(&tacho, &moved), ["b spill"]);
    assert!(tacho.receipt(&moved)["latency"]["queue_ms"].as_f64() > Some(500.0));
    drop(gate);
    long.finish();
    assert_eq!(only_attempt(&tacho, conversation(0, 4)), "b affinity");
}

#[test]
fn the_other_policies_pay_no_heed_to_conversations() {
    for policy in ["least_loaded", "weighted"] {
        for setting in [format!("policy = {policy:?}"), format!("[routing]\npolicy = {policy:?}")] {
            let (_upstreams, tacho) = fleet(["", ""], &setting);
            let went = [1, 2, 3].map(|turns| only_attempt(&tacho, conversation(0, turns)));
            assert_eq!(went, ["a", "b", "a"].map(|name| format!("{name} {policy}")));
        }
    }
}

#[test]
fn a_context_that_is_too_small_is_skipped_or_else_left_on_overflow() {
    let upstreams = [100, 100, 900].map(|context| {
        Upstream::on_with(reserved_port().0, |upstream| {
            let list = json!({"data": [{"id": "chat", "max_model_len": context}]});
            upstream.answer_gets(move |_, wire| wire.json(200, &list));
        })
    });
    let tacho =
        Tacho::with_config(&fleet_config(upstreams.each_ref().map(Upstream::url), [""; 3], ""));
    let overflows = [
        json!({"error": {"code": 400, "type": "exceed_context_size_error", "message": "Too long"}}),
        json!({"error": {"message": "This model's maximum context length is 100 tokens."}}),
    ];
    let overflow = overflows[0].clone();
    upstreams[0].answer(move |wire| wire.json(400, &overflow));
    assert_eq!(
        only_attempt(&tacho, request(true)),
        "a least_loaded upstream_refused, c context_overflow"
    );
    assert_eq!(only_attempt(&tacho, conversation(0, 1)), "c context_fit");

    let overflow = overflows[1].clone();
    upstreams[2].answer(move |wire| wire.json(400, &overflow));
    let reply = tacho.chat(conversation(1, 1));
    assert_eq!((reply.status, &reply.json()), (400, &overflows[1]));
    assert_eq!(attempts(&tacho, &reply), ["c context_fit upstream_refused"]);
}

#[test]
fn checks_take_an_upstream_out_and_bring_it_back() {
    let ([a, b], tacho) = fleet(["kind = \"vllm\"", ""], "[routing]\ncheck_interval = \"50ms\"");
    a.answer_gets(|received, wire| {
        wire.json(if received.target == "/health" { 503 } else { 200 }, "{}")
    });
    tacho.wait_until_upstream("a", "state", "down");
    assert!(tacho.upstream("a")["cause"].as_str().unwrap().contains("answered 503"));
    assert_eq!(tacho.metric("tacho_upstream_state", &["\"a\"", "\"down\""]), 1.0);
    assert_eq!([(); 2].map(|()| only_attempt(&tacho, request(true))), ["b only_available"; 2]);

    drop(b);
    tacho.wait_until_upstream("b", "state", "down");
    let reply = tacho.chat(request(true));
    let told = reply.assert_error(503, "no_upstream_available");
    assert!(told.contains("Every upstream") && told.contains("'b' cannot be reached"), "{told}");
    assert_eq!((reply.header("retry-after"), a.posts().len()), (Some("1"), 0));

    a.answer_gets(|_, wire| wire.json(200, "{}"));
    eventually(|| (tacho.chat(request(true)).status == 200).then_some(()));
}

#[test]
fn with_every_upstream_down_even_the_first_request_gets_503_and_the_next_finds_one_back() {
    let [(first, a), (_second, b)] = [(); 2].map(|()| reserved_port());
    let urls = [a, b].map(|address| format!("http://{address}"));
    let tacho = Tacho::with_config(&fleet_config(urls, ["health_check = false"; 2], ""));
    let reply = tacho.chat(request(false));
    reply.assert_error(503, "no_upstream_available");
    assert_eq!(
        attempts(&tacho, &reply),
        ["a least_loaded upstream_unreachable", "b failover upstream_unreachable"]
    );
    let _back = Upstream::on(first, None);
    eventually(|| (tacho.chat(request(false)).status == 200).then_some(()));
}

#[test]
fn failures_in_a_row_eject_an_upstream_for_a_time() {
    let ([a, _b], tacho) = fleet(["", ""], "[routing]\neject_after = 2\neject_for = \"2s\"");
    a.answer(|wire| wire.json(500, json!({"error": {"message": "prompt-marker"}})));
    assert!((0..8).all(|_| tacho.chat(request(true)).has_done()));
    assert_eq!((a.posts().len(), &tacho.upstream("a")["state"]), (2, &json!("ejected")));
    a.answer(hello);
    tacho.wait_until_upstream("a", "state", "up");
    assert!((0..2).all(|_| tacho.chat(request(true)).has_done()));
    assert_eq!(a.posts().len(), 3);
    assert!(
        tacho.log().contains("upstream 'a' is ejected") && !tacho.log().contains("prompt-marker")
    );
}

#[test]
fn a_drain_lets_requests_finish_and_lasts_through_a_restart() {
    let ([a, _b], mut tacho) = fleet(["", ""], "");
    let gate = Gate::within_output(&a);
    let mut running = tacho.client.send("POST", CHAT, request(true));
    running.read_until("Hel");
    let drained = tacho.admin.post("/admin/v1/upstreams/a/drain", "").json();
    assert_has(
        &drained,
        json!({"name": "a", "state": "drained", "in_flight": 1, "models": ["chat"]}),
    );
    drop(gate);
    assert!(running.finish().has_done());

    tacho.restart_with("");
    assert_eq!([(); 2].map(|()| only_attempt(&tacho, request(true))), ["b only_available"; 2]);
    assert!(tacho.cli(&["upstreams", "drain", "b"]).output().unwrap().status.success());
    assert!(
        tacho
            .chat(request(true))
            .assert_error(503, "no_upstream_available")
            .contains("'b' is drained")
    );
    assert!(tacho.cli(&["upstreams", "resume", "a"]).output().unwrap().status.success());
    assert_eq!(only_attempt(&tacho, request(true)), "a only_available");

    let table = String::from_utf8(tacho.cli(&["upstreams"]).output().unwrap().stdout).unwrap();
    assert!(
        table.lines().any(|line| line.starts_with("b ") && line.contains("drained")),
        "{table}"
    );
    assert_eq!(tacho.every("upstreams?limit=1").len(), 2);
    let actions = tacho
        .every("audit?target=a")
        .iter()
        .map(|entry| entry["action"].clone())
        .collect::<Vec<_>>();
    assert_eq!(actions, ["upstream.resume", "upstream.drain"]);
    tacho.admin.post("/admin/v1/upstreams/c/drain", "").assert_error(404, "not_found");
}
