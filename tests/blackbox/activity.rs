//! What an operator sees of running and refused requests.

use crate::support::*;

#[test]
fn running_requests_are_listed_and_can_be_stopped() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| wire.event(text("a")).stall());
    let mut streaming =
        tacho.client.header("x-tacho-user", "ann").send("POST", CHAT, request(true));
    streaming.head();
    let blocking = tacho.client.send("POST", CHAT, request(false));
    upstream.wait_for_posts(2);

    let running = tacho.every("active?limit=1");
    assert_has(
        &running.clone().into(),
        json!([{"stream": true, "end_user": "ann", "upstream": "engine"}, {"stream": false}]),
    );
    assert!(tacho.every("active?tenant=other").is_empty());
    let paths = running
        .iter()
        .map(|request| format!("/admin/v1/active/{}", request["id"].as_str().unwrap()));
    paths.for_each(|path| assert_eq!(tacho.admin.delete(&path).status, 204));

    let (streaming, blocking) = (streaming.finish(), blocking.finish());
    assert_eq!(streaming.assert_error_event()["code"], "stopped_by_operator");
    blocking.assert_error(409, "stopped_by_operator");
    assert_eq!(blocking.header("x-should-retry"), Some("false"));
    upstream.wait_for_hang_ups(2);
    assert_has(
        &tacho.receipt(&streaming),
        json!({"outcome": "cancelled", "tokens": {"output": 1}}),
    );
    assert_has(
        &tacho.every("audit?limit=9")[0],
        json!({"action": "request.stop", "target": blocking.id()}),
    );
    assert!(tacho.every("active?limit=9").is_empty());
    tacho.admin.delete("/admin/v1/active/req_none").assert_error(404, "not_found");
}

#[test]
fn the_latest_refusals_are_kept_with_their_reasons() {
    let (_upstream, tacho) = rig("compatible", "");
    let key = tacho.new_key("acme");
    tacho.admin.patch(
        &format!("/admin/v1/keys/{}", key["id"].as_str().unwrap()),
        json!({"disabled": true}),
    );
    let refused = tacho.client.bearer(key["key"].as_str().unwrap()).post(CHAT, request(false));
    tacho.client.bearer("wrong-marker").get("/v1/path-marker");

    let listed = Value::from(tacho.every("refusals?limit=1"));
    let disabled = json!({"id": refused.id(), "key_id": key["id"], "route": CHAT, "status": 401, "message": "The API key is disabled."});
    assert_has(&listed, json!([{"tenant": null, "code": "not_found"}, disabled]));
    assert!(!listed.to_string().contains("marker"));
    assert_eq!(tacho.every("refusals?tenant=acme").len(), 1);

    (0..1_000).for_each(|_| assert_eq!(tacho.chat("{").status, 400));
    assert_eq!(
        (tacho.every("refusals?limit=300").len(), tacho.every("refusals?tenant=acme").len()),
        (1_000, 0)
    );
}
