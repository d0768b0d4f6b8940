//! Replies that are held to a schema, and calls.

use super::*;

#[tokio::test]
async fn even_random_weights_keep_to_a_schema() {
    let schema = json!({"type": "object", "required": ["why", "ok"], "additionalProperties": false,
                        "properties": {"why": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}}});
    let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}});
    for model in ["llama3", "qwen2", "qwen3"] {
        let asked = chat(
            json!({"response_format": format, "n": 4, "max_tokens": 200, "reasoning_effort": "none"}),
        );
        let reply = both_ways(&engine(model), CHAT, asked).await;
        for choice in 0..4 {
            let answer: Value = serde_json::from_str(content(&reply, choice)).unwrap();
            assert!(
                content(&reply, choice).starts_with("{\"why\": \"") && answer["ok"].is_boolean(),
                "{reply}"
            );
            assert_eq!(reply["choices"][choice]["finish_reason"], "stop");
        }
    }
}

#[tokio::test]
async fn a_required_call_is_made_in_each_model_s_own_style() {
    for model in ["llama3", "qwen2", "qwen3"] {
        let engine = engine(model);
        let asked =
            chat(json!({"tools": tools(), "max_tokens": 200, "n": 3, "reasoning_effort": "none"}));
        let named = json!({"tool_choice": {"type": "function", "function": {"name": "add"}}});
        for choice in both_ways(&engine, CHAT, with(asked.clone(), named)).await["choices"]
            .as_array()
            .unwrap()
        {
            let [call] = &choice["message"]["tool_calls"].as_array().unwrap()[..] else {
                panic!("{choice}")
            };
            let arguments: Value =
                serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap();
            assert!(
                arguments["b"].as_u64().unwrap() < 10
                    && ["x\"y", "日本"].contains(&arguments["a"].as_str().unwrap())
            );
            assert_eq!(
                json!([
                    call["function"]["name"],
                    choice["message"]["content"],
                    choice["finish_reason"]
                ]),
                json!(["add", null, "tool_calls"])
            );
        }
        let any = both_ways(
            &engine,
            CHAT,
            with(asked.clone(), json!({"tool_choice": "required", "parallel_tool_calls": false})),
        )
        .await;
        assert_eq!(any["choices"][0]["message"]["tool_calls"].as_array().unwrap().len(), 1);
        both_ways(
            &engine,
            CHAT,
            with(asked, json!({"parallel_tool_calls": false, "max_tokens": 30})),
        )
        .await;
    }
}

#[tokio::test]
async fn a_call_that_the_model_chooses_keeps_to_a_strict_schema() {
    let (engine, mut tools) = (engine("qwen2"), tools());
    tools[0]["function"]["strict"] = true.into();
    let eager = json!({engine.vocabulary.encode_plain("<tool_call>")[0].to_string(): 100});
    let reply = both_ways(
        &engine,
        CHAT,
        chat(json!({"tools": tools, "logit_bias": eager, "max_tokens": 150})),
    )
    .await;
    let calls = reply["choices"][0]["message"]["tool_calls"].as_array().unwrap();
    assert!(
        calls.len() > 1
            && serde_json::from_str::<Value>(calls[0]["function"]["arguments"].as_str().unwrap())
                .is_ok(),
        "{reply}"
    );
}

#[tokio::test]
async fn reasoning_comes_before_a_constrained_answer_and_is_counted() {
    let engine = engine("qwen3");
    let [open, close] =
        ["<think>", "</think>"].map(|tag| engine.vocabulary.encode_plain(tag)[0].to_string());
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": 7}}});
    let asked = json!({"logit_bias": {open: 100, close: 60}, "frequency_penalty": 2, "response_format": format, "max_tokens": 200});
    let reply = both_ways(&engine, CHAT, chat(asked)).await;
    assert!(
        reply["choices"][0]["message"]["reasoning_content"]
            .as_str()
            .unwrap()
            .starts_with("<think>"),
        "{reply}"
    );
    assert_eq!(content(&reply, 0), "7");
    assert!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"].as_u64() > Some(10));
}

#[tokio::test]
async fn no_shape_of_schema_overflows_a_stack_or_counts_as_the_engine_s_fault() {
    let engine = engine("qwen2");
    let chain = |links: usize, link: fn(Value) -> Value| {
        let each = (0..links)
            .map(|at| (format!("d{at}"), link(json!({"$ref": format!("#/$defs/d{}", at + 1)}))));
        json!({"$ref": "#/$defs/d0", "$defs": each.chain([(format!("d{links}"), json!({"type": "integer"}))]).collect::<Value>()})
    };
    let flat = |count| json!({"type": "object", "properties": (0..count).map(|at| (format!("p{at}"), true)).collect::<Value>()});
    let schemas = [
        chain(999, |next| next),
        chain(9_000, |next| next),
        chain(999, |next| json!({"allOf": [next, {"type": "integer"}]})),
        chain(999, |next| json!({"properties": {"a": next}})),
        flat(900),
        flat(9_900),
        json!({"type": "string", "pattern": "(".repeat(20_000) + &")".repeat(20_000)}),
    ];
    for schema in schemas {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        let (status, text) =
            send(&engine, CHAT, &chat(json!({"response_format": format, "max_tokens": 4}))).await;
        assert!(status == 200 || (status == 400 && text.contains("cannot be enforced")), "{text}");
    }
}

#[tokio::test]
async fn only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced() {
    let engine = engine("qwen2");
    for odd in [
        json!({"type": "array", "uniqueItems": true}),
        json!({"type": "string", "pattern": "(?=a)"}),
    ] {
        for (is_strict, status) in [(false, 200), (true, 400)] {
            let function =
                json!({"name": "f", "strict": is_strict, "parameters": {"properties": {"a": odd}}});
            let asked = json!({"tools": [{"type": "function", "function": function}], "tool_choice": "required"});
            assert_eq!(send(&engine, CHAT, &chat(asked)).await.0, status, "{odd}");
        }
    }
}

#[tokio::test]
async fn a_completion_keeps_to_a_schema() {
    let asked = json!({"prompt": "a", "json_schema": {"const": [1, true]}});
    assert_eq!(
        reply(&engine("qwen3"), COMPLETIONS, &asked).await["choices"][0]["text"],
        "[1, true]"
    );
}
