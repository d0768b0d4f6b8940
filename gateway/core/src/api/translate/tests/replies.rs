use fastrand::Rng;
use serde_json::json;

use super::*;
use crate::api::dialect::COMPATIBLE;
use crate::wire::sse::Framer;

const COUNTS: Counts =
    Counts { input: 1_000, cached: Some(900), cache_write: Some(90), output: 7, reasoning: None };

/// A block: its kind, which is a call's name, and its text.
type Said = (String, String);

fn text(random: &mut Rng) -> String {
    (0..random.usize(1..6))
        .map(|_| random.choice(["a", " ", "\"", "\\", "}", "{", "\n", "é", "😀"]).unwrap())
        .collect::<String>()
}

fn pieces(text: &str, random: &mut Rng) -> Vec<String> {
    let mut pieces = vec![String::new()];
    for letter in text.chars() {
        pieces.last_mut().unwrap().push(letter);
        pieces.extend(random.bool().then(String::new));
    }
    pieces
}

/// What a model says, and the deltas in which an engine with random habits sends that.
fn speech(random: &mut Rng) -> (Vec<Said>, Vec<Value>) {
    let (mut said, mut deltas, mut calls) = (Vec::<Said>::new(), Vec::new(), 0);
    let (are_interleaved, has_index) =
        random.choice([(true, true), (false, true), (false, false)]).unwrap();
    for _ in 0..random.usize(0..5) {
        let kind = random.choice(["text", "reasoning", "calls"]).unwrap();
        if kind != "calls" {
            let text = text(random);
            let names: &[&str] = if kind == "text" {
                &["content"]
            } else {
                random
                    .choice([
                        &["reasoning"][..],
                        &["reasoning_content"],
                        &["reasoning", "reasoning_content"],
                    ])
                    .unwrap()
            };
            deltas.extend(
                pieces(&text, random).iter().map(|piece| {
                    names.iter().map(|name| (*name, piece.clone())).collect::<Value>()
                }),
            );
            match said.last_mut() {
                Some(last) if last.0 == kind => last.1 += &text,
                _ => said.push((kind.into(), text)),
            }
            continue;
        }
        let mut unsent = Vec::new();
        for _ in 0..random.usize(1..4) {
            let arguments = if random.u8(..4) == 0 {
                String::new()
            } else {
                json!({text(random): [text(random), {}]}).to_string()
            };
            let (name, index) = (format!("f{calls}"), has_index.then_some(calls));
            let head =
                json!({"index": index, "id": format!("id{calls}"), "function": {"name": name}});
            let rest = pieces(&arguments, random)
                .into_iter()
                .map(|piece| json!({"index": index, "function": {"arguments": piece}}));
            if are_interleaved {
                deltas.push(json!({"tool_calls": [head]}));
                unsent.push(rest.rev().collect::<Vec<_>>());
            } else {
                deltas.extend(
                    [head].into_iter().chain(rest).map(|call| json!({"tool_calls": [call]})),
                )
            }
            said.push((name, if arguments.is_empty() { "{}".into() } else { arguments }));
            calls += 1;
        }
        while !unsent.is_empty() {
            let at = random.usize(..unsent.len());
            deltas.push(json!({"tool_calls": [unsent[at].pop()]}));
            unsent.retain(|queue| !queue.is_empty());
        }
    }
    (said, deltas)
}

/// The client's bytes, when the upstream's come cut at random.
fn run(
    client: Route,
    stream: bool,
    dialect: &Dialect,
    events: &[Value],
    random: &mut Rng,
) -> Vec<u8> {
    let body = match client {
        Route::Responses => json!({"model": "m", "input": "Hi", "stream": stream}),
        _ => json!({"model": "m", "max_tokens": 9, "messages": [], "stream": stream}),
    };
    let mut translation =
        Translation::new(translated(client, body, dialect).unwrap(), client, dialect, "7", 1);
    let bytes =
        events.iter().map(|event| format!("data: {event}\n\n")).collect::<String>().into_bytes();
    let (mut framer, mut out) = (Framer::new(1 << 20), Vec::new());
    for piece in bytes.chunks(random.usize(1..200)) {
        framer.push(piece);
        while let Some(frame) = framer.next_frame().unwrap() {
            translation.add(&frame.data().unwrap(), &mut out).unwrap();
        }
    }
    [out, translation.finish(COUNTS, 1).unwrap()].concat()
}

fn events_in(stream: &[u8]) -> Vec<Value> {
    let event = |frame: &str| {
        let (name, data) = frame.split_once("\ndata: ").unwrap();
        let event = parsed(data.as_bytes());
        assert_eq!(name.strip_prefix("event: "), event["type"].as_str());
        event
    };
    std::str::from_utf8(stream).unwrap().split_terminator("\n\n").map(event).collect()
}

