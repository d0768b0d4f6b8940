//! What an agent's tool loop needs of a translation: names, ids and opaque state that come back as they went.

use serde_json::json;

use super::*;
use crate::api::dialect::{
    COMPATIBLE, DEEPSEEK, GEMINI, GROQ, LLAMA_CPP, MISTRAL, OLLAMA, OPENAI, OPENROUTER, SGLANG,
    VLLM,
};

fn sent(from: Route, body: &Value, dialect: &Dialect) -> Value {
    parsed(&translated(from, body, dialect).unwrap().request.body)
}

/// What the client gets for a chat upstream's blocking reply with this message.
fn answer(from: Route, body: &Value, dialect: &Dialect, message: Value) -> Value {
    let mut translation =
        Translation::new(translated(from, body, dialect).unwrap(), from, dialect, "7", 1);
    let reply = json!({"choices": [{"message": message, "finish_reason": "stop"}]});
    translation.add(reply.to_string().as_bytes(), &mut Vec::new()).unwrap();
    parsed(&translation.finish(Counts::default(), 1).unwrap())
}

fn asking(from: Route, tool: &str) -> Value {
    let hi = json!([{"role": "user", "content": "Hi"}]);
    match from {
        Route::Messages => {
            json!({"model": "m", "max_tokens": 9, "messages": hi, "tools": [{"name": tool, "input_schema": {}}]})
        }
        _ => json!({"model": "m", "input": hi, "tools": [{"type": "function", "name": tool}]}),
    }
}

/// The chat messages of the turn after `message`, for an agent that sends back what it got, with a result.
fn next_turn(from: Route, dialect: &Dialect, message: Value) -> Value {
    let mut body = asking(from, "ls");
    let reply = answer(from, &body, dialect, message);
    if from == Route::Messages {
        assert_eq!(reply["stop_reason"], "tool_use");
        let call = reply["content"]
            .as_array()
            .unwrap()
            .iter()
            .find(|block| block["type"] == "tool_use")
            .unwrap();
        assert!(call["id"].as_str().unwrap().chars().all(tool_names::is_word_letter), "{call}");
        let result = json!({"type": "tool_result", "tool_use_id": call["id"], "content": "a.txt"});
        let turns = [
            json!({"role": "assistant", "content": reply["content"]}),
            json!({"role": "user", "content": [result]}),
        ];
        body["messages"].as_array_mut().unwrap().extend(turns);
    } else {
        let output = reply["output"].as_array().unwrap();
        let call = output.iter().find(|item| item["type"] == "function_call").unwrap();
        let result =
            json!({"type": "function_call_output", "call_id": call["call_id"], "output": "a.txt"});
        body["input"].as_array_mut().unwrap().extend(output.iter().cloned().chain([result]));
    }
    sent(from, &body, dialect)["messages"].take()
}

fn call(id: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": "ls", "arguments": "{}"}})
}

const CLIENTS: [Route; 2] = [Route::Messages, Route::Responses];

#[test]
fn a_provider_s_opaque_state_comes_back_as_it_went() {
    let mut signed = call("c1");
    signed["extra_content"] = json!({"google": {"thought_signature": "c2ln/+=="}});
    let details = json!([{"type": "reasoning.encrypted", "data": "e/+=", "index": 0}]);
    for from in CLIENTS {
        for dialect in [&GEMINI, &COMPATIBLE] {
            let messages = next_turn(from, dialect, json!({"tool_calls": [signed]}));
            assert_eq!(messages[1]["tool_calls"], json!([signed]), "{from:?}");
        }
        let message = json!({"reasoning_details": details, "tool_calls": [call("c1")]});
        assert_eq!(
            next_turn(from, &OPENROUTER, message)[1]["reasoning_details"],
            details,
            "{from:?}"
        );
    }
}

