use serde_json::json;

use super::*;
use crate::api::dialect::{LLAMA_CPP, OPENAI};

fn sent(from: Route, mut body: Value, dialect: &Dialect) -> Value {
    body["model"] = "m".into();
    let mut sent = parsed(&translated(from, body, dialect).unwrap().request.body);
    sent.as_object_mut().unwrap().remove("model");
    sent
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"type": "function", "id": id, "function": {"name": name, "arguments": arguments}})
}

#[test]
fn messages_become_chat() {
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}});
    let given = json!({
        "max_tokens": 9, "stop_sequences": ["\n"], "top_k": 3, "seed": 1, "metadata": {"user_id": "u"},
        "system": [{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": "A"}, {"type": "text", "text": "B"}],
        "thinking": {"type": "enabled", "budget_tokens": 1_024},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"required": []}}},
        "tools": [{"name": "f", "description": "F", "input_schema": {"type": "object"}, "cache_control": {}}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true},
        "messages": [
            {"role": "user", "content": "\"é\""},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm", "signature": "s"}, {"type": "text", "text": "So"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "\n"}},
                {"type": "tool_use", "id": "2", "name": "f", "input": {}},
            ]},
            {"role": "system", "content": "Late"},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "One"}, image]},
                {"type": "tool_result", "tool_use_id": "2", "content": "Two", "is_error": true},
            ]},
        ],
    });
    let expected = json!({
        "max_tokens": 9, "stop": ["\n"], "top_k": 3, "seed": 1,
        "chat_template_kwargs": {"enable_thinking": true, "reasoning_effort": "low"},
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"required": []}, "strict": true}},
        "tools": [{"type": "function", "function": {"name": "f", "description": "F", "parameters": {"type": "object"}}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}}, "parallel_tool_calls": false,
        "messages": [
            {"role": "system", "content": "A\n\nB"},
            {"role": "user", "content": "\"é\""},
            {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": [call("1", "f", r#"{"a":"\n"}"#), call("2", "f", "{}")]},
            {"role": "tool", "tool_call_id": "1", "content": "One"},
            {"role": "tool", "tool_call_id": "2", "content": "Error: Two"},
            {"role": "user", "content": [{"type": "text", "text": "Late"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]},
        ],
    });
    assert_eq!(sent(Route::Messages, given.clone(), &LLAMA_CPP), expected);

    let hosted = sent(Route::Messages, given, &OPENAI);
    assert_eq!(
        (&hosted["max_completion_tokens"], &hosted["reasoning_effort"]),
        (&json!(9), &json!("low"))
    );
    assert!(hosted["messages"][2].get("reasoning_content").is_none());
}

#[test]
fn responses_become_chat() {
    let given = json!({
        "instructions": "A", "max_output_tokens": 9, "store": false, "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "none"}, "tool_choice": "required", "parallel_tool_calls": true,
        "text": {"format": {"type": "json_schema", "name": "n", "schema": {}, "strict": false}},
        "tools": [
            {"type": "namespace", "name": "ns", "tools": [{"type": "function", "name": "f", "parameters": {}, "strict": true}]},
            {"type": "custom", "name": "patch"},
        ],
        "input": [
            {"role": "developer", "content": "B"},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": "u", "detail": "low"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "encrypted_content": "theirs"},
            {"role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
            {"type": "function_call", "call_id": "1", "namespace": "ns", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "a\n"},
            {"type": "function_call_output", "call_id": "1", "output": "One"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "Two"}]},
        ],
    });
    let input = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
    let expected = json!({
        "max_tokens": 9, "chat_template_kwargs": {"enable_thinking": false}, "tool_choice": "required", "parallel_tool_calls": true,
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {}, "strict": false}},
        "tools": [
            {"type": "function", "function": {"name": "ns__f", "parameters": {}, "strict": true}},
            {"type": "function", "function": {"name": "patch", "parameters": input}},
        ],
        "messages": [
            {"role": "system", "content": "A\n\nB"},
            {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "u", "detail": "low"}}]},
            {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": [call("1", "ns__f", "{}"), call("2", "patch", r#"{"input":"a\n"}"#)]},
            {"role": "tool", "tool_call_id": "1", "content": "One"},
            {"role": "tool", "tool_call_id": "2", "content": "Two"},
        ],
    });
    assert_eq!(sent(Route::Responses, given.clone(), &LLAMA_CPP), expected);
    assert_eq!(sent(Route::Responses, given, &OPENAI)["reasoning_effort"], "none");
}