fn word(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value}")).into()
}

/// Checks their order as it puts them together.
fn accumulate_message(events: &[Value]) -> Value {
    let [first, middle @ .., ending, last] = events else { panic!() };
    assert_eq!(
        [first, ending, last].map(|event| word(&event["type"])),
        ["message_start", "message_delta", "message_stop"]
    );
    let mut blocks = Vec::new();
    for block in middle.split_inclusive(|event| event["type"] == "content_block_stop") {
        let [start, deltas @ .., stop] = block else { panic!() };
        assert!(start["type"] == "content_block_start" && stop["type"] == "content_block_stop");
        assert!(block.iter().all(|event| event["index"] == blocks.len()));
        let mut whole = start["content_block"].clone();
        let (kind, field) = match &*word(&whole["type"]) {
            "text" => ("text_delta", "text"),
            "thinking" => ("thinking_delta", "thinking"),
            _ => ("input_json_delta", "partial_json"),
        };
        let deltas = match deltas {
            [rest @ .., last] if last["delta"]["type"] == "signature_delta" => {
                assert_eq!(kind, "thinking_delta");
                whole["signature"] = last["delta"]["signature"].clone();
                rest
            }
            all => all,
        };
        assert!(
            deltas
                .iter()
                .all(|event| event["type"] == "content_block_delta"
                    && event["delta"]["type"] == kind)
        );
        match deltas.iter().map(|event| word(&event["delta"][field])).collect::<String>() {
            text if field != "partial_json" => whole[field] = text.into(),
            json if !json.is_empty() => whole["input"] = parsed(json.as_bytes()),
            _ => {}
        }
        blocks.push(whole);
    }
    let mut message = first["message"].clone();
    (message["content"], message["usage"]) = (blocks.into(), ending["usage"].clone());
    message["stop_reason"] = ending["delta"]["stop_reason"].clone();
    message
}

fn accumulate_response(events: &[Value]) -> Value {
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let [first, _, middle @ .., last] = events else { panic!() };
    assert!(
        first["type"] == "response.created" && first["response"]["id"] == last["response"]["id"]
    );
    let mut items = Vec::new();
    for item in middle.split_inclusive(|event| event["type"] == "response.output_item.done") {
        let [added, inner @ .., done] = item else { panic!() };
        assert!(
            added["type"] == "response.output_item.added"
                && item.iter().all(|event| event["output_index"] == items.len())
        );
        assert!(inner.iter().all(|event| event["item_id"] == added["item"]["id"]));
        let (mut kinds, whole) = (
            inner
                .iter()
                .map(|event| word(&event["type"]).replace("response.", ""))
                .collect::<Vec<_>>(),
            &done["item"],
        );
        kinds.dedup();
        let around =
            |name| format!("content_part.added {name}.delta {name}.done content_part.done");
        let (expected, text) = match &*word(&whole["type"]) {
            "message" => (around("output_text"), &whole["content"][0]["text"]),
            "reasoning" => (around("reasoning_text"), &whole["content"][0]["text"]),
            _ => (
                "function_call_arguments.delta function_call_arguments.done".into(),
                &whole["arguments"],
            ),
        };
        assert_eq!(
            (
                kinds.join(" "),
                inner.iter().filter_map(|event| event["delta"].as_str()).collect::<String>()
            ),
            (expected, word(text))
        );
        items.push(whole.clone());
    }
    assert_eq!(last["response"]["output"], Value::from(items));
    last["response"].clone()
}

fn said_in(reply: &Value) -> Vec<Said> {
    let said = |block: &Value| match &*word(&block["type"]) {
        "text" => ("text".into(), word(&block["text"])),
        "thinking" => ("reasoning".into(), word(&block["thinking"])),
        "tool_use" => (word(&block["name"]), block["input"].to_string()),
        "message" => ("text".into(), word(&block["content"][0]["text"])),
        "reasoning" => ("reasoning".into(), word(&block["content"][0]["text"])),
        _ => (word(&block["name"]), word(&block["arguments"])),
    };
    reply["content"].as_array().or(reply["output"].as_array()).unwrap().iter().map(said).collect()
}

