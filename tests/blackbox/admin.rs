//! The admin API, and who may read a receipt.

use crate::support::*;

#[test]
fn the_admin_listener_needs_its_own_token() {
    let (_upstream, tacho) = rig("compatible", "");
    for client in
        [Client::new(tacho.admin.address), tacho.admin.bearer(&tacho.key), tacho.admin.bearer("")]
    {
        for path in ["/admin/v1/requests", "/metrics", "/metrics/cache"] {
            client.get(path).assert_error(401, "invalid_admin_token");
        }
        client
            .post("/admin/v1/keys", json!({"tenant": "default"}))
            .assert_error(401, "invalid_admin_token");
    }
    tacho.admin.get("/admin/v1/nothing").assert_error(404, "not_found");
    tacho.admin.post("/metrics", "").assert_error(405, "method_not_allowed");
}

#[test]
fn a_new_key_works_at_once_and_after_a_restart_and_sees_only_its_own_receipts() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let key = tacho.new_key("acme");
    let secret = key["key"].as_str().unwrap();
    let reply = tacho.client.bearer(secret).post(CHAT, request(false));
    let path = format!("/v1/receipts/{}", reply.id());
    let receipt = tacho.client.bearer(secret).get(&path).json();
    assert_has(&receipt, json!({"tenant": "acme", "key_id": key["id"]}));
    tacho.client.get(&path).assert_error(404, "not_found");
    tacho.client.get("/v1/receipts/%ff'").assert_error(404, "not_found");

    tacho.terminate();
    let tacho = tacho.another();
    assert_eq!(tacho.client.bearer(secret).get(&path).json(), receipt);
    assert_eq!(tacho.admin.get(&format!("/admin/v1/requests/{}", reply.id())).json(), receipt);
}

#[test]
fn bad_admin_input_is_told_its_cause() {
    let (_upstream, tacho) = rig("compatible", "");
    let posts = [
        ("tenants", r#"{"name":"default"}"#, 409, "already_exists", "'name'"),
        ("tenants", r#"{"name":""}"#, 400, "invalid_value", "name: expected up to 256 characters"),
        ("tenants", r#"{"name":7}"#, 400, "invalid_value", "name"),
        ("tenants", r#"{"nmae":"a"}"#, 400, "invalid_value", "nmae"),
        ("tenants", r#"{"name":"#, 400, "invalid_json", "line 1"),
        ("tenants", r#"["a"]"#, 400, "invalid_json", "object"),
        ("keys", r#"{"tenant":"nobody"}"#, 404, "not_found", "'tenant'"),
    ];
    for (path, body, status, code, cause) in posts {
        let message =
            tacho.admin.post(&format!("/admin/v1/{path}"), body).assert_error(status, code);
        assert!(message.contains(cause), "{message}");
    }
    for query in [
        "limit=0",
        "limit=x",
        "after=x",
        "outcome=good",
        "from=yesterday",
        "tennant=a",
        "min_ttft_ms=fast",
    ] {
        let message = tacho
            .admin
            .get(&format!("/admin/v1/requests?{query}"))
            .assert_error(400, "invalid_value");
        assert!(message.contains(query.split('=').next().unwrap()), "{message}");
    }
}

#[test]
fn receipts_are_listed_newest_first_by_every_filter() {
    let (upstream, tacho) = rig("compatible", "");
    let key = tacho.new_key("o'hara");
    let plain = tacho.chat(request(false));
    upstream.answer(|wire| hello(wire.pause(600)));
    let slow = tacho
        .client
        .bearer(key["key"].as_str().unwrap())
        .post(CHAT, with(request(true), json!({"user": "ann"})));
    upstream.answer(|wire| wire.whole(500, "", ""));
    let failed = tacho.chat(request(false));

    let last_start = tacho.receipt(&failed)["started_at"].as_str().unwrap().to_owned();
    let cases = [
        ("model=chat&upstream=engine&from=2020-01-01".to_owned(), vec![&failed, &slow, &plain]),
        ("tenant=o'hara".into(), vec![&slow]),
        (format!("key_id={}", key["id"].as_str().unwrap()), vec![&slow]),
        ("end_user=ann".into(), vec![&slow]),
        ("min_ttft_ms=600".into(), vec![&slow]),
        ("outcome=failed".into(), vec![&failed]),
        ("outcome=ok&tenant=default".into(), vec![&plain]),
        (format!("from={last_start}"), vec![&failed]),
        (format!("to={last_start}&limit=1"), vec![&slow]),
        ("model=other".into(), vec![]),
        ("upstream=x'%20OR%20'1'='1".into(), vec![]),
    ];
    for (query, expected) in cases {
        let expected: Value = expected.iter().map(|reply| json!({"id": reply.id()})).collect();
        assert_has(
            &tacho.admin.get(&format!("/admin/v1/requests?{query}")).json()["data"],
            expected,
        );
    }
}

#[test]
fn attribution_comes_from_headers_or_the_body_and_is_bounded() {
    let named = "[attribution]\nuser_headers = [\"x-user\"]\nsession_headers = [\"x-chat\"]\ntag_headers = [\"x-team\"]";
    let (_upstream, tacho) = rig("compatible", named);
    let receipt_from = |client: &Client| {
        tacho.receipt(&client.post(CHAT, with(request(false), json!({"user": "body\n\"ü"}))))
    };
    assert_has(
        &receipt_from(&tacho.client),
        json!({"end_user": "body\n\"ü", "session": null, "tags": {}, "flags": []}),
    );

    let client =
        tacho.client.header("x-user", "named").header("x-chat", "c1").header("x-team", "red");
    assert_has(
        &receipt_from(&client),
        json!({"end_user": "named", "session": "c1", "tags": {"x-team": "red"}}),
    );

    let client = client
        .header("x-tacho-user", "own")
        .header("x-tacho-session", "s1")
        .header("x-tacho-tags", "a=b, c=d=e,,bare");
    assert_has(
        &receipt_from(&client),
        json!({"end_user": "own", "session": "s1", "tags": {"a": "b", "c": "d=e", "bare": ""}}),
    );

    let many: Vec<_> = (0..100).map(|n| format!("t{n}=v")).collect();
    let receipt = receipt_from(
        &tacho
            .client
            .header("x-tacho-user", &"日".repeat(1_000))
            .header("x-tacho-tags", &many.join(",")),
    );
    assert_has(&receipt, json!({"end_user": "日".repeat(85), "flags": ["attribution_truncated"]}));
    assert_eq!(receipt["tags"].as_object().unwrap().len(), 16);
}
