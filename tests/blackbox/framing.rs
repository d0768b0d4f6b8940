//! That nothing depends on how a stream is framed, cut into reads or compressed.

use std::io::Write;

use crate::support::*;

fn asking_for_usage(stream: bool) -> Value {
    with(request(stream), json!({"stream_options": {"include_usage": true}}))
}

fn stream() -> String {
    let short = |delta: Value, reason: Value| json!({"choices": [{"delta": delta, "finish_reason": reason}]});
    let (first, second) = (
        short(json!({"content": "日本🙂"}), json!(null)),
        short(json!({"content": "!"}), json!("stop")),
    );
    let usage = json!({"usage": {"prompt_tokens": 41, "completion_tokens": 7}});
    format!(
        "data: {first}\n\n: hello\n\n:\n\ndata:\n\ndata: {second}\n\ndata: {usage}\n\ndata: [DONE]\n\n"
    )
}

/// Asserts that both kinds of client get all of `stream`, however the upstream is sending it.
#[track_caller]
fn assert_relayed(tacho: &Tacho, stream: &str) {
    let (streamed, blocking) =
        (tacho.chat(asking_for_usage(true)), tacho.chat(asking_for_usage(false)));
    assert_eq!(streamed.text(), stream);
    assert_eq!(blocking.json()["choices"][0]["message"]["content"], "日本🙂!");
    for reply in [streamed, blocking] {
        assert_has(
            &tacho.receipt(&reply),
            json!({"outcome": "ok", "tokens": {"input": 41, "output": 7}}),
        );
    }
}

#[test]
fn a_stream_may_be_split_at_every_byte() {
    let (upstream, tacho) = rig("compatible", "");
    for stream in [stream(), format!("\u{feff}{}", stream().replace('\n', "\r\n"))] {
        for at in 0..stream.len() {
            let bytes = stream.clone().into_bytes();
            upstream.answer(move |wire| wire.piece(&bytes[..at]).chunk(&bytes[at..]).end());
            assert_relayed(&tacho, &stream);
        }
    }
}

#[test]
fn every_line_ending_works_one_byte_at_a_time_with_or_without_the_space() {
    let (upstream, tacho) = rig("compatible", "");
    for (ending, field) in
        ["\n", "\r\n", "\r"].into_iter().flat_map(|ending| [(ending, "data: "), (ending, "data:")])
    {
        let stream = stream().replace('\n', ending).replace("data: ", field);
        let bytes = stream.clone().into_bytes();
        upstream
            .answer(move |wire| bytes.chunks(1).fold(wire, |wire, byte| wire.piece(byte)).end());
        assert_relayed(&tacho, &stream);
    }
}

#[test]
fn a_last_payload_without_its_blank_line_still_counts() {
    let (upstream, tacho) = rig("compatible", "");
    for whole in [stream(), stream().replace("data: [DONE]\n\n", "")] {
        for missing in [1, 2] {
            let sent = whole[..whole.len() - missing].to_owned();
            upstream.answer(move |wire| {
                wire.raw("HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n").raw(&sent).cut()
            });
            assert_relayed(&tacho, &whole);
        }
    }
}

#[test]
fn a_stream_that_stops_at_any_byte_is_a_success_only_if_nothing_is_missing() {
    let (upstream, tacho) = rig("compatible", "");
    let stream = stream().into_bytes();
    let usage_end = stream.len() - "\n\ndata: [DONE]\n\n".len();
    for (length, ends_cleanly) in
        (0..stream.len()).flat_map(|length| [(length, true), (length, false)])
    {
        let sent = stream[..length].to_vec();
        upstream.answer(move |wire| {
            if ends_cleanly { wire.chunk(&sent).end() } else { wire.chunk(&sent).cut() }
        });
        // Only a body that ends cleanly shows that an event without its blank line is whole.
        let is_whole = length >= usage_end + if ends_cleanly { 0 } else { 2 };

        let (streamed, blocking) = (tacho.chat(request(true)), tacho.chat(request(false)));
        assert_eq!(
            blocking.status,
            if is_whole { 200 } else { 502 },
            "{length} bytes: {}",
            blocking.text()
        );
        assert_eq!(tacho.receipt(&streamed)["outcome"] == "ok", is_whole, "{length} bytes");
        if !is_whole && streamed.status != 502 {
            streamed.assert_error_event();
        }
    }
}

#[test]
fn a_huge_event_is_relayed_unless_it_is_over_the_limit() {
    let (upstream, tacho) = rig("compatible", "[limits]\nevent = \"6MiB\"\nreply = \"8MiB\"");
    let of_mebibytes = |size: usize, count: usize| {
        let event = text(&"a".repeat(size << 20)).to_string();
        upstream.answer(move |wire| {
            (0..count)
                .fold(wire, |wire, _| wire.event(&event))
                .events([finish(), usage(5, 9)])
                .done()
        });
    };
    of_mebibytes(5, 1);
    for stream in [true, false] {
        let reply = tacho.chat(request(stream));
        assert!(reply.body.len() > 5 << 20);
        assert_has(&tacho.receipt(&reply), json!({"outcome": "ok", "tokens": {"output": 9}}));
    }
    of_mebibytes(7, 1);
    assert!(
        tacho
            .chat(request(true))
            .assert_error(502, "upstream_reply_too_large")
            .contains("limits.event")
    );
    of_mebibytes(1, 9);
    assert!(
        tacho
            .chat(request(false))
            .assert_error(502, "upstream_reply_too_large")
            .contains("limits.reply")
    );
    assert!(tacho.chat(request(true)).has_done());
}