#[test]
fn chat_becomes_messages_and_only_signed_thinking_goes_along() {
    let sealed = json!({"type": "thinking", "thinking": "Hm", "signature": "s"});
    let given = json!({
        "stop": "x", "user": "u", "n": 1, "presence_penalty": 0, "reasoning_effort": "high", "stream": true,
        "stream_options": {"include_usage": true}, "tool_choice": "required", "parallel_tool_calls": false,
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [
            {"role": "system", "content": "A"},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]},
            {"role": "assistant", "content": "", "reasoning_content": "Unsigned", "thinking_blocks": [sealed, {"type": "thinking", "signature": ""}],
             "tool_calls": [call("f:1", "f", ""), call("2", "f", "{\"cut")]},
            {"role": "tool", "tool_call_id": "f:1", "content": "One"},
            {"role": "tool", "tool_call_id": "2", "content": ""},
            {"role": "system", "content": "Late"},
        ],
    });
    let text = |text| json!({"type": "text", "text": text});
    let expected = json!({
        "max_tokens": 999, "stop_sequences": ["x"], "metadata": {"user_id": "u"}, "stream": true,
        "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"},
        "cache_control": {"type": "ephemeral"},
        "system": [{"type": "text", "text": "A", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": true},
        "messages": [
            {"role": "user", "content": [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]},
            {"role": "assistant", "content": [
                sealed, {"type": "tool_use", "id": "f_1", "name": "f", "input": {}},
                {"type": "tool_use", "id": "2", "name": "f", "input": {"invalid_json": "{\"cut"}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "f_1", "content": [text("One")]},
                {"type": "tool_result", "tool_use_id": "2", "content": []}, text("Late"),
            ]},
        ],
    });
    assert_eq!(sent(Route::Chat, given, &ANTHROPIC), expected);
}

#[test]
fn a_conversation_keeps_its_prefix_however_a_client_rewrites_it() {
    let turn = |number: u32, messages: &[Value]| {
        let system = json!([{"type": "text", "text": format!("x-anthropic-billing-header: {number}")}, {"type": "text", "text": "A"}]);
        let sent = sent(
            Route::Messages,
            json!({"max_tokens": 1, "system": system, "messages": messages}),
            &LLAMA_CPP,
        );
        sent["messages"].as_array().unwrap().clone()
    };
    let marked = json!({"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]});
    let [user, system, answer] =
        ["user", "system", "assistant"].map(|role| json!({"role": role, "content": "Hi"}));
    let first = turn(1, &[marked.clone(), system.clone()]);
    let second = turn(2, &[user, system.clone(), answer, system, marked]);
    assert!(first.len() == 2 && second.len() == 4 && second.starts_with(&first));
}

#[test]
fn schemas_and_numbers_keep_their_bytes() {
    let schema = r#"{"z": 1.10, "a": 12345678901234567890123, "s": "\u00e9\ud800"}"#;
    let body = format!(
        r#"{{"model":"m","max_tokens":1,"messages":[],"tools":[{{"name":"f","input_schema":{schema}}}]}}"#
    );
    let sent = translated(Route::Messages, body, &LLAMA_CPP).unwrap().request.body;
    assert!(String::from_utf8_lossy(&sent).contains(schema));
}

#[test]
fn what_cannot_be_translated_is_refused_by_name() {
    let user = |block| json!({"messages": [{"role": "user", "content": [block]}]});
    let cases = [
        (
            Route::Messages,
            json!({"tools": [{"type": "web_search_20250305", "name": "w"}], "tool_choice": {"type": "tool", "name": "w"}}),
            "tool_choice",
        ),
        (Route::Messages, json!({"mcp_servers": [{}]}), "mcp_servers"),
        (Route::Messages, user(json!({"type": "container_upload"})), "messages[0].content[0]"),
        (
            Route::Messages,
            user(json!({"type": "image", "source": {"type": "file"}})),
            "messages[0].content[0].source",
        ),
        (Route::Messages, user(json!({"type": "text", "text": 1})), "messages[0].content[0].text"),
        (
            Route::Messages,
            json!({"messages": [{"role": "tool", "content": ""}]}),
            "messages[0].role",
        ),
        (Route::Messages, json!({"n": 2}), "n"),
        (Route::Responses, json!({"previous_response_id": "r"}), "previous_response_id"),
        (Route::Responses, json!({"conversation": "c"}), "conversation"),
        (Route::Responses, json!({"background": true}), "background"),
        (
            Route::Responses,
            json!({"tools": [{"type": "web_search"}], "tool_choice": "required"}),
            "tool_choice",
        ),
        (Route::Responses, json!({"input": [{"id": "stored"}]}), "input[0]"),
        (Route::Responses, json!({"input": null}), "input"),
        (Route::Responses, json!({"include": ["message.output_text.logprobs"]}), "include[0]"),
        (Route::Chat, json!({"n": 2}), "n"),
        (Route::Chat, json!({"logprobs": true}), "logprobs"),
        (Route::Chat, json!({"response_format": {"type": "json_object"}}), "response_format"),
    ];
    for (route, more, param) in cases {
        let mut body = match route {
            Route::Responses => json!({"model": "m", "input": "Hi"}),
            _ => json!({"model": "m", "max_tokens": 1, "messages": []}),
        };
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let error =
            translated(route, body, if route == Route::Chat { &ANTHROPIC } else { &LLAMA_CPP })
                .err()
                .expect(param);
        assert!(
            error.status == 400
                && error.param.as_deref() == Some(param)
                && error.message.contains(param),
            "{error}"
        );
    }
}

#[test]
fn a_speaker_s_name_is_reported_as_left_out() {
    for (role, expected) in [("user", &["messages.name"][..]), ("tool", &[])] {
        let message = json!({"role": role, "name": "ann", "tool_call_id": "1", "content": "Hi"});
        let body = json!({"model": "m", "messages": [message]}).to_string();
        let chat = Request::inspect(Route::Chat, body.into(), 64).unwrap();
        for route in [Route::Messages, Route::Responses] {
            let translated = request(&chat, Destination::new(route, &OPENAI, 9, 64)).unwrap();
            assert_eq!(translated.ignored, expected);
        }
    }
}
