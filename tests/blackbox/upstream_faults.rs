//! Upstreams that fail. None of it may look like a success.

use crate::support::*;

fn uncharged_failure(code: &str) -> Value {
    json!({"outcome": "failed", "error": {"code": code}, "tokens": {"input": null, "output": null}, "cost": "0.00", "speed": {"method": null}})
}

#[test]
fn an_upstream_that_is_down_gives_502_and_once_that_is_known_503() {
    let (_reserved, address) = reserved_port();
    for (kind, stream) in [("auto", true), ("vllm", false)] {
        let url = format!("http://{address}");
        let tacho = Tacho::with_config(&config(&url, kind, "health_check = false"));
        for (status, code) in [(502, "upstream_unreachable"), (503, "no_upstream_available")] {
            let reply = tacho.chat(request(stream));
            let message = reply.assert_error(status, code);
            assert!(message.contains("'engine' cannot be reached: Connection refused"));
            assert_has(&tacho.receipt(&reply), uncharged_failure(code));
        }
    }
}

#[test]
fn an_answer_that_is_no_answer_gives_502() {
    let (upstream, tacho) = rig("compatible", "");
    type Script = fn(&mut Wire);
    let faults: [(Script, &str); 13] = [
        (
            |wire| wire.whole(200, "content-type: text/html\r\n", "<html>Welcome</html>"),
            "upstream_invalid_response",
        ),
        (|wire| wire.whole(200, "", "OK"), "upstream_invalid_response"),
        (|wire| wire.whole(200, "", ""), "upstream_invalid_response"),
        (|wire| wire.json(200, r#"{"choices":[{"message":"#), "upstream_invalid_response"),
        (|wire| wire.json(200, usage(5, 5)), "upstream_invalid_response"),
        (|wire| wire.raw("SSH-2.0-OpenSSH\r\n\r\n").cut(), "upstream_invalid_response"),
        (|wire| wire.done(), "upstream_invalid_response"),
        (|wire| wire.cut(), "upstream_stream_cut"),
        (
            |wire| wire.raw("HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{").cut(),
            "upstream_stream_cut",
        ),
        (|wire| wire.whole(502, "", "<html>Bad Gateway</html>"), "upstream_error"),
        (|wire| wire.json(500, json!({"error": {"message": "out of memory"}})), "upstream_error"),
        (
            |wire| wire.json(200, json!({"error": {"message": "busy", "code": 503}})),
            "upstream_error",
        ),
        (|wire| wire.whole(307, "location: /elsewhere\r\n", ""), "upstream_error"),
    ];
    for (script, code) in faults {
        upstream.answer(script);
        for stream in [true, false] {
            let reply = tacho.chat(request(stream));
            assert!(!reply.assert_error(502, code).contains("<html>"));
            assert_has(&tacho.receipt(&reply), uncharged_failure(code));
        }
    }
    assert_has(&tacho.cache(), json!({"ttft": [], "itl": [], "models": []}));
    assert_eq!(tacho.metric("tacho_empty_streams_total", &[]), 4.0);
}

#[test]
fn an_upstream_s_own_4xx_is_relayed() {
    let (upstream, tacho) = rig("compatible", "");
    let body = r#"{"error": {"code":429, "message":"slow down", "n_ctx":2048}}"#;
    upstream.answer(move |wire| {
        wire.whole(429, "retry-after: 7\r\ncontent-type: application/json\r\n", body)
    });
    for stream in [true, false] {
        let reply = tacho.chat(request(stream));
        assert_eq!(
            (reply.status, reply.text().as_str(), reply.header("retry-after")),
            (429, body, Some("7"))
        );
        assert_has(
            &tacho.receipt(&reply),
            json!({"outcome": "failed", "status": 429, "error": {"upstream_status": 429}}),
        );
    }
    upstream.answer(|wire| wire.whole(413, "", "Request Entity Too Large"));
    assert!(
        tacho
            .chat(request(false))
            .assert_error(413, "upstream_refused")
            .contains("Request Entity Too Large")
    );

    // vLLM sends 200 first, and would have answered a blocking call with this status.
    upstream
        .answer(|wire| wire.event(json!({"error": {"message": "too long", "code": 400}})).done());
    let reply = tacho.chat(request(false));
    assert_eq!((reply.status, &reply.json()["error"]["message"]), (400, &json!("too long")));
}

#[test]
fn a_stream_that_breaks_ends_in_an_error_and_is_charged_only_if_the_client_had_output() {
    let (upstream, tacho) = rig("compatible", "");
    type Script = fn(&mut Wire);
    let endings: [(Script, &str); 10] = [
        (|wire| wire.event(json!({"error": {"message": "busy"}})).done(), "busy"),
        (|wire| wire.chunk("error: {\"message\":\"busy\"}\n\n").done(), "busy"),
        (|wire| wire.chunk("event: error\ndata: busy\n\n").done(), "busy"),
        (|wire| wire.event(json!({"x_groq": {"error": "busy"}})).done(), "busy"),
        (
            |wire| {
                wire.events([json!({"choices": [{"finish_reason": "error"}]}), usage(5, 2)]).done()
            },
            "reported an error",
        ),
        (|wire| wire.event("{oops").events([finish(), usage(5, 2)]).done(), "not valid JSON"),
        (|wire| wire.event(text("")).end(), "before its finish reason"),
        (|wire| wire.event(usage(5, 2)).done(), "before its finish reason"),
        (|wire| wire.cut(), "broke off"),
        (|wire| wire.event(finish()).cut(), "broke off"),
    ];
    for (ending, cause) in endings {
        upstream.answer(move |wire| ending(wire.events([role(), text("a"), text("b")])));

        let streamed = tacho.chat(request(true));
        assert!(
            streamed.assert_error_event()["message"].as_str().unwrap().contains(cause),
            "{}",
            streamed.text()
        );
        assert_eq!(streamed.events()[..3], [role(), text("a"), text("b")]);
        assert_has(
            &tacho.receipt(&streamed),
            json!({"outcome": "failed", "status": 200, "tokens": {"output": 2, "source": "estimated"}}),
        );

        let blocking = tacho.chat(request(false));
        assert!(blocking.status == 502 && blocking.text().contains(cause), "{}", blocking.text());
        assert_has(
            &tacho.receipt(&blocking),
            json!({"outcome": "failed", "status": 502, "tokens": {"output": null}, "cost": "0.00"}),
        );
    }
    assert_has(&tacho.cache(), json!({"ttft": [], "itl": []}));
}

#[test]
fn every_choice_must_finish() {
    let (upstream, tacho) = rig("compatible", "");
    let second = json!({"choices": [{"index": 1, "delta": {"content": "b"}}]});
    upstream
        .answer(move |wire| wire.events([text("a"), second.clone(), finish(), usage(5, 2)]).done());
    tacho.chat(with(request(false), json!({"n": 2}))).assert_error(502, "upstream_stream_cut");
}

#[test]
fn an_upstream_that_stalls_gives_504_and_is_hung_up_on() {
    let (upstream, tacho) =
        rig("compatible", "timeouts = { first_token = \"500ms\", idle = \"200ms\" }");
    upstream.answer(Wire::stall);
    let reply = tacho.chat(request(true));
    assert!(reply.assert_error(504, "first_token_timeout").contains("500ms"));
    assert_has(&tacho.receipt(&reply), uncharged_failure("first_token_timeout"));

    upstream.answer(|wire| wire.event(text("a")).stall());
    assert_eq!(tacho.chat(request(true)).assert_error_event()["code"], "idle_timeout");
    tacho.chat(request(false)).assert_error(504, "idle_timeout");
    upstream.wait_for_hang_ups(3);

    upstream.answer(|wire| {
        for _ in 0..1_000_000 {
            if !wire.chunk(": still here\n\n").is_open() {
                break;
            }
        }
    });
    tacho.chat(request(false)).assert_error(504, "first_token_timeout");
}

#[test]
fn a_healthy_stream_outlasts_the_idle_limit_and_only_a_total_limit_ends_it() {
    let (upstream, tacho) = rig("compatible", "timeouts = { idle = \"500ms\" }");
    upstream.answer(|wire| {
        wire.event(role()).pause(800);
        (0..4).fold(&mut *wire, |wire, _| wire.event(text("a")).pause(200));
        (0..4).fold(&mut *wire, |wire, _| wire.chunk(":\n\n").pause(200));
        wire.events([finish(), usage(5, 4)]).done();
    });
    let limited = Tacho::with_config(&config(
        &upstream.url(),
        "compatible",
        "[timeouts]\ntotal = \"1200ms\"",
    ));
    let cut_short = limited.client.send("POST", CHAT, request(false));
    assert!(tacho.chat(request(true)).has_done());
    cut_short.finish().assert_error(504, "total_timeout");
}

#[test]
fn one_document_in_place_of_a_stream_serves_only_a_blocking_client() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| {
        wire.json(200, with(usage(5, 1), json!({"choices": [{"message": {"content": "a"}}]})))
    });
    assert_eq!(tacho.chat(request(false)).status, 200);
    assert!(
        tacho
            .chat(request(true))
            .assert_error(502, "upstream_invalid_response")
            .contains("in place of the stream")
    );
}

