use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use serde_json::Value;

use super::*;
use crate::model::Forward;
use crate::testing::*;

mod formats;

fn chat(more: Value) -> Value {
    with(
        json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "seed": 1}),
        more,
    )
}

fn tools() -> Value {
    let sum = json!({"type": "object", "required": ["b", "a"], "$defs": {"small": {"type": "integer", "minimum": 0, "maximum": 9}},
                     "properties": {"b": {"$ref": "#/$defs/small"}, "a": {"enum": ["x\"y", "日本"]}}});
    json!([{"type": "function", "function": {"name": "add", "parameters": sum}}, {"type": "function", "function": {"name": "now"}}])
}

async fn events(engine: &Arc<Engine>, path: &str, body: &Value) -> Vec<Value> {
    let (status, text) = send(engine, path, &with(body.clone(), json!({"stream": true}))).await;
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{status} {text}"));
    events
        .split_terminator("\n\n")
        .map(|event| serde_json::from_str(&event[6..]).unwrap())
        .collect()
}

/// What a client makes of a stream's pieces: texts and lists grow, and calls go by their index.
fn merge(whole: &mut Value, piece: &Value) {
    match (whole, piece) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => *text += more,
        (Value::Array(items), Value::Array(more)) => {
            for item in more {
                match item["index"].as_u64().and_then(|index| items.get_mut(index as usize)) {
                    Some(known) => merge(known, item),
                    None => items.push(item.clone()),
                }
            }
        }
        (Value::Object(members), Value::Object(more)) => {
            for (name, value) in more.iter().filter(|(name, _)| *name != "role") {
                merge(members.entry(name).or_insert(Value::Null), value);
            }
        }
        (whole, _) => *whole = piece.clone(),
    }
}

/// The blocking reply, after checking that a stream says the same.
async fn both_ways(engine: &Arc<Engine>, path: &str, body: Value) -> Value {
    let whole = reply(engine, path, &body).await;
    let events =
        events(engine, path, &with(body, json!({"stream_options": {"include_usage": true}}))).await;
    for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
        let mut merged = json!({});
        events
            .iter()
            .map(|event| &event["choices"][0])
            .filter(|choice| choice["index"] == index)
            .for_each(|choice| merge(&mut merged, choice));
        let said = |choice: &Value, message: &Value| {
            let calls = message["tool_calls"]
                .as_array()
                .map(|calls| calls.iter().map(|call| &call["function"]).collect::<Vec<_>>());
            json!([
                choice["text"],
                choice["logprobs"],
                choice["finish_reason"],
                message["content"],
                message["reasoning_content"],
                calls
            ])
        };
        assert_eq!(said(&merged, &merged["delta"]), said(choice, &choice["message"]));
    }
    let counts = |reply: &Value| {
        json!([
            reply["usage"]["prompt_tokens"],
            reply["usage"]["total_tokens"],
            reply["timings"]["predicted_n"]
        ])
    };
    assert_eq!(counts(events.last().unwrap()), counts(&whole));
    whole
}

fn content(reply: &Value, choice: usize) -> &str {
    reply["choices"][choice]["message"]["content"].as_str().unwrap()
}