#[test]
fn reasoning_goes_back_under_the_name_that_the_upstream_reads() {
    let cases = [
        (&COMPATIBLE, "reasoning", Some("reasoning")),
        (&COMPATIBLE, "reasoning_content", Some("reasoning_content")),
        (&VLLM, "reasoning", Some("reasoning")),
        (&OLLAMA, "reasoning", Some("reasoning")),
        (&GROQ, "reasoning", Some("reasoning")),
        (&DEEPSEEK, "reasoning_content", Some("reasoning_content")),
        (&MISTRAL, "reasoning_content", None),
    ];
    for (from, (dialect, came_as, name)) in
        CLIENTS.into_iter().flat_map(|from| cases.map(|case| (from, case)))
    {
        let messages = next_turn(from, dialect, json!({came_as: "Hm", "tool_calls": [call("c1")]}));
        let found =
            ["reasoning", "reasoning_content"].into_iter().filter(|name| messages[1][name] == "Hm");
        assert_eq!(found.collect::<Vec<_>>(), Vec::from_iter(name), "{from:?} {}", dialect.name);
    }
}

#[test]
fn a_call_s_id_fits_each_side_and_still_joins_its_result() {
    for from in CLIENTS {
        let ids = |dialect, id: &str| {
            let messages = next_turn(from, dialect, json!({"tool_calls": [call(id)]}));
            assert_eq!(messages[1]["tool_calls"][0]["id"], messages[2]["tool_call_id"]);
            messages[2]["tool_call_id"].as_str().unwrap().to_owned()
        };
        assert_eq!(ids(&VLLM, "functions.ls:0"), "functions.ls:0");
        assert!(ids(&OPENAI, &"x".repeat(60)).len() <= 40);
        let nine = ids(&MISTRAL, "toolu_01A-b");
        assert!(
            nine.len() == 9 && nine.chars().all(|letter| letter.is_ascii_alphanumeric()),
            "{nine}"
        );
    }
}

#[test]
fn any_name_of_a_tool_is_fitted_and_comes_back() {
    let mut random = fastrand::Rng::with_seed(16);
    for from in CLIENTS.into_iter().cycle().take(200) {
        let letters = ['a', 'Z', '7', '_', '-', '.', ':', '/', ' ', 'é', '"'];
        let name = (0..random.usize(1..128))
            .map(|_| letters[random.usize(..letters.len())])
            .collect::<String>();
        let body = asking(from, &name);
        let function = sent(from, &body, &OPENAI)["tools"][0]["function"]["name"].take();
        let fitted = function.as_str().unwrap();
        assert!(
            (1..=64).contains(&fitted.len()) && fitted.chars().all(tool_names::is_word_letter),
            "{fitted}"
        );
        let calls = json!([{"id": "c1", "function": {"name": function, "arguments": "{}"}}]);
        let reply = answer(from, &body, &OPENAI, json!({"tool_calls": calls}));
        assert_eq!(
            reply[if from == Route::Messages { "content" } else { "output" }][0]["name"],
            name
        );
    }
}

#[test]
fn reasoning_is_switched_in_the_way_that_each_upstream_reads() {
    let cases = [
        (&VLLM, "high", json!({"reasoning_effort": "high"})),
        (&SGLANG, "none", json!({"reasoning_effort": "none"})),
        (&OLLAMA, "none", json!({"reasoning_effort": "none"})),
        (&LLAMA_CPP, "none", json!({"chat_template_kwargs": {"enable_thinking": false}})),
        (&DEEPSEEK, "high", json!({"thinking": {"type": "enabled"}, "reasoning_effort": "high"})),
    ];
    for (dialect, effort, expected) in cases {
        let body = json!({"model": "m", "input": "Hi", "reasoning": {"effort": effort}});
        let mut switches = sent(Route::Responses, &body, dialect);
        switches.as_object_mut().unwrap().retain(|name, _| name != "model" && name != "messages");
        assert_eq!(switches, expected, "{}", dialect.name);
    }
}

#[test]
fn anthropic_is_sent_no_blank_text() {
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "\n\n", "tool_calls": [call("c1")]},
        {"role": "tool", "tool_call_id": "c1", "content": "a.txt"},
    ]);
    let sent = sent(Route::Chat, &json!({"model": "m", "messages": messages}), &ANTHROPIC);
    assert_eq!(
        sent["messages"][1]["content"],
        json!([{"type": "tool_use", "id": "c1", "name": "ls", "input": {}}])
    );
}

