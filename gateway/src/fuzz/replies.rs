//! Whatever an upstream says, the client gets valid JSON or an error, and the meter a finite reading.

use std::time::{Duration, Instant};

use http::StatusCode;
use tacho_core::api::accumulator::Accumulator;
use tacho_core::api::dialect::{self, ANTHROPIC, COMPATIBLE};
use tacho_core::api::endpoint::{Protocol, Route};
use tacho_core::api::fault::Fault;
use tacho_core::api::injected_filter::InjectedFieldFilter;
use tacho_core::api::reader::Reader;
use tacho_core::api::request::Request;
use tacho_core::api::rewrite::InjectedFields;
use tacho_core::api::translate::{self, Counts, Destination, Translation};
use tacho_core::meter::{Clock, Expected, Meter};

use super::framing::each_frame;
use super::{Choices, assert_json};

pub(super) fn reassembly(input: &[u8]) {
    let (mut choices, stream) = Choices::take(input);
    let route =
        choices.one_of(&[Route::Chat, Route::Completions, Route::Messages, Route::Responses]);
    let dialect = choices.one_of(&dialect::ALL).on(route);
    let is_chat = route.protocol() == Protocol::Chat;
    let [usage, running_usage, running_timings] = [(); 3].map(|()| choices.flag() && is_chat);
    let (count, each) = choices.one_of(&[(1, 1), (2, 2), (4, 2)]);
    let expected = Expected {
        generates: true,
        choices: count,
        choices_per_prompt: each,
        estimated_input_tokens: 9,
        is_all_text: true,
    };
    let mut filter =
        InjectedFieldFilter::new(InjectedFields { usage, running_usage, running_timings }, dialect);
    let mut meter = Meter::new(expected, dialect);
    let mut reader = Reader::new(route.protocol());
    let mut accumulator = Some(Accumulator::new(route, dialect));
    let mut passed = Vec::new();
    let started = Instant::now();
    let mut now = started;

    for status in [StatusCode::OK, StatusCode::BAD_REQUEST, StatusCode::INTERNAL_SERVER_ERROR] {
        Fault::read(stream, status, dialect);
    }
    if let Ok(whole) = &Reader::whole(route.protocol(), stream) {
        meter.observe_whole(whole);
    }
    each_frame(stream, usize::MAX, |frame| {
        // As in the relay, a frame with no data reaches the client.
        let Some(json) = frame.data() else {
            filter.release(&mut passed);
            return passed.extend(frame.raw);
        };
        let read = reader.event(&json);
        if is_chat {
            let in_full = Reader::whole(Protocol::Chat, &json)
                .map(|reply| (reply.choices, reply.usage_member, reply.timings_member));
            let quickly = read.as_ref().map(|reply| {
                (reply.choices.clone(), reply.usage_member.clone(), reply.timings_member.clone())
            });
            assert_eq!(quickly.ok(), in_full.ok(), "the short cut read it otherwise");
        }
        let Ok(chunk) = read else {
            // The relay would end here. What follows is read all the same, and must not pass for the start of a stream.
            passed.push(b'\n');
            return accumulator = None;
        };
        now += Duration::from_millis(3);
        meter.observe_chunk(&chunk, now);
        filter.pass(frame, &json, &chunk, &mut passed);
        accumulator.take_if(|accumulator| accumulator.add(&json, &chunk).is_err());
    });
    filter.release(&mut passed);
    assert_events(&passed);
    let clock = Clock { started, sent: started, ended: now };
    for reading in meter.complete(clock).into_iter().chain([meter.partial(clock)]) {
        let figures =
            format!("{:?}", (reading.ttft, reading.itl_ms, reading.speed, reading.engine));
        assert!(!["inf", "NaN", "(-"].iter().any(|word| figures.contains(word)), "{figures}");
        assert!(reading.tokens.cached_input <= reading.tokens.input, "{:?}", reading.tokens);
    }
    if let Some(accumulator) = accumulator.filter(|_| meter.is_finished(true)) {
        assert_json(&accumulator.finish(meter.summed_usage()));
    }
}

pub(super) fn translation(input: &[u8]) {
    let (mut choices, stream) = Choices::take(input);
    let (client, route, dialect) = choices.one_of(&[
        (Route::Messages, Route::Chat, &COMPATIBLE),
        (Route::Responses, Route::Chat, &COMPATIBLE),
        (Route::Chat, Route::Messages, &ANTHROPIC),
        (Route::Responses, Route::Messages, &ANTHROPIC),
        (Route::Messages, Route::Responses, &COMPATIBLE),
        (Route::Chat, Route::Responses, &COMPATIBLE),
    ]);
    let is_streamed = choices.flag();
    let asked = match client {
        Route::Responses => r#""input":"Hi","tools":[{"type":"custom","name":"patch"}]"#,
        _ => r#""messages":[{"role":"user","content":"Hi"}],"max_tokens":9"#,
    };
    let body = format!(r#"{{"model":"m","stream":{is_streamed},{asked}}}"#);
    let request = Request::inspect(client, body.into(), 8).expect("it is valid");
    let to = Destination::new(route, dialect, 9, 8);
    let translated = translate::request(&request, to).expect("it can be translated");
    let mut translation = Some(Translation::new(translated, client, dialect, "1", 1));
    let mut out = Vec::new();

    let mut reader = Reader::new(route.protocol());
    let mut add = |json: &[u8]| {
        translation.take_if(|translation| {
            reader.event(json).is_err() || translation.add(json, &mut out).is_err()
        });
    };
    if stream.starts_with(b"{") {
        add(stream);
    } else {
        each_frame(stream, usize::MAX, |frame| {
            frame.data().iter().filter(|data| ***data != *b"[DONE]").for_each(|data| add(data))
        });
    }
    assert_events(&out);
    match translation.map(|mut translation| {
        translation.finish(Counts { input: 9, cached: Some(3), output: 2, ..Counts::default() }, 1)
    }) {
        Some(Ok(last)) if is_streamed => assert_events(&last),
        Some(Ok(whole)) => assert_json(&whole),
        _ => {}
    }
}

fn assert_events(stream: &[u8]) {
    each_frame(stream, usize::MAX, |frame| {
        frame.data().iter().filter(|data| ***data != *b"[DONE]").for_each(|data| assert_json(data));
    });
}