#[test]
fn any_chat_stream_becomes_valid_events_with_nothing_lost_and_the_blocking_reply_is_their_sum() {
    for seed in 0..400 {
        let random = &mut Rng::with_seed(seed);
        let ((said, deltas), is_cut) = (speech(random), random.bool());
        let mut chunks = deltas
            .into_iter()
            .map(|delta| json!({"choices": [{"delta": delta}]}))
            .collect::<Vec<_>>();
        chunks.push(json!({"choices": [{"delta": {}, "finish_reason": if is_cut { "length" } else { "stop" }}]}));
        let [message, response] = [Route::Messages, Route::Responses].map(|client| {
            let events = events_in(&run(client, true, &COMPATIBLE, &chunks, random));
            let reply = if client == Route::Messages {
                accumulate_message(&events)
            } else {
                accumulate_response(&events)
            };
            assert_eq!(said_in(&reply), said, "seed {seed}");
            assert_eq!(
                parsed(&run(client, false, &COMPATIBLE, &chunks, random)),
                reply,
                "seed {seed}"
            );
            reply
        });
        let has_calls = said.iter().any(|(kind, _)| kind.starts_with('f'));
        let reason = if is_cut {
            "max_tokens"
        } else if has_calls {
            "tool_use"
        } else {
            "end_turn"
        };
        assert_eq!(
            (&*word(&message["stop_reason"]), response["status"] == "incomplete"),
            (reason, is_cut)
        );
        assert_eq!(
            [&message["usage"]["input_tokens"], &response["usage"]["input_tokens"]],
            [10, 1_000]
        );
    }
}

#[test]
fn anthropic_s_signed_thinking_comes_back_exactly_through_chat_and_responses() {
    let block = |index: u32, start: Value, deltas: &[Value]| {
        let deltas = deltas
            .iter()
            .map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta}));
        let start = json!({"type": "content_block_start", "index": index, "content_block": start});
        [start]
            .into_iter()
            .chain(deltas)
            .chain([json!({"type": "content_block_stop", "index": index})])
            .collect::<Vec<_>>()
    };
    let redacted = json!({"type": "redacted_thinking", "data": "opaque"});
    let used = json!({"type": "tool_use", "id": "t", "name": "f", "input": {}});
    let events = [
        block(
            0,
            json!({"type": "thinking", "thinking": ""}),
            &[
                json!({"type": "thinking_delta", "thinking": "H\"m"}),
                json!({"type": "signature_delta", "signature": "s/g"}),
            ],
        ),
        block(1, redacted.clone(), &[]),
        block(2, used.clone(), &[json!({"type": "input_json_delta", "partial_json": ""})]),
        vec![json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}})],
    ];
    let [chat, response] = [Route::Chat, Route::Responses].map(|client| {
        parsed(&run(client, false, &ANTHROPIC, &events.concat(), &mut Rng::with_seed(1)))
    });
    let choice = &chat["choices"][0];
    assert!(
        choice["finish_reason"] == "tool_calls" && choice["message"]["reasoning_content"] == "H\"m"
    );
    assert_eq!(chat["usage"]["prompt_tokens"], 1_000);

    let replays = [
        (Route::Chat, json!({"model": "m", "messages": [choice["message"]]})),
        (Route::Responses, json!({"model": "m", "input": response["output"]})),
    ];
    for (route, replay) in replays {
        let sent = parsed(&translated(route, replay, &ANTHROPIC).unwrap().request.body);
        let thinking = json!({"type": "thinking", "thinking": "H\"m", "signature": "s/g"});
        assert_eq!(sent["messages"][0]["content"], json!([thinking, redacted, used]));
    }
}

#[test]
fn a_custom_tool_and_one_in_a_namespace_are_called_as_what_they_are() {
    let tools = json!([{"type": "custom", "name": "patch"}, {"type": "namespace", "name": "ns", "tools": [{"type": "function", "name": "f"}]}]);
    let request = translated(
        Route::Responses,
        json!({"model": "m", "input": "Hi", "tools": tools}),
        &COMPATIBLE,
    );
    let mut translation = Translation::new(request.unwrap(), Route::Responses, &COMPATIBLE, "7", 1);
    let calls = json!([{"function": {"name": "patch", "arguments": r#"{"input": "a\n"}"#}}, {"function": {"name": "ns__f", "arguments": {"x": 1}}}]);
    translation
        .add(
            json!({"choices": [{"message": {"tool_calls": calls}}]}).to_string().as_bytes(),
            &mut Vec::new(),
        )
        .unwrap();
    let output = parsed(&translation.finish(COUNTS, 1).unwrap())["output"].take();
    assert_eq!(
        [&output[0]["type"], &output[0]["input"], &output[0]["call_id"]],
        ["custom_tool_call", "a\n", "call_7_1"]
    );
    assert_eq!(
        [&output[1]["namespace"], &output[1]["name"], &output[1]["arguments"]],
        ["ns", "f", r#"{"x":1}"#]
    );
}
