use serde_json::{Value, json};

use super::*;
use crate::api::dialect::COMPATIBLE;

fn text_of(route: Route, chunks: &[String]) -> Result<String, Malformed> {
    let mut reassembly = Reassembly::new(route, &COMPATIBLE);
    for chunk in chunks {
        reassembly.add(chunk.as_bytes(), &Reply::read(chunk.as_bytes())?)?;
    }
    Ok(String::from_utf8(reassembly.finish(None)).unwrap())
}

fn reply_of(route: Route, chunks: &[Value]) -> Value {
    let chunks: Vec<_> = chunks.iter().map(Value::to_string).collect();
    serde_json::from_str(&text_of(route, &chunks).unwrap()).unwrap()
}

fn message_of(deltas: &[Value]) -> Value {
    let chunks: Vec<_> =
        deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]})).collect();
    reply_of(Route::Chat, &chunks)["choices"][0]["message"].take()
}

fn calls_of(fragments: &[Value]) -> Value {
    let deltas: Vec<_> = fragments.iter().map(|call| json!({"tool_calls": [call]})).collect();
    message_of(&deltas)["tool_calls"].take()
}

#[test]
fn top_level_fields_follow_their_rules() {
    let reply = reply_of(
        Route::Chat,
        &[
            json!({"id": "", "created": 0, "model": "", "object": "", "choices": [], "prompt_filter_results": [1]}),
            json!({"id": "a", "created": 5, "model": "m", "object": "chat.completion.chunk", "usage": null,
                   "obfuscation": "xx", "system_fingerprint": "fp", "choices": [{"index": 0, "delta": {"content": "x"}}]}),
            json!({"id": "b", "created": 6, "system_fingerprint": null, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}),
            json!({"id": "", "choices": [], "usage": {"completion_tokens": 1}}),
            json!({"choices": [{"index": 0, "finish_reason": null}], "usage": null}),
        ],
    );
    let expected = json!({
        "id": "a", "created": 5, "model": "m", "object": "chat.completion", "system_fingerprint": "fp",
        "prompt_filter_results": [1], "usage": {"completion_tokens": 1},
        "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "x"}}],
    });
    assert_eq!(reply, expected);
}

#[test]
fn text_appends_under_the_name_it_came_with_and_the_role_is_set_once() {
    let message = message_of(&[
        json!({"role": "assistant", "reasoning": "h", "reasoning_content": "h", "refusal": null}),
        json!({"role": "assistant", "reasoning": "h", "reasoning_content": "h"}),
    ]);
    let expected = json!({"role": "assistant", "content": null, "refusal": null, "reasoning": "hh", "reasoning_content": "hh"});
    assert_eq!(message, expected);
}

#[test]
fn interleaved_tool_calls_stay_apart() {
    let calls = calls_of(&[
        json!({"index": 0, "id": "a", "type": "function", "function": {"name": "f", "arguments": ""}}),
        json!({"index": 1, "id": "b", "type": "function", "function": {"name": "g", "arguments": ""}}),
        json!({"index": 0, "function": {"arguments": "{\"x\":"}}),
        json!({"index": 1, "id": "", "function": {"name": "", "arguments": "{\"y\":"}}),
        json!({"index": 0, "id": "a", "type": "function", "function": {"name": "f", "arguments": "1}"}}),
        json!({"index": 1, "function": {"arguments": "2}"}}),
    ]);
    let expected = json!([
        {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{\"x\":1}"}},
        {"id": "b", "type": "function", "function": {"name": "g", "arguments": "{\"y\":2}"}},
    ]);
    assert_eq!(calls, expected);
}

#[test]
fn a_new_id_opens_a_call_whatever_the_index_and_a_lone_signature_survives() {
    for index in [json!(0), json!(null)] {
        let calls = calls_of(&[
            json!({"index": index, "id": "a", "function": {"name": "f", "arguments": "{}"}}),
            json!({"index": index, "id": "b", "function": {"name": "g", "arguments": "{}"}}),
            json!({"index": index, "extra_content": {"google": {"thought_signature": "sig"}}}),
        ]);
        assert_eq!(calls[0], json!({"id": "a", "function": {"name": "f", "arguments": "{}"}}));
        assert_eq!(calls[1]["extra_content"]["google"]["thought_signature"], "sig");
    }
}

#[test]
fn choices_and_their_logprobs_accumulate_apart() {
    let chunk = |index: u32, token: &str| {
        json!({"choices": [{"delta": {"content": token}, "logprobs": {"content": [{"token": token}], "refusal": null},
                            "token_ids": [index], "index": index}]})
    };
    let reply =
        reply_of(Route::Chat, &[chunk(1, "c"), chunk(0, "a"), chunk(1, "d"), chunk(0, "b")]);
    let second = json!({
        "index": 1, "message": {"role": "assistant", "content": "cd"}, "token_ids": [1, 1],
        "logprobs": {"content": [{"token": "c"}, {"token": "d"}], "refusal": null},
    });
    assert_eq!(reply["choices"][0]["message"]["content"], "ab");
    assert_eq!(reply["choices"][1], second);
}

#[test]
fn completions_append_their_text() {
    let chunk = |text: &str| json!({"choices": [{"index": 0, "text": text, "logprobs": {"tokens": [text]}}]});
    let expected = json!({"object": "text_completion", "choices": [{"index": 0, "text": "aa", "logprobs": {"tokens": ["a", "a"]}}]});
    assert_eq!(reply_of(Route::Completions, &[chunk("a"), chunk("a")]), expected);
}