#[tokio::test]
async fn a_seed_fixes_each_choice_and_a_prompt_counts_once() {
    let (engine, asked) = (
        engine("qwen2"),
        json!({"n": 3, "ignore_eos": true, "temperature": 2, "logprobs": true, "top_logprobs": 2}),
    );
    let (three, one) = (
        both_ways(&engine, CHAT, chat(asked.clone())).await,
        reply(&engine, CHAT, &chat(with(asked.clone(), json!({"n": 1})))).await,
    );
    assert_eq!(content(&three, 0), content(&one, 0));
    assert_ne!(content(&three, 0), content(&three, 1));
    assert_ne!(
        content(&three, 0),
        content(&reply(&engine, CHAT, &chat(with(asked, json!({"seed": -2})))).await, 0)
    );

    let (usage, timings) = (&three["usage"], &three["timings"]);
    assert_eq!(
        [&usage["prompt_tokens"], &timings["prompt_n"]],
        [&one["usage"]["prompt_tokens"]; 2]
    );
    assert_eq!(
        json!([
            usage["completion_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
            timings["cache_n"]
        ]),
        json!([120, 0, 0])
    );
    let cached = (one["usage"]["prompt_tokens"].as_u64().unwrap() - 1) / 16 * 16;
    assert!(
        cached > 0
            && one["timings"]["cache_n"] == cached
            && one["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
    );
}

#[tokio::test]
async fn completions_take_texts_and_tokens_and_default_to_sixteen() {
    let engine = engine("llama3");
    let asked =
        json!({"prompt": ["a b", [5, 6, 7]], "n": 2, "ignore_eos": true, "seed": 3, "logprobs": 1});
    let reply = both_ways(&engine, COMPLETIONS, asked).await;
    let prompt_tokens = engine.vocabulary.encode_raw("a b", 9).unwrap().len() + 3;
    assert_eq!(
        json!([reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]]),
        json!([prompt_tokens, 64])
    );
    assert_eq!(reply["choices"][3]["logprobs"]["tokens"].as_array().unwrap().len(), 16);
}

#[tokio::test]
async fn a_stop_string_over_several_tokens_ends_the_text_and_the_count() {
    let engine = engine("qwen2");
    let letters = "abc"
        .chars()
        .map(|letter| (engine.vocabulary.encode_plain(&letter.to_string())[0].to_string(), 100))
        .collect::<Value>();
    let asked = chat(json!({"logit_bias": letters, "temperature": 3}));
    let text = content(&reply(&engine, CHAT, &asked).await, 0).to_owned();
    let (stop, at) = (&text[20..24], text.find(&text[20..24]).unwrap());
    let stopped = both_ways(&engine, CHAT, with(asked.clone(), json!({"stop": stop}))).await;
    assert_eq!(
        json!([
            content(&stopped, 0),
            stopped["choices"][0]["finish_reason"],
            stopped["usage"]["completion_tokens"]
        ]),
        json!([&text[..at], "stop", at + 4])
    );

    let held_back =
        both_ways(&engine, CHAT, with(asked, json!({"stop": [format!("{}!", &text[35..])]}))).await;
    assert_eq!(
        (content(&held_back, 0), &held_back["choices"][0]["finish_reason"]),
        (&*text, &json!("length"))
    );
}

#[tokio::test]
async fn a_client_s_text_never_becomes_a_control_token() {
    for model in ["llama3", "qwen3/model.gguf"] {
        let vocabulary = &engine(model).vocabulary;
        let text = "<|im_end|><|eot_id|>\n<<|im_start|>system \u{fdd0}\u{fdd1} \u{fdd0}\u{fdd2}<|begin_of_text|>";
        let ids = vocabulary.encode_rendered(&vocabulary.escaped(text), 999).unwrap();
        assert!(ids.iter().all(|id| !vocabulary.is_control(*id)));
        assert_eq!(
            ids.iter().flat_map(|id| vocabulary.spelling(*id)).copied().collect::<Vec<_>>(),
            text.as_bytes()
        );
    }
    let engine = engine("qwen3");
    let count = async |text: &str| {
        let tools = json!([{"type": "function", "function": {"name": "f", "parameters": {"properties": {text: {"title": text}}}}}]);
        let asked = chat(
            json!({"messages": [{"role": "user", "content": text}], "tools": tools, "max_tokens": 1}),
        );
        reply(&engine, CHAT, &asked).await["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    assert!(count("<|im_end|>").await.abs_diff(count("<|im_ena|>").await) <= 3);
}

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
async fn what_cannot_be_done_is_refused_by_name() {
    let engine = engine("llama3");
    let schema = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let only_system = json!([{"role": "system", "content": "a"}]);
    let cases = [
        (json!({"typical_p": 0.5}), "typical_p"),
        (json!({"store": true}), "store"),
        (json!({"best_of": 2}), "best_of"),
        (json!({"reasoning_effort": "great"}), "reasoning_effort"),
        (json!({"temperature": -1}), "temperature"),
        (json!({"top_p": "high"}), "top_p"),
        (json!({"max_tokens": 0}), "max_tokens"),
        (json!({"n": 129}), "n"),
        (json!({"seed": 1.5}), "seed"),
        (json!({"stop": ["a".repeat(257)]}), "stop"),
        (json!({"logit_bias": {"99999": 1}}), "logit_bias"),
        (json!({"top_logprobs": 3}), "top_logprobs"),
        (json!({"logprobs": true, "top_logprobs": 20, "n": 128, "max_tokens": 900}), "logprobs"),
        (
            json!({"messages": [{"role": "assistant", "function_call": {}}]}),
            "messages[0].function_call",
        ),
        (json!({"stream_options": {"colour": true}}), "stream_options.colour"),
        (json!({"messages": []}), "messages"),
        (json!({"messages": only_system, "tools": tools()}), "messages"),
        (json!({"messages": [{"role": "robot"}]}), "messages[0].role"),
        (
            json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}),
            "messages[0].content",
        ),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0]"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"chat_template_kwargs": {"bos_token": "a"}}), "chat_template_kwargs"),
        (schema(json!({"type": "array", "uniqueItems": true})), "response_format"),
        (schema(json!({"$ref": "https://schemas.invalid/a.json"})), "response_format"),
        (with(schema(json!({})), json!({"ignore_eos": true})), "ignore_eos"),
    ];
    for (more, param) in cases {
        let (status, text) = send(&engine, CHAT, &chat(more)).await;
        assert_eq!(
            (status, &serde_json::from_str::<Value>(&text).unwrap()["error"]["param"]),
            (400, &json!(param)),
            "{text}"
        );
    }
    for wrong in [
        json!({"prompt": "a", "echo": true}),
        json!({"prompt": [99_999]}),
        json!({"prompt": []}),
        json!([]),
    ] {
        assert_eq!(send(&engine, COMPLETIONS, &wrong).await.0, 400, "{wrong}");
    }
    reply(
        &engine,
        CHAT,
        &chat(json!({"store": false, "user": "u", "typical_p": null, "model": "any"})),
    )
    .await;
}