#[test]
fn reasoning_that_is_missing_or_only_in_details_is_sent_back_as_the_upstream_needs() {
    let details = json!([{"type": "reasoning.text", "text": "Hm"}]);
    for from in CLIENTS {
        assert_eq!(
            next_turn(from, &DEEPSEEK, json!({"tool_calls": [call("c1")]}))[1]["reasoning_content"],
            " "
        );
        let message = json!({"reasoning_details": details, "tool_calls": [call("c1")]});
        assert!(
            answer(from, &asking(from, "ls"), &COMPATIBLE, message.clone())
                .to_string()
                .contains("\"Hm\"")
        );
        assert_eq!(next_turn(from, &COMPATIBLE, message)[1]["reasoning_details"], details);
    }
}

#[test]
fn thinking_between_calls_keeps_its_place_and_a_schema_gets_its_type() {
    let thought = |text: &str| json!({"type": "thinking", "thinking": text, "signature": "s"});
    let blocks = [
        thought("A"),
        json!({"type": "text", "text": "So"}),
        json!({"type": "tool_use", "id": "1", "name": "ls", "input": {}}),
        thought("B"),
        json!({"type": "tool_use", "id": "2", "name": "ls", "input": {}}),
    ];
    let mut body = asking(Route::Responses, "ls");
    body["tools"][0]["parameters"] = json!({"properties": {}});
    let request = translated(Route::Responses, &body, &ANTHROPIC).unwrap();
    let mut translation = Translation::new(request, Route::Responses, &ANTHROPIC, "7", 1);
    let reply = json!({"type": "message", "content": blocks, "stop_reason": "tool_use"});
    translation.add(reply.to_string().as_bytes(), &mut Vec::new()).unwrap();
    let output = parsed(&translation.finish(Counts::default(), 1).unwrap())["output"].take();
    body["input"].as_array_mut().unwrap().extend(output.as_array().unwrap().iter().cloned());
    let sent = sent(Route::Responses, &body, &ANTHROPIC);
    assert_eq!(sent["messages"][1]["content"], json!(blocks));
    assert_eq!(sent["tools"][0]["input_schema"], json!({"type": "object", "properties": {}}));
}

#[test]
fn items_that_are_finished_together_are_not_doubled_and_sealed_ones_share_a_chunk() {
    let body = json!({"model": "m", "messages": [], "stream": true}).to_string();
    let to = Destination::new(Route::Responses, &COMPATIBLE, 999, 32);
    let request = request(&Request::inspect(Route::Chat, body.into(), 32).unwrap(), to).unwrap();
    let reasoning =
        json!({"type": "reasoning", "content": [{"text": "Hm"}], "encrypted_content": "e"});
    let items = [
        ("reasoning_text", "Hm", reasoning.clone()),
        ("reasoning_text", "Hm", reasoning),
        ("output_text", "Hello", json!({"type": "message", "content": [{"text": "Hello"}]})),
        (
            "function_call_arguments",
            "{}",
            json!({"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}"}),
        ),
        (
            "function_call_arguments",
            "",
            json!({"type": "function_call", "call_id": "b", "name": "ls", "arguments": "[]"}),
        ),
    ];
    let begun = items.iter().flat_map(|(kind, delta, item)| {
        [
            json!({"type": "response.output_item.added", "item": item}),
            json!({"type": format!("response.{kind}.delta"), "delta": delta}),
        ]
    });
    let finished =
        items.iter().map(|(.., item)| json!({"type": "response.output_item.done", "item": item}));
    let (mut translation, mut out) =
        (Translation::new(request, Route::Chat, &COMPATIBLE, "7", 1), Vec::new());
    begun
        .chain(finished)
        .for_each(|event| translation.add(event.to_string().as_bytes(), &mut out).unwrap());
    out.extend(translation.finish(Counts::default(), 1).unwrap());
    let stream = String::from_utf8(out).unwrap();
    let parts = [
        "Hm",
        "Hello",
        r#""arguments":"{}""#,
        r#""arguments":"[]""#,
        "thinking_blocks",
        "encrypted_content",
    ];
    assert_eq!(parts.map(|part| stream.matches(part).count()), [2, 1, 1, 1, 1, 2], "{stream}");
}
