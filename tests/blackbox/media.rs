//! Transcription, speech, images and moderations: what passes, and what is charged.

use crate::support::*;

const TRANSCRIBE: &str = "/v1/audio/transcriptions";
const SPEECH: &str = "/v1/audio/speech";
const DRAW: &str = "/v1/images/generations";
const FORM: &str = "multipart/form-data; boundary=XyZ";

const BY_TOKENS: &str =
    "{ input = 2, audio_input = 6, output = 10, audio_output = 12, image_output = 40 }";

/// Mono, at 8 kHz and 16 bits.
fn wav(milliseconds: u32) -> Vec<u8> {
    let bytes = milliseconds * 16;
    let mut file =
        [&b"RIFF"[..], &(36 + bytes).to_le_bytes(), b"WAVEfmt \x10\0\0\0\x01\0\x01\0"].concat();
    file.extend(
        [
            8_000_u32.to_le_bytes(),
            16_000_u32.to_le_bytes(),
            [2, 0, 16, 0],
            *b"data",
            bytes.to_le_bytes(),
        ]
        .concat(),
    );
    file.extend((0..bytes).map(|position| (position % 251) as u8));
    file
}

/// The file comes first, as it does from some SDKs.
fn form(file: (&str, &[u8]), fields: &[(&str, &str)]) -> Vec<u8> {
    let head = format!(
        "--XyZ\r\nContent-Disposition: form-data; name=\"{}\"; filename=\"a.wav\"\r\nContent-Type: audio/wav\r\n\r\n",
        file.0
    );
    let field = |(name, value): &(&str, &str)| {
        format!("--XyZ\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    [
        head.as_bytes(),
        file.1,
        b"\r\n",
        fields.iter().map(field).collect::<String>().as_bytes(),
        b"--XyZ--\r\n",
    ]
    .concat()
}

fn transcribe(client: &Client, milliseconds: u32, more: &[(&str, &str)]) -> Reply {
    let body = form(("file", &wav(milliseconds)), &[&[("model", "chat")], more].concat());
    client.header("content-type", FORM).send_bytes(TRANSCRIBE, &body).finish()
}

fn priced(kind: &str, price: &str) -> (Upstream, Tacho) {
    let price = if price.is_empty() { String::new() } else { format!("price = {price}") };
    let ([upstream], tacho) =
        fleet([&format!("kind = {kind:?}")], &format!("upstream_model = \"real\"\n{price}"));
    (upstream, tacho)
}

fn lines(receipt: &Value) -> Value {
    receipt["lines"]
        .as_array()
        .unwrap()
        .iter()
        .map(|line| json!([line["unit"], line["quantity"]]))
        .collect()
}

#[test]
fn a_form_reaches_the_engine_whole_and_its_seconds_are_measured() {
    let (upstream, tacho) = priced("vllm", "{ second = 0.01 }");
    upstream.answer(|wire| wire.json(200, json!({"text": "Hello"})));
    let reply = transcribe(
        &tacho.client,
        2_500,
        &[("prompt", "a \"b\"\r\nc"), ("include[]", "x"), ("include[]", "y")],
    );
    assert_eq!(reply.json(), json!({"text": "Hello"}));
    let receipt = tacho.receipt(&reply);
    assert_eq!(lines(&receipt), json!([["second", 2.5]]));
    assert_has(
        &receipt,
        json!({"route": TRANSCRIBE, "cost": "0.025", "flags": ["usage_measured"], "tokens": {"input": null, "source": null}}),
    );
    assert!(receipt["latency"]["ttft_ms"].is_number());

    let received = upstream.last_post();
    assert_eq!(received.target, TRANSCRIBE);
    assert!(memchr::memmem::find(&received.body, &wav(2_500)).is_some());
    let text = String::from_utf8_lossy(&received.body);
    for part in [
        "\"model\"\r\n\r\nreal\r\n",
        "\"prompt\"\r\n\r\na \"b\"\r\nc\r\n",
        "[]\"\r\n\r\nx\r\n",
        "[]\"\r\n\r\ny\r\n",
        "filename=\"a.wav\"",
    ] {
        assert!(text.contains(part), "{part:?}");
    }
    let usage = tacho.admin.get("/admin/v1/usage?group_by=unit").json();
    assert_has(&usage["data"][0], json!({"unit": "second", "quantity": 2.5, "cost": "0.025"}));
}

#[test]
fn a_transcript_is_charged_for_what_its_model_is_priced_by() {
    let seconds = json!({"text": "Hello", "usage": {"type": "duration", "seconds": 3}});
    let tokens = json!({"text": "Hello", "usage": {"type": "tokens", "input_tokens": 50, "output_tokens": 4, "input_token_details": {"audio_tokens": 45}}});
    let zeros = json!({"text": "Hello", "usage": {"input_tokens": 0, "output_tokens": 0}});
    let by_second = "{ second = 0.01 }";
    for (kind, price, reply, expected, flags) in [
        ("openai", by_second, &seconds, json!([["second", 3]]), json!([])),
        ("vllm", by_second, &seconds, json!([["second", 2.5]]), json!(["usage_measured"])),
        (
            "vllm",
            by_second,
            &json!({"text": "", "duration": "60"}),
            json!([["second", 60]]),
            json!([]),
        ),
        ("openai", by_second, &tokens, json!([["second", 2.5]]), json!(["usage_measured"])),
        (
            "openai",
            BY_TOKENS,
            &tokens,
            json!([["input", 5], ["output", 4], ["audio_input", 45]]),
            json!([]),
        ),
        (
            "openai",
            BY_TOKENS,
            &zeros,
            json!([["output", 2], ["audio_input", 51]]),
            json!(["input_estimated", "usage_missing"]),
        ),
        ("openai", "", &tokens, json!([["second", 2.5]]), json!(["usage_measured"])),
        ("vllm", "", &seconds, json!([["second", 2.5]]), json!(["usage_measured"])),
    ] {
        let (upstream, tacho) = priced(kind, price);
        let answer = reply.clone();
        upstream.answer(move |wire| wire.json(200, &answer));
        let receipt = tacho.receipt(&transcribe(&tacho.client, 2_500, &[]));
        assert_eq!(
            (lines(&receipt), &receipt["flags"]),
            (expected, &flags),
            "{kind} {price} {reply}"
        );
        assert_eq!(receipt["cost"].is_null(), price.is_empty());
        assert_eq!(receipt["tokens"]["input"].is_null(), price != BY_TOKENS);
    }
}

#[test]
fn a_transcript_comes_as_text_or_as_events_whatever_the_engine_calls_it() {
    let (upstream, tacho) = priced("whisper.cpp", "{ second = 0.01 }");
    upstream.answer(|wire| wire.whole(200, "content-type: text/html\r\n", "<b>said</b>"));
    let reply = transcribe(&tacho.client, 500, &[("response_format", "text")]);
    assert_eq!(
        (reply.text().as_str(), reply.header("content-type")),
        ("<b>said</b>", Some("text/plain; charset=utf-8"))
    );
    transcribe(&tacho.client, 500, &[]).assert_error(502, "upstream_invalid_response");

    upstream.answer(|wire| wire.json(200, json!({"text": "Hello"})));
    let events = transcribe(&tacho.client, 500, &[("stream", "true")]).events();
    assert_has(
        &json!(events),
        json!([{"type": "transcript.text.delta", "delta": "Hello"}, {"type": "transcript.text.done", "text": "Hello"}]),
    );

    upstream
        .answer(|wire| wire.event(json!({"type": "transcript.text.delta", "delta": "Hel"})).end());
    let cut = transcribe(&tacho.client, 500, &[("stream", "true")]);
    assert_eq!(cut.assert_error_event()["code"], "upstream_stream_cut");
    assert_has(&tacho.receipt(&cut), json!({"outcome": "failed", "cost": "0.005"}));

    upstream.answer(|wire| wire.json(200, json!({"error": "failed to read audio data"})));
    let refused = transcribe(&tacho.client, 500, &[]);
    assert_has(&tacho.receipt(&refused), json!({"status": 400, "cost": "0.00", "lines": []}));
}

#[test]
fn whisper_cpp_gets_every_field_that_a_failed_request_could_have_left_it_and_no_other() {
    let (upstream, tacho) =
        priced("whisper.cpp", "{ second = 0.01 }\ndefaults = { beam_size = 5 }");
    upstream.answer(|wire| wire.json(200, json!({"text": "Hello"})));
    let reply = transcribe(&tacho.client, 500, &[("language", "en-US"), ("offset_t", "100")]);
    assert_eq!(reply.header("x-tacho-ignored"), Some("offset_t"));
    let received = upstream.last_post();
    let text = String::from_utf8_lossy(&received.body);
    for (name, value) in [
        ("language", "en"),
        ("prompt", ""),
        ("response_format", "json"),
        ("translate", "false"),
        ("beam_size", "5"),
    ] {
        assert!(text.contains(&format!("\"{name}\"\r\n\r\n{value}\r\n")), "{name}");
    }
    assert!(received.target == "/inference" && !text.contains("offset_t"));
    transcribe(&tacho.client, 500, &[]);
    assert!(
        String::from_utf8_lossy(&upstream.last_post().body)
            .contains("\"language\"\r\n\r\nauto\r\n")
    );
    transcribe(&tacho.client, 500, &[("language", "klingon")]).assert_error(400, "invalid_value");
}

#[test]
fn a_bad_form_is_told_its_cause_and_reaches_no_engine() {
    let (upstream, tacho) = priced("compatible", "{ second = 0.01 }");
    let sound = wav(500);
    let model = ("model", "chat");
    let whole = form(("file", &sound), &[model]);
    let many = vec![("x", "y"); 300];
    for (body, code, cause) in [
        (form(("file", &sound), &[]), "missing_field", "'model'"),
        (form(("file", &sound), &[model, model]), "duplicate_field", "'model'"),
        (form(("file", &sound), &[model, ("Model", "other")]), "duplicate_field", "'model'"),
        (form(("model", b"chat"), &[model]), "duplicate_field", "'model'"),
        (form(("image", &sound), &[model]), "missing_field", "'file'"),
        (form(("file", &sound), &[model, ("file", "another")]), "duplicate_field", "'file'"),
        (
            form(("file", &sound), &[model, ("url", "http://sounds.example/long")]),
            "unsupported_parameter",
            "'url'",
        ),
        (form(("file", b"not a sound at all"), &[model]), "invalid_audio", "is not a sound"),
        (form(("file", &wav(0)), &[model]), "invalid_audio", "'file'"),
        (form(("file", &sound), &many), "invalid_form", "256 parts"),
        (whole[..whole.len() / 2].to_vec(), "incomplete_body", "cut short"),
        (Vec::new(), "incomplete_body", "cut short"),
    ] {
        let message = tacho
            .client
            .header("content-type", FORM)
            .send_bytes(TRANSCRIBE, &body)
            .finish()
            .assert_error(400, code);
        assert!(message.contains(cause), "{message}");
    }
    tacho.client.post(TRANSCRIBE, json!({"model": "chat"})).assert_error(400, "invalid_form");
    assert!(upstream.posts().is_empty() && tacho.receipts().is_empty());
}

#[test]
fn a_form_fails_over_and_a_budget_must_have_room_for_all_of_it() {
    let ([first, second], tacho) =
        fleet(["", ""], "policy = \"least_loaded\"\nprice = { second = 1 }");
    first.answer(|wire| refuse(wire, 500, "down"));
    second.answer(|wire| wire.json(200, json!({"text": "Hello"})));
    let client = tacho.client_of(
        json!({"name": "acme", "limits": {"budgets": [{"cost": "5", "per": "day"}]}}),
        json!({}),
    );
    assert_eq!(attempts(&tacho, &transcribe(&client, 3_000, &[])).len(), 2);
    transcribe(&client, 2_500, &[]).assert_error(429, "insufficient_quota");
    assert_eq!(transcribe(&client, 2_000, &[]).status, 200);
    assert_eq!(client.get("/v1/quota").json()["tenant"]["budgets"][0]["spent"], "5.00");

    let (_upstream, tacho) = priced("compatible", "");
    let client = tacho.client_of(
        json!({"name": "acme", "limits": {"budgets": [{"cost": "5", "per": "day"}]}}),
        json!({}),
    );
    transcribe(&client, 500, &[]).assert_error(403, "model_not_priced");
}

#[test]
fn speech_is_passed_on_as_it_comes_and_breaks_off_if_the_engine_does() {
    let (upstream, tacho) = priced("compatible", "{ character = 15 }");
    let asking = json!({"model": "chat", "input": "Grüß dich 🙂", "voice": "alloy"});
    upstream
        .answer(|wire| wire.head(200, "content-type: audio/mpeg\r\n").chunk(b"first\xff").stall());
    let mut call = tacho.client.send("POST", SPEECH, &asking);
    assert_eq!(call.read_until("first").header("content-type"), Some("audio/mpeg"));
    drop(call);
    upstream.wait_for_hang_ups(1);
    assert_has(&tacho.nth_receipt(1), json!({"outcome": "cancelled", "cost": "0.000165"}));

    upstream.answer(|wire| {
        wire.head(200, "content-type: audio/mpeg\r\n").piece(b"{first").chunk(b"\0second").end()
    });
    let reply = tacho.client.post(SPEECH, &asking);
    assert_eq!(reply.body, b"{first\0second");
    assert_eq!(lines(&tacho.receipt(&reply)), json!([["character", 11]]));
    assert_eq!(upstream.last_post().json(), with(asking.clone(), json!({"model": "real"})));

    upstream.answer(|wire| {
        wire.head(200, "content-type: audio/mpeg\r\n").chunk("half").pause(50).cut()
    });
    assert!(tacho.client.send("POST", SPEECH, &asking).try_finish().is_err());
    assert_has(
        &tacho.nth_receipt(3),
        json!({"outcome": "failed", "error": {"code": "upstream_stream_cut"}}),
    );
}

#[test]
fn speech_that_is_priced_by_tokens_is_never_free() {
    let (upstream, tacho) = priced("openai", BY_TOKENS);
    let asking = json!({"model": "chat", "input": "Ten chars."});
    upstream.answer(|wire| wire.whole(200, "content-type: audio/mpeg\r\n", "sound"));
    let receipt = tacho.receipt(&tacho.client.post(SPEECH, &asking));
    assert_has(
        &receipt,
        json!({"tokens": {"output": 14, "source": "estimated"}, "lines": [{"unit": "input"}, {"unit": "audio_output", "quantity": 14}]}),
    );

    let done =
        json!({"type": "speech.audio.done", "usage": {"input_tokens": 3, "output_tokens": 20}});
    upstream.answer(move |wire| {
        wire.event(json!({"type": "speech.audio.delta", "audio": "AAAA"})).event(&done).end()
    });
    let reply = tacho.client.post(SPEECH, with(asking, json!({"stream_format": "sse"})));
    assert_eq!(reply.events().len(), 2);
    assert_has(&tacho.receipt(&reply), json!({"stream": true, "cost": "0.000246", "flags": []}));
}

#[test]
fn speech_in_mistrals_form_is_passed_on_and_charged() {
    let (upstream, tacho) = priced("mistral", "{ character = 16 }");
    let asking = json!({"model": "chat", "input": "Ten chars."});
    let streaming = with(asking.clone(), json!({"stream": true}));
    let events = json!([{"type": "speech.audio.delta", "audio_data": "AAAA"}, {"type": "speech.audio.done"}]);
    let assert_charged = |reply: &Reply| {
        assert_has(&tacho.receipt(reply), json!({"status": 200, "cost": "0.00016"}))
    };

    upstream.answer(|wire| wire.json(200, json!({"audio_data": "AAAA"})));
    let reply = tacho.client.post(SPEECH, &asking);
    assert_eq!(reply.json(), json!({"audio_data": "AAAA"}));
    assert_charged(&reply);
    assert_has(&json!(tacho.client.post(SPEECH, &streaming).events()), events.clone());

    let answer = events.clone();
    upstream.answer(move |wire| wire.event(&answer[0]).event(&answer[1]).end());
    let reply = tacho.client.post(SPEECH, &streaming);
    assert_eq!(json!(reply.events()), events);
    assert_charged(&reply);
}

#[test]
fn events_of_an_unknown_kind_are_not_sent_twice() {
    let (upstream, tacho) = priced("compatible", "{ character = 16 }");
    upstream.answer(|wire| {
        wire.event(json!({"type": "speech.piece", "samples": "A".repeat(300_000)})).pause(50).cut()
    });
    let asking = json!({"model": "chat", "input": "Ten chars.", "stream_format": "sse"});
    let reply = tacho.client.post(SPEECH, asking);
    assert_eq!(reply.assert_error_event()["code"], "upstream_stream_cut");
    assert_eq!(upstream.posts().len(), 1);
}

#[test]
fn images_are_counted_in_the_reply_or_priced_by_their_tokens() {
    let asking = json!({"model": "chat", "prompt": "A dial", "n": 3});
    let (upstream, tacho) = priced("compatible", "{ image = 0.04 }");
    upstream
        .answer(|wire| wire.json(200, json!({"data": [{"b64_json": "AA"}, {"b64_json": "BB"}]})));
    assert_has(
        &tacho.receipt(&tacho.client.post(DRAW, &asking)),
        json!({"cost": "0.08", "flags": ["usage_measured"]}),
    );
    let edit = form(
        ("image[]", b"\x89PNG"),
        &[("model", "chat"), ("prompt", "Bluer"), ("n", "2"), ("stream", "true")],
    );
    let reply =
        tacho.client.header("content-type", FORM).send_bytes("/v1/images/edits", &edit).finish();
    assert_has(
        &json!(reply.events()),
        json!([{"type": "image_edit.completed", "b64_json": "AA"}, {"b64_json": "BB"}]),
    );
    upstream.answer(|wire| wire.json(200, json!({"data": []})));
    tacho.client.post(DRAW, &asking).assert_error(502, "upstream_invalid_response");

    let (upstream, tacho) = priced("openai", BY_TOKENS);
    upstream.answer(|wire| {
        let completed = json!({"type": "image_generation.completed", "b64_json": "AA", "usage": {"input_tokens": 5, "output_tokens": 1_000}});
        wire.event(json!({"type": "image_generation.partial_image", "b64_json": "A"})).events([completed.clone(), completed]).end()
    });
    let reply = tacho.client.post(DRAW, with(asking, json!({"stream": true})));
    assert_eq!(
        (reply.events().len(), lines(&tacho.receipt(&reply))),
        (3, json!([["input", 10], ["image_output", 2_000]]))
    );
    let stored = json!({"model": "chat", "prompt": "Bluer", "images": [{"file_id": "file-1"}]});
    tacho.client.post("/v1/images/edits", stored).assert_error(400, "unsupported_parameter");
}

#[test]
fn a_moderation_is_charged_an_estimate_in_which_an_image_is_not_text() {
    let (upstream, tacho) = priced("openai", "{ input = 1 }");
    upstream.answer(|wire| wire.json(200, json!({"results": [{"flagged": false}]})));
    let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "A".repeat(400_000))}});
    let reply = tacho.client.post("/moderations", json!({"model": "chat", "input": [image]}));
    assert_eq!(reply.json()["results"][0]["flagged"], false);
    let receipt = tacho.receipt(&reply);
    assert_eq!(receipt["tokens"]["source"], "estimated");
    assert_between(&receipt["tokens"]["input"], 2_000.0, 2_100.0);
}

#[test]
fn realtime_and_batches_are_said_to_be_out_of_scope() {
    let (_upstream, tacho) = rig("compatible", "");
    for (path, words) in [
        ("/v1/realtime?model=chat", "Realtime"),
        ("/v1/batches", "batches"),
        ("/files", "batches"),
        ("/v1/messages/batches", "batches"),
    ] {
        assert!(
            tacho.client.post(path, "{}").assert_error(404, "not_found").contains(words),
            "{path}"
        );
    }
}
