//! Requests that are refused before they reach an engine.

use std::io::{Read, Write};

use crate::support::*;

#[test]
fn a_bad_request_is_told_its_cause_and_leaves_no_receipt() {
    let (upstream, tacho) = rig("compatible", "");
    let deep =
        format!(r#"{{"model":"chat","messages":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let cases = [
        (r#"{"model":"chat","#, 400, "invalid_json", "byte 16"),
        ("", 400, "invalid_json", "an object"),
        (
            r#"{"model":7,"messages":[]}"#,
            400,
            "invalid_type",
            "'model' must be a string, not a number",
        ),
        (r#"{"model":"chat","messages":[],"stream":"yes"}"#, 400, "invalid_type", "'stream'"),
        (r#"{"model":"chat","messages":[],"model":"other"}"#, 400, "duplicate_field", "'model'"),
        (r#"{"model":"chat","messages":[],"Model":"other"}"#, 400, "duplicate_field", "'Model'"),
        (r#"{"model":"chat"}"#, 400, "missing_field", "'messages'"),
        (
            r#"{"model":"smol","messages":[]}"#,
            404,
            "model_not_found",
            "'smol' does not exist. This gateway serves: chat.",
        ),
        (&deep, 400, "json_too_deep", "depth"),
    ];
    for (body, status, code, cause) in cases {
        let reply = tacho.chat(body);
        let message = reply.assert_error(status, code);
        assert!(message.contains(cause) && reply.id().starts_with("req_"), "{message}");
    }
    tacho
        .client
        .header("content-encoding", "compress")
        .post(CHAT, "x")
        .assert_error(415, "unsupported_encoding");
    assert!(upstream.posts().is_empty() && tacho.receipts().is_empty());
    assert_eq!(tacho.metric("tacho_refusals_total", &["tenant=\"default\""]), 10.0);
    assert_eq!(tacho.cache()["error_counts"]["duplicate_field"], 2);
}

#[test]
fn every_route_but_the_health_checks_needs_a_valid_key() {
    let (upstream, tacho) = rig("compatible", "");
    let anonymous = Client::new(tacho.client.address);
    let almost = &tacho.key[..tacho.key.len() - 1];
    for client in [
        anonymous.clone(),
        anonymous.bearer(almost),
        anonymous.bearer(ADMIN_TOKEN),
        anonymous.header("authorization", "Bearer"),
    ] {
        for reply in [
            client.post(CHAT, request(false)),
            client.get("/v1/models"),
            client.get("/v1/receipts/req_1"),
        ] {
            assert!(!reply.assert_error(401, "invalid_api_key").contains(almost));
        }
    }
    for address in [tacho.client.address, tacho.admin.address] {
        assert_eq!(
            ["/healthz", "/readyz"].map(|path| Client::new(address).get(path).status),
            [200; 2]
        );
    }
    assert!(upstream.posts().is_empty());
}

#[test]
fn no_other_path_reaches_an_engine() {
    let (upstream, tacho) = rig("llama.cpp", "");
    for path in [
        "/slots",
        "/v1/../slots",
        "/v1/chat/completions/../../props",
        "/v1/files",
        "/metrics",
        "/admin/v1/keys",
    ] {
        tacho.client.post(path, request(false)).assert_error(404, "not_found");
    }
    let doubled = tacho.client.post("/v1/v1/messages", "{}");
    assert!(doubled.assert_error(404, "not_found").contains("must not end in /v1"));
    tacho.client.get(CHAT).assert_error(405, "method_not_allowed");
    assert!(upstream.posts().is_empty());
}

#[test]
fn an_oversized_body_is_refused_however_it_is_sent() {
    let (_upstream, tacho) = rig("compatible", "[limits]\nrequest_body = \"1MiB\"");
    let head = tacho.client.head("POST", CHAT);
    let announced = format!("{head}content-length: 99999999999\r\n\r\n");
    let chunked = format!(
        "{head}transfer-encoding: chunked\r\n\r\n{}",
        format!("10000\r\n{}\r\n", " ".repeat(0x10000)).repeat(20)
    );
    // This client writes everything before it reads, as most do.
    let whole = tacho.client.bytes("POST", CHAT, &" ".repeat(30 << 20));
    for bytes in [announced.as_bytes(), chunked.as_bytes(), &whole] {
        let message =
            tacho.client.try_raw(bytes).unwrap().finish().assert_error(413, "request_too_large");
        assert!(message.contains("1.0 MiB"), "{message}");
    }
    let body = request(false).to_string();
    assert_eq!(tacho.chat(format!("{body}{}", " ".repeat((1 << 20) - body.len()))).status, 200);
}

#[test]
fn bodies_share_one_cap_and_free_it_once_the_upstream_has_answered() {
    let (upstream, tacho) = rig("compatible", "[limits]\nbodies_in_memory = \"1MiB\"");
    let large = with(request(true), json!({"padding": " ".repeat(700_000)}));
    upstream.answer(Wire::stall);
    let waiting = tacho.client.send("POST", CHAT, &large);
    upstream.wait_for_posts(1);
    let refused = tacho.chat(&large);
    refused.assert_error(503, "overloaded");
    assert_eq!(refused.header("retry-after"), Some("1"));
    drop(waiting);
    tacho.nth_receipt(1);

    upstream.answer(|wire| wire.event(text("a")).stall());
    let mut streams = Vec::new();
    for _ in 0..3 {
        streams.push(tacho.client.send("POST", CHAT, &large));
        assert_eq!(streams.last_mut().unwrap().head().status, 200);
    }
}

#[test]
fn a_client_that_stops_sending_is_not_waited_for() {
    let (_upstream, tacho) = rig("compatible", "[timeouts]\nclient = \"300ms\"");
    let half_a_body = format!("{}content-length: 100\r\n\r\n{{", tacho.client.head("POST", CHAT));
    tacho
        .client
        .try_raw(half_a_body.as_bytes())
        .unwrap()
        .finish()
        .assert_error(408, "request_timeout");
    for bytes in ["", "POST /v1/chat"] {
        let call = tacho.client.try_raw(bytes.as_bytes()).unwrap();
        assert!(call.socket().read_to_end(&mut Vec::new()).is_ok(), "the connection was left open");
    }
}

#[test]
fn nonsense_on_the_socket_harms_nothing() {
    let (_upstream, tacho) = rig("compatible", "");
    let valid =
        tacho.client.header("x-tacho-tags", "a=b").bytes("POST", CHAT, &request(false).to_string());
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..300 {
        let mut bytes = valid.clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
        }
        let call = tacho.client.try_raw(&bytes).unwrap();
        let _ = call.socket().write_all(b"\r\n");
        let _ = call.socket().shutdown(std::net::Shutdown::Write);
        let _ = call.socket().read_to_end(&mut Vec::new());
    }
    assert_eq!(tacho.chat(request(false)).status, 200);
    eventually(|| (tacho.metric("tacho_requests_in_flight", &[]) == 0.0).then_some(()));
}

#[test]
fn a_base_url_without_v1_works() {
    let (upstream, tacho) = rig("llama.cpp", "");
    let reply = tacho.client.post("/chat/completions", request(false));
    assert_has(&tacho.receipt(&reply), json!({"outcome": "ok", "route": CHAT}));
    assert_eq!(upstream.last_post().target, CHAT);
    assert_eq!(tacho.client.get("/models").json()["data"][0]["id"], "chat");
}