#[test]
fn unknown_fields_are_kept() {
    let message = message_of(&[
        json!({"channel": "final", "thought": "a", "notes": [1], "n": 1}),
        json!({"channel": "final", "thought": "b", "notes": [2], "n": 2}),
    ]);
    let expected = json!({"role": "assistant", "content": null, "channel": "final", "thought": "ab", "notes": [1, 2], "n": 2});
    assert_eq!(message, expected);
}

#[test]
fn content_that_mixes_strings_and_parts_becomes_parts() {
    let thinking = json!({"type": "thinking", "thinking": []});
    let message = message_of(&[
        json!({"content": ""}),
        json!({"content": [thinking]}),
        json!({"content": "a"}),
    ]);
    assert_eq!(message["content"], json!([thinking, {"type": "text", "text": "a"}]));
}

#[test]
fn numbers_and_split_surrogates_keep_their_bytes() {
    let chunks = [
        r#"{"seed":12345678901234567890123,"choices":[{"delta":{"content":"\ud83d"}}]}"#.to_owned(),
        r#"{"choices":[{"delta":{"content":"\ude42"}}]}"#.to_owned(),
    ];
    let text = text_of(Route::Chat, &chunks).unwrap();
    assert!(
        text.contains("12345678901234567890123") && text.contains(r#""\ud83d\ude42""#),
        "{text}"
    );
}

#[test]
fn endless_new_fields_or_calls_are_an_error() {
    let fields: Vec<_> = (0..300).map(|n| format!(r#"{{"f{n}":1}}"#)).collect();
    let call = |n| format!(r#"{{"choices":[{{"delta":{{"tool_calls":[{{"index":{n}}}]}}}}]}}"#);
    let calls: Vec<_> = (0..1100).map(call).collect();
    for chunks in [fields, calls] {
        assert_eq!(text_of(Route::Chat, &chunks), Err(Malformed::TooManyParts));
    }
}

#[test]
fn the_items_of_a_list_merge_by_their_index() {
    let piece = |fields: Value| {
        let mut entry = json!({"type": "reasoning.text", "format": "v1", "index": 0});
        entry.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        json!({"reasoning_details": [entry]})
    };
    let message = message_of(&[
        json!({"reasoning_details": []}),
        piece(json!({"text": "ha", "signature": null})),
        piece(json!({"text": "ha"})),
        piece(json!({"signature": "c2ln"})),
        piece(json!({"type": "reasoning.encrypted", "data": "ZGF0YQ"})),
        json!({"reasoning_details": []}),
    ]);
    let expected = json!([
        {"type": "reasoning.text", "format": "v1", "index": 0, "text": "haha", "signature": "c2ln"},
        {"type": "reasoning.encrypted", "format": "v1", "index": 0, "data": "ZGF0YQ"},
    ]);
    assert_eq!(message["reasoning_details"], expected);
}

#[test]
fn a_later_chunk_wipes_and_doubles_nothing() {
    let cited = json!([{"type": "url_citation", "url": "a"}]);
    let verdict = |name: &str, filtered| json!({name: {"filtered": filtered}});
    let reply = reply_of(
        Route::Chat,
        &[
            json!({"citations": ["a"], "choices": [{"delta": {"annotations": cited}, "content_filter_results": verdict("hate", true)}]}),
            json!({"citations": ["a"], "choices": [{"delta": {"annotations": cited}, "content_filter_results": verdict("code", false)}]}),
            json!({"citations": [], "choices": [{"delta": {"annotations": []}, "content_filter_results": {}, "finish_reason": "length"}]}),
            json!({"choices": [{"content_filter_results": verdict("hate", false), "content_filter_offsets": {}, "finish_reason": "stop"}]}),
        ],
    );
    let choice = json!({
        "index": 0, "finish_reason": "length",
        "message": {"role": "assistant", "content": null, "annotations": cited},
        "content_filter_results": {"hate": {"filtered": true}, "code": {"filtered": false}},
    });
    assert_eq!(
        reply,
        json!({"object": "chat.completion", "citations": ["a"], "choices": [choice]})
    );
}

#[test]
fn usage_stands_where_a_blocking_reply_has_it() {
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 4});
    let in_choice = reply_of(Route::Chat, &[json!({"choices": [{"delta": {}, "usage": usage}]})]);
    assert_eq!((&in_choice["usage"], in_choice["choices"][0].get("usage")), (&usage, None));
    let chunks = [json!({"x_groq": {"id": "r"}}), json!({"x_groq": {"usage": usage}})];
    let of_groq = reply_of(Route::Chat, &chunks);
    assert_eq!((&of_groq["usage"], &of_groq["x_groq"]), (&usage, &json!({"id": "r"})));
}

#[test]
fn a_turn_of_calls_finishes_as_stop_only_if_the_tool_was_named() {
    let call = json!({"id": "c", "function": {"name": "f", "arguments": "{}"}});
    let chunk = json!({"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "stop"}]})
        .to_string();
    for (is_named, reason) in [(false, "tool_calls"), (true, "stop")] {
        let mut reassembly = Reassembly::new(Route::Chat, &COMPATIBLE).forcing_one_tool(is_named);
        reassembly.add(chunk.as_bytes(), &Reply::read(chunk.as_bytes()).unwrap()).unwrap();
        let reply: Value = serde_json::from_slice(&reassembly.finish(None)).unwrap();
        assert_eq!(reply["choices"][0]["finish_reason"], reason);
    }
}
