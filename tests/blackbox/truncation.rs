//! An engine that cuts a long prompt and answers 200, in a release that cannot be asked beforehand.
//! The interop tests have the real Ollama, which can.

use crate::support::*;

fn long_history(stream: bool) -> Value {
    let long = json!({"role": "user", "content": "one two three four five. ".repeat(1_000)});
    let messages =
        json!([long, {"role": "assistant", "content": "OK"}, {"role": "user", "content": "?"}]);
    with(request(stream), json!({"messages": messages}))
}

#[test]
fn a_count_far_below_the_prompt_s_size_fails_the_request() {
    let (_upstream, tacho) = rig("ollama", "");
    tacho.chat(long_history(false)).assert_error(400, "context_length_exceeded");
    let streamed = tacho.chat(long_history(true));
    assert_eq!(streamed.assert_error_event()["code"], "context_length_exceeded");
    assert_eq!(tacho.receipt(&streamed)["outcome"], "failed");
    assert_has(&tacho.receipt(&tacho.chat(request(false))), json!({"outcome": "ok", "flags": []}));
}

#[test]
fn the_operator_may_have_it_flagged_instead() {
    let (_upstream, tacho) = rig("ollama", "on_truncation = \"flag\"");
    let receipt = tacho.receipt(&tacho.chat(long_history(false)));
    assert_has(
        &receipt,
        json!({"outcome": "ok", "flags": ["input_count_low", "prompt_truncated"]}),
    );
}

#[test]
fn any_other_engine_s_low_count_is_flagged() {
    let (_upstream, tacho) = rig("compatible", "");
    let receipt = tacho.receipt(&tacho.chat(long_history(false)));
    assert_has(&receipt, json!({"outcome": "ok", "flags": ["input_count_low"]}));
}

#[test]
fn embeddings_are_checked_only_if_one_input_is_long() {
    let (upstream, tacho) = rig("ollama", "");
    upstream.answer_each(|received, wire| match &*received.target {
        "/api/embed" => {
            wire.json(400, json!({"error": "the input length exceeds the context length"}))
        }
        _ => {
            wire.json(200, json!({"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 900}}))
        }
    });
    let embed =
        |input| tacho.client.post("/v1/embeddings", json!({"model": "chat", "input": input}));
    assert_eq!(embed(vec!["word ".repeat(20); 50]).status, 200);
    embed(vec!["a".into(), "word ".repeat(900)]).assert_error(400, "context_length_exceeded");
}