fn compressed(coding: &str, bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    let level = flate2::Compression::fast();
    let mut encoder: Box<dyn Write> = match coding {
        "gzip" => Box::new(flate2::write::GzEncoder::new(&mut out, level)),
        "deflate" => Box::new(flate2::write::ZlibEncoder::new(&mut out, level)),
        "br" => Box::new(brotli::CompressorWriter::new(&mut out, 4096, 1, 22)),
        _ => Box::new(zstd::Encoder::new(&mut out, 1).unwrap().auto_finish()),
    };
    encoder.write_all(bytes).unwrap();
    drop(encoder);
    out
}

#[test]
fn a_compressed_reply_is_decoded_within_the_same_limits() {
    let (upstream, tacho) = rig("compatible", "[limits]\nevent = \"256KiB\"");
    let send = |coding: &str, bytes: Vec<u8>, piece: usize| {
        let headers = format!("content-encoding: {coding}\r\n");
        upstream.answer(move |wire| {
            bytes
                .chunks(piece)
                .fold(wire.head(200, &headers), |wire, piece| wire.chunk(piece))
                .end()
        });
    };
    for coding in ["gzip", "deflate", "br", "zstd"] {
        for piece in [1, 7, 4096] {
            send(coding, compressed(coding, stream().as_bytes()), piece);
            assert_relayed(&tacho, &stream());
        }
        assert_eq!(tacho.chat(request(true)).header("content-encoding"), None);

        send(coding, compressed(coding, &[b'a'; 1 << 20]), 4096);
        tacho.chat(request(true)).assert_error(502, "upstream_reply_too_large");
        send(coding, vec![0xff; 64], 4096);
        tacho.chat(request(true)).assert_error(502, "upstream_invalid_response");
    }
    send("compress", stream().into_bytes(), 4096);
    assert!(
        tacho
            .chat(request(true))
            .assert_error(502, "upstream_invalid_response")
            .contains("content-encoding")
    );
}

#[test]
fn no_damage_to_a_stream_causes_a_panic_or_a_request_without_a_receipt() {
    let (upstream, tacho) = rig("llama.cpp", "");
    let path = repository("tests/recordings/llama.cpp-b9222/chat-n2-stream.response.http");
    let recording = std::fs::read_to_string(path).unwrap();
    let stream = recording.split_once("\r\n\r\n").unwrap().1;
    let values = [
        "null",
        "[]",
        "{}",
        "-1",
        "1e999",
        "4294967295",
        "\"\"",
        "true",
        "[{}]",
        "1e-320",
        "1023",
        "{\"a\":[1]}",
    ];
    let mut random = fastrand::Rng::with_seed(4);
    for round in 0..400 {
        let mut damaged = stream.to_owned();
        for _ in 0..random.usize(1..6) {
            let colons: Vec<_> = damaged.match_indices("\":").map(|(at, _)| at + 2).collect();
            let at = colons[random.usize(..colons.len())];
            // The old value stays, under a name that means nothing, so that the JSON stays valid.
            damaged.insert_str(at, &format!("{},\"was\":", values[random.usize(..values.len())]));
        }
        upstream.answer(move |wire| wire.chunk(&damaged).end());
        let reply = tacho.chat(with(request(round % 2 == 0), json!({"n": 2})));
        assert!([200, 502].contains(&reply.status), "{}", reply.text());
        assert_ne!(tacho.receipt(&reply)["error"]["code"], "internal_error");
        if round % 2 == 1 {
            assert!(serde_json::from_slice::<serde::de::IgnoredAny>(&reply.body).is_ok());
        }
    }
    assert_eq!(tacho.receipts().len(), 400);
}

#[test]
fn a_client_of_http_1_0_gets_its_events_without_chunks() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| {
        (0..3).for_each(|_| _ = wire.event(text("a")).pause(20));
        wire.events([finish(), usage(5, 3)]).done();
    });
    let bytes = tacho.client.bytes("POST", CHAT, &request(true).to_string());
    let old = String::from_utf8(bytes).unwrap().replacen("HTTP/1.1", "HTTP/1.0", 1);
    let call = tacho.client.try_raw(old.as_bytes()).unwrap();
    let reply = std::io::read_to_string(call.socket()).unwrap();
    let event = format!("data: {}\n\n", text("a"));
    let expected = format!("{}data: {}\n\ndata: [DONE]\n\n", event.repeat(3), finish());
    assert_eq!(reply.split_once("\r\n\r\n").unwrap().1, expected);
}

#[test]
fn small_events_reach_a_client_that_reads_in_fits_whole_and_in_order() {
    let (upstream, tacho) = rig("compatible", "");
    let word = |number: u64| text(&format!("{number:900}"));
    upstream.answer(move |wire| {
        (0..1_500).for_each(|number| _ = wire.piece(format!("data: {}\n\n", word(number))));
        wire.events([finish(), usage(5, 1_500)]).done();
    });
    let mut call = tacho.client.send("POST", CHAT, request(true));
    call.head();
    sleep_ms(500);
    let events = call.finish().events();
    assert!(events.into_iter().eq((0..1_500).map(word).chain([finish()])));
}

#[test]
fn a_compressed_reply_that_never_gives_a_byte_runs_out_of_time() {
    let (upstream, tacho) = rig("compatible", "[timeouts]\nfirst_token = \"300ms\"");
    upstream.answer(|wire| {
        let empty_blocks = [0, 0, 0, 0xff, 0xff].repeat(100_000);
        wire.head(200, "content-encoding: deflate\r\n").chunk([0x78, 0x01]);
        while wire.chunk(&empty_blocks).is_open() {}
    });
    tacho.chat(request(false)).assert_error(504, "first_token_timeout");
}