#[test]
fn an_upstream_s_key_is_kept_from_the_client_in_any_spelling() {
    let upstream = Upstream::start();
    let url = format!("{}/v1?key=a%2Fb%2Bmarker%3D", upstream.url());
    let tacho = Tacho::with_config(&config(&url, "compatible", "api_key_env = \"ENGINE_KEY\""));
    for spelling in
        ["a/b+marker=", r"a\/b\u002Bmarker=", "a%2Fb%2Bmarker%3D", r"engine\u002dkey-marker"]
    {
        let body = format!(r#"{{"error":{{"message":"bad key {spelling}"}}}}"#);
        upstream
            .answer(move |wire| wire.whole(400, "x-detail: Bearer engine-key-marker\r\n", &body));
        let reply = tacho.chat(request(false));
        assert_eq!(
            (&reply.json()["error"]["message"], reply.header("x-detail")),
            (&json!("bad key [redacted]"), None)
        );
    }
}

#[test]
fn an_upstream_that_refuses_a_body_before_it_has_read_it_is_heard() {
    use std::io::{Read, Write};

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut kept_open = Vec::new();
        for mut socket in listener.incoming().flatten() {
            let _ = socket.read(&mut [0; 512]);
            let _ = socket.write_all(b"HTTP/1.1 413 X\r\ncontent-length: 9\r\n\r\ntoo large");
            kept_open.push(socket);
        }
    });
    let tacho = Tacho::with_config(&config(&url, "compatible", "[timeouts]\npool_idle = \"1ms\""));
    let large = with(request(false), json!({"prompt": "x".repeat(16 << 20)}));
    let reply = tacho.chat(large);
    assert!(reply.status == 413 && reply.text().contains("too large"), "{}", reply.text());
}