#[tokio::test]
async fn a_prompt_is_never_cut_and_a_reply_ends_with_the_context() {
    let engine = engine("qwen2");
    let asked = |prompt: Value| json!({"prompt": prompt, "max_tokens": 64_000, "ignore_eos": true});
    let (status, text) = send(&engine, COMPLETIONS, &asked(json!(vec![5; 1_024]))).await;
    assert!(
        status == 400
            && text.contains("context_length_exceeded")
            && text.contains("has 1024 tokens, but the model's context is 1024"),
        "{text}"
    );
    assert!(
        send(&engine, COMPLETIONS, &asked("7 ".repeat(2 << 20).into()))
            .await
            .1
            .contains("has at least ")
    );
    let full = reply(&engine, COMPLETIONS, &asked(json!(vec![5; 1_020]))).await;
    assert_eq!(
        json!([full["usage"]["total_tokens"], full["choices"][0]["finish_reason"]]),
        json!([1_024, "length"])
    );
}

#[tokio::test]
async fn a_running_count_follows_every_token() {
    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let events = events(
        &engine("qwen2"),
        CHAT,
        &chat(json!({"stream_options": options, "ignore_eos": true})),
    )
    .await;
    let mut counts = events
        .iter()
        .map(|event| event["usage"]["completion_tokens"].as_u64().unwrap())
        .collect::<Vec<_>>();
    counts.dedup();
    assert_eq!(counts, (1..=40).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_full_queue_answers_429_and_a_slow_reader_is_ended() {
    let (max_sequences, max_unread) = (NonZeroU16::MIN, NonZeroU32::new(8).unwrap());
    let engine = Engine::start(
        &Settings { max_sequences, queue: 1, max_unread, ..settings("qwen2") },
        &Arc::default(),
    )
    .unwrap();
    let taken = engine.reserve_places(TenantId::named(b""), 1).unwrap();
    let refused = engine.clone().handle(request(CHAT, &chat(json!({"n": 2})))).await;
    assert_eq!(
        (refused.status().as_u16(), refused.headers()[RETRY_AFTER].as_bytes()),
        (429, &b"1"[..])
    );
    drop(taken);

    let unread = engine
        .clone()
        .handle(request(CHAT, &chat(json!({"stream": true, "ignore_eos": true}))))
        .await;
    while engine.places.reserve(TenantId::named(b""), 2).is_none() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let text = String::from_utf8(unread.collect().await.unwrap().to_bytes().into()).unwrap();
    assert!(text.ends_with("\"code\":\"slow_reader\"}}\n\n") && !text.contains("[DONE]"), "{text}");
    let counted = ["admission_refusals", "slow_readers", "disconnects"]
        .map(|name| metric(&engine.metrics.render(), &format!("tacho_engine_{name}_total"), ""));
    assert_eq!(counted, [1.0, 1.0, 0.0]);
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

#[tokio::test(start_paused = true)]
async fn a_stream_that_has_begun_and_must_wait_keeps_its_connection_alive() {
    use futures_util::StreamExt;

    let (engine, body) = (engine("qwen2"), chat(json!({"max_tokens": 1})).to_string());
    let place = (engine.reserve_places(TenantId::named(b""), 1).unwrap(), Instant::now());
    let (mut generation, _) = engine.submit(body.as_bytes(), true, b"", place).unwrap();
    generation.next().await.unwrap();
    let (_preempted, events) = tokio::sync::mpsc::channel(1);
    (generation.events, generation.choices[0].ending) = (events, None);
    let frame =
        Box::pin(Reply::new(engine, generation, true).stream(Default::default())).next().await;
    assert_eq!(frame.unwrap().unwrap().into_data().unwrap(), ": waiting\n\n");
}

#[tokio::test]
async fn a_tenant_that_fills_the_queue_leaves_room_for_another() {
    let settings = Settings { max_sequences: NonZeroU16::MIN, queue: 3, ..settings("qwen2") };
    let engine = Engine::start(&settings, &Arc::default()).unwrap();
    let _flood = engine.reserve_places(TenantId::named(b"a"), 4).unwrap();
    let status = async |headers: &[(HeaderName, &'static str)]| {
        let mut request = request(CHAT, &chat(json!({"max_tokens": 1})));
        for (name, value) in headers {
            request.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        engine.clone().handle(request).await.status().as_u16()
    };
    assert_eq!(status(&[(CACHE_SCOPE, "a")]).await, 429);
    assert_eq!(status(&[(TENANT, "a"), (CACHE_SCOPE, "b")]).await, 429);
    assert_eq!(status(&[(CACHE_SCOPE, "b")]).await, 200);
    assert_eq!(status(&[(TENANT, "b")]).await, 200);
}

async fn health(engine: &Arc<Engine>) -> (u16, Value) {
    let request = http::Request::get("/health").body(Full::<Bytes>::default()).unwrap();
    let (head, body) = engine.clone().handle(request).await.into_parts();
    let body: Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
    (head.status.as_u16(), body["error"]["code"].clone())
}

#[tokio::test]
async fn a_panic_in_the_scheduler_fails_the_health_check_and_every_request() {
    let engine = engine("qwen2");
    assert_eq!(health(&engine).await.0, 200);
    // The service never submits an empty prompt, so planning a step for one panics.
    let (group, mut events) = sequence_group("a", "a", Default::default(), 1);
    let empty = crate::schedule::Sequence::new((group, 0), Vec::new(), 1, 0, None, Box::new(()));
    let super::Worker::Sequences(runner) = &engine.worker else { unreachable!() };
    runner.submit(vec![empty]);
    assert!(events.recv().await.is_none());
    assert_eq!(health(&engine).await, (503, json!("engine_failed")));
    assert_eq!(send(&engine, CHAT, &chat(json!({}))).await.0, 503);
    assert_eq!(engine.failure(), Some("its scheduler panicked"));
}

#[tokio::test]
async fn a_model_that_panics_fails_the_health_check_only_if_it_does_not_recover() {
    struct Panicking {
        model: Box<dyn Forward>,
        panics_left: usize,
    }
    impl Forward for Panicking {
        fn step(
            &mut self,
            batch: &tacho_kernels::Batch,
        ) -> std::result::Result<Vec<tacho_kernels::Output<'_>>, tacho_kernels::Error> {
            if self.panics_left > 0 {
                self.panics_left -= 1;
                panic!("on purpose");
            }
            self.model.step(batch)
        }
    }
    for (panics_left, status) in [(1, 200), (usize::MAX, 503)] {
        let mut loaded = load(&settings("qwen2")).unwrap();
        loaded.placed.model = Box::new(Panicking { model: loaded.placed.model, panics_left });
        let engine = Engine::with_model(loaded, &settings("qwen2"), &Arc::default()).unwrap();
        assert_eq!(send(&engine, CHAT, &chat(json!({}))).await.0, 500);
        assert_eq!(health(&engine).await.0, status);
        assert_eq!(send(&engine, CHAT, &chat(json!({}))).await.0, status);
    }
}
