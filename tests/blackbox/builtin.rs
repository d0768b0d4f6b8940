//! The built-in engine with a real model, behind the gateway and by itself.
//!
//! The first run downloads the model, about 270 MB, into the Hugging Face cache.

use crate::support::*;

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn asking(model: &str, text: &str, more: Value) -> Value {
    with(
        json!({"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0}),
        more,
    )
}

#[test]
fn unquantised_output_matches_transformers() {
    let engine = EngineAlone::start(&["--model", MODEL, "--quant", "none"]);
    let reference =
        std::fs::read(repository("tests/reference/smollm2-135m-instruct.json")).unwrap();
    for case in serde_json::from_slice::<Value>(&reference).unwrap()["cases"].as_array().unwrap() {
        let (prompt_ids, greedy_ids) =
            (case["prompt_ids"].as_array().unwrap(), case["greedy_ids"].as_array().unwrap());
        let asked = json!({"temperature": 0, "max_tokens": greedy_ids.len()});
        let chat = with(
            asked.clone(),
            json!({"messages": case["messages"], "logprobs": true, "top_logprobs": 20}),
        );
        let reply = engine.client.post(CHAT, chat).json();
        let (choice, tokens) =
            (&reply["choices"][0], reply["choices"][0]["logprobs"]["content"].as_array().unwrap());
        assert_eq!(&tokens.iter().map(|token| token["id"].clone()).collect::<Vec<_>>(), greedy_ids);
        assert_eq!(
            (&choice["message"]["content"], &reply["usage"]["prompt_tokens"]),
            (&case["greedy_text"], &json!(prompt_ids.len()))
        );
        for (token, expected) in tokens.iter().zip(case["top5"].as_array().unwrap()) {
            for pair in expected.as_array().unwrap() {
                let found = token["top_logprobs"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .find(|listed| listed["id"] == pair[0])
                    .unwrap();
                assert_between(
                    &found["logprob"],
                    pair[1].as_f64().unwrap() - 0.05,
                    pair[1].as_f64().unwrap() + 0.05,
                );
            }
        }
        // Only the very same tokens give the very same log-probability.
        for prompt in [&case["prompt"], &case["prompt_ids"]] {
            let raw = engine
                .client
                .post(
                    "/v1/completions",
                    json!({"prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 0}),
                )
                .json();
            assert_eq!(raw["choices"][0]["logprobs"]["token_logprobs"][0], tokens[0]["logprob"]);
        }
    }
}

#[test]
fn the_gateway_meters_its_own_engine_like_any_other() {
    let tacho = Tacho::with_flags(&["--model", MODEL, "--engine-threads", "1"]);
    assert!(tacho.banner.contains("built in: llama 134M in Q8_0"), "{}", tacho.banner);
    let reply =
        tacho.chat(asking(MODEL, "What is the capital of France?", json!({"max_tokens": 20})));
    let (receipt, body) = (tacho.receipt(&reply), reply.json());
    assert!(body["choices"][0]["message"]["content"].as_str().unwrap().contains("Paris"), "{body}");
    let tokens = json!({"input": 37, "cached_input": 0, "output": body["usage"]["completion_tokens"], "source": "usage"});
    assert_has(
        &receipt,
        json!({"upstream": "builtin", "outcome": "ok", "flags": [], "tokens": tokens, "speed": {"method": "timings"}}),
    );
    assert_eq!(receipt["engine"]["decode_ms"], body["timings"]["predicted_ms"]);

    let repeat = "Repeat this exactly: the quick brown fox jumps over the lazy dog, and the lazy dog sleeps on.";
    let receipt = tacho.receipt(&tacho.chat(asking(
        MODEL,
        repeat,
        json!({"max_tokens": 30, "stream": true}),
    )));
    assert!(
        receipt["engine"]["draft_accepted"].as_u64() > Some(3)
            && receipt["tokens"]["cached_input"] == 16,
        "{receipt}"
    );
    assert_eq!(
        tacho.metric("tacho_engine_draft_accepted_total", &[]),
        receipt["engine"]["draft_accepted"]
    );

    let reply =
        tacho.chat(asking(MODEL, "Hi", json!({"max_tokens": 3, "n": 2, "ignore_eos": true})));
    assert_eq!(reply.json()["timings"]["predicted_n"], 6);
    let several = tacho.receipt(&reply);
    assert_has(&several, json!({"tokens": {"output": 6}, "flags": [], "engine": {"itl_ms": null}}));

    let endless =
        asking(MODEL, "Count.", json!({"stream": true, "ignore_eos": true, "max_tokens": 8_000}));
    let before = tacho.metric("vllm:generation_tokens_total", &[]);
    tacho.client.send("POST", CHAT, endless).read_until("content");
    let cancelled = tacho.nth_receipt(4);
    assert_has(&cancelled, json!({"outcome": "cancelled", "tokens": {"source": "usage"}}));
    eventually(|| (tacho.metric("vllm:num_requests_running", &[]) == 0.0).then_some(()));
    assert_eq!(
        [
            tacho.metric("tacho_engine_disconnects_total", &[]),
            tacho.metric("vllm:kv_cache_usage_perc", &[])
        ],
        [1.0, 0.0]
    );
    assert!(tacho.metric("vllm:generation_tokens_total", &[]) - before < 1_000.0);

    let told = tacho
        .chat(asking(MODEL, &"7".repeat(9_000), json!({})))
        .assert_error(400, "context_length_exceeded");
    assert!(told.contains("has 9030 tokens") && told.contains("8192"), "{told}");
}

#[test]
fn a_request_with_a_choice_in_every_slot_does_not_shut_out_another_tenant() {
    let tacho = Tacho::with_config(&format!(
        "[[upstreams]]\nname = \"own\"\nkind = \"builtin\"\nmodel = {MODEL:?}\nengine = {{ threads = 1, max_sequences = 4 }}"
    ));
    let other = tacho.client.bearer(tacho.new_key("other")["key"].as_str().unwrap());
    let endless = json!({"stream": true, "ignore_eos": true, "max_tokens": 8_000, "n": 4});
    let mut flood = tacho.client.send("POST", CHAT, asking(MODEL, "Count.", endless));
    flood.read_until("content");

    let reply = other.post(CHAT, asking(MODEL, "Hi", json!({"max_tokens": 2})));
    assert_eq!(reply.json()["usage"]["completion_tokens"], 2);
    assert_eq!(tacho.metric("vllm:num_preemptions_total", &[]), 1.0);
    eventually(|| (tacho.metric("vllm:num_requests_running", &[]) == 4.0).then_some(()));
}

#[test]
fn tenants_share_cached_prompts_only_if_the_operator_says_so() {
    let alone = EngineAlone::start(&["--model", &tiny("qwen2")]);
    let in_process = format!(
        "kind = \"builtin\"\nmodel = {:?}\nengine = {{ threads = 1, kv_tokens = 2048 }}",
        tiny("qwen2")
    );
    let by_url = format!("url = \"http://{}\"", alone.client.address);
    for (upstream, is_shared) in
        [(in_process.clone(), false), (by_url, false), (in_process + "\nshare_cache = true", true)]
    {
        let tacho = Tacho::with_config(&format!("[[upstreams]]\nname = \"own\"\n{upstream}"));
        let other = tacho.client.bearer(tacho.new_key("日本 & co")["key"].as_str().unwrap());
        let is_cached = |client: &Client| {
            let client = client.header("x-tacho-cache-scope", "default");
            let reply = client.post(
                CHAT,
                asking("qwen2", "A secret that is longer than a page.", json!({"max_tokens": 1})),
            );
            reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0
        };
        assert_eq!(
            [&tacho.client, &tacho.client, &other].map(is_cached),
            [false, true, is_shared],
            "{upstream}"
        );
    }
}

#[test]
fn by_itself_it_has_health_models_and_the_documented_metrics() {
    let mut engine = EngineAlone::start(&["--model", &tiny("qwen3/model.gguf")]);
    assert_eq!(engine.client.get("/health").status, 200);
    assert_has(
        &engine.client.get("/v1/models").json(),
        json!({"data": [{"id": "model", "max_model_len": 1_024}]}),
    );
    engine.client.post("/v1/embeddings", "{}").assert_error(400, "unsupported_parameter");
    engine.client.post("/v1/moderations", "{}").assert_error(404, "not_found");
    for path in [CHAT, "/v1/chat/completions/input_tokens"] {
        engine.client.get(path).assert_error(405, "method_not_allowed");
    }
    engine.client.post(CHAT, "{").assert_error(400, "invalid_json");

    let exposition = engine.client.get("/metrics").text();
    let manual = std::fs::read_to_string(repository("docs/builtin.md")).unwrap();
    let names = manual
        .split('`')
        .filter(|word| word.starts_with("vllm:") || word.starts_with("tacho_engine_"));
    assert_eq!(
        crate::documents::metric_names(&exposition),
        names.filter(|name| name.len() > 5).map(Into::into).collect()
    );
    assert!(exposition.contains(
        "vllm:request_success_total{model_name=\"model\",engine=\"0\",finished_reason=\"abort\"} 0"
    ));
    assert!(engine.terminate().success());
}

#[test]
fn the_kernels_check_out_and_a_model_that_cannot_be_served_says_why() {
    let run = |arguments: &[&str]| {
        let output = command().args(arguments).output().unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    assert!(
        matches!(run(&["engine", "check"]), (true, told) if told.contains("checks passed on CPU"))
    );
    assert!(
        matches!(run(&["engine", "bench", "--rounds", "1", "-m", &tiny("qwen3")]), (true, told) if told.contains("Decode at depth"))
    );
    assert!(
        matches!(run(&["check", "--probe", "-m", &tiny("qwen3")]), (true, told) if told.contains("running count: yes"))
    );
    let failures = [
        (
            vec!["engine", "serve", "--listen", "127.0.0.1:0", "--device", "cuda"],
            "the device cuda cannot be used",
        ),
        (
            vec!["engine", "serve", "--listen", "127.0.0.1:0", "-m", env!("CARGO_BIN_EXE_tacho")],
            "not a GGUF file",
        ),
        (vec!["check", "--upstream", "http://127.0.0.1:1", "--quant", "q4_0"], "need --model"),
    ];
    for (arguments, cause) in failures {
        assert!(
            matches!(run(&arguments), (false, told) if told.contains(cause) && told.lines().count() == 1),
            "{arguments:?}"
        );
    }
}

#[test]
fn a_suffix_and_an_effort_reach_the_engine_as_they_came() {
    let (upstream, tacho) = rig("builtin", "");
    upstream.answer_each(hello_either_way);
    tacho
        .client
        .post("/v1/fim/completions", json!({"model": "chat", "prompt": "a", "suffix": "c"}));
    assert_has(&upstream.last_post().json(), json!({"prompt": "a", "suffix": "c"}));

    tacho
        .client
        .post(RESPONSES, json!({"model": "chat", "input": "Hi", "reasoning": {"effort": "low"}}));
    assert_eq!(upstream.last_post().json()["reasoning_effort"], "low");
}
