//! What a reply says: its choices, its text and its counts.

use super::*;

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
async fn an_echo_scores_each_token_of_the_prompt_as_transformers_does() {
    for model in ["families/mistral", "families/qwen35"] {
        let expected: Value = expected(model);
        // A step then has outputs for ten rows, which the prompts must share.
        let few = crate::Settings { max_sequences: 2.try_into().unwrap(), ..settings(model) };
        let engine = crate::Engine::start(&few, &Default::default()).unwrap();
        let asked = json!({"prompt": expected["prompt"], "n": 3, "max_tokens": 1, "logprobs": 1, "temperature": 0});
        // This leaves the prompt in the cache, which holds no logits.
        let plain = reply(&engine, COMPLETIONS, &asked).await;
        let echoed = reply(&engine, COMPLETIONS, &with(asked, json!({"echo": true}))).await;
        for choice in echoed["choices"].as_array().unwrap() {
            let [own, top] = ["token_logprobs", "top_logprobs"]
                .map(|name| choice["logprobs"][name].as_array().unwrap());
            assert_eq!((own.len(), &own[0], &top[0]), (91, &Value::Null, &Value::Null));
            assert_eq!(own[90], plain["choices"][0]["logprobs"]["token_logprobs"][0]);
            for (position, top5) in expected["cases"][0]["top5"].as_object().unwrap() {
                let next = position.parse::<usize>().unwrap() + 1;
                let best =
                    top[next].as_object().unwrap().values().next().unwrap().as_f64().unwrap();
                assert!(
                    (best - top5[0][1].as_f64().unwrap()).abs() < 0.02,
                    "{model} at {position}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_scored_echo_gives_a_reply_s_own_figures_and_each_token_s_place() {
    let engine = engine("llama3");
    let start = engine.vocabulary.encode_raw("the café", 99).unwrap();
    let chosen = engine.vocabulary.encode_plain("s")[0];
    let asked =
        json!({"prompt": start, "max_tokens": 1, "logprobs": 0, "logit_bias": [[chosen, 100]]});
    let generated = reply(&engine, COMPLETIONS, &asked).await["choices"][0]["logprobs"].take();
    let asked = json!({"prompt": ([start, vec![chosen]].concat()), "max_tokens": 0, "logprobs": 0, "echo": true});
    let choice = reply(&engine, COMPLETIONS, &asked).await["choices"][0].take();
    let last = |name: &str| choice["logprobs"][name].as_array().unwrap().last().unwrap();
    assert_eq!(last("token_logprobs"), &generated["token_logprobs"][0]);
    let text = choice["text"].as_str().unwrap();
    assert!(
        text.ends_with("the cafés") && *last("text_offset") == text.chars().count() - 1,
        "{choice}"
    );
}

#[tokio::test]
async fn an_echo_comes_before_each_choice_and_may_be_all_of_it() {
    let engine = engine("qwen2");
    let asked = json!({"prompt": ["a b", engine.vocabulary.encode_plain("c")], "n": 2, "seed": 1, "max_tokens": 4});
    let texts = |reply: &Value| {
        [0, 1, 2, 3].map(|at| reply["choices"][at]["text"].as_str().unwrap().to_owned())
    };
    let plain = texts(&reply(&engine, COMPLETIONS, &asked).await);
    let echoed = both_ways(&engine, COMPLETIONS, with(asked.clone(), json!({"echo": true}))).await;
    let prompts = ["a b", "a b", "c", "c"];
    assert_eq!(texts(&echoed), [0, 1, 2, 3].map(|at| format!("{}{}", prompts[at], plain[at])));

    let alone =
        both_ways(&engine, COMPLETIONS, with(asked, json!({"echo": true, "max_tokens": 0}))).await;
    assert_eq!(texts(&alone), prompts);
    assert_eq!(
        json!([alone["usage"]["completion_tokens"], alone["choices"][3]["finish_reason"]]),
        json!([0, "length"])
    );
}
