//! Chat templates, and the formats of calls and reasoning, from a request to its reply.

use std::fs;

use tacho_kernels::{Batch, Error, Output};

use super::*;

/// A model that answers with given tokens, unless a grammar rules them out, and notes its last prompt.
struct Scripted {
    reply: Vec<u32>,
    next: usize,
    logits: Vec<f32>,
    prompt: Arc<std::sync::Mutex<Vec<u32>>>,
}

impl Forward for Scripted {
    fn step(&mut self, batch: &Batch) -> std::result::Result<Vec<Output<'_>>, Error> {
        if batch.runs[0].position == 0 {
            self.next = 0;
            self.prompt.lock().unwrap().clone_from(&batch.tokens);
        }
        self.logits.fill(0.0);
        self.logits[self.reply[self.next.min(self.reply.len() - 1)] as usize] = 100.0;
        self.next += 1;
        Ok(vec![Output::Logits(&mut self.logits)])
    }
}

/// An engine whose model writes `reply`, and a function that gives the last prompt's text.
fn scripted(settings: &Settings, reply: &str) -> (Arc<Engine>, impl Fn() -> String + use<>) {
    let settings = Settings {
        step_tokens: NonZeroU16::new(1_024),
        cache_expiry: Duration::ZERO,
        draft_tokens: 0,
        ..settings.clone()
    };
    let mut loaded = load(&settings).unwrap();
    let vocabulary = &loaded.vocabulary;
    let reply = [vocabulary.encode_rendered(reply, 999).unwrap(), vec![vocabulary.ends[0]]];
    let prompt = Arc::default();
    loaded.placed.model = Box::new(Scripted {
        reply: reply.concat(),
        next: 0,
        logits: vec![0.0; vocabulary.size()],
        prompt: Arc::clone(&prompt),
    });
    let engine = Engine::with_model(loaded, &settings, &Arc::default()).unwrap();
    let vocabulary = engine.vocabulary.clone();
    let last_prompt = move || {
        let prompt = prompt.lock().unwrap();
        String::from_utf8(prompt.iter().flat_map(|id| vocabulary.spelling(*id)).copied().collect())
            .unwrap()
    };
    (engine, last_prompt)
}

/// The tiny Qwen3, with `<think>` and `<tool_call>` as control tokens.
fn with_control_markers() -> (tempfile::TempDir, Settings) {
    let (folder, settings) = copy_of("qwen3");
    edit_json(&folder.path().join("tokenizer.json"), |tokenizer| {
        for token in tokenizer["added_tokens"].as_array_mut().unwrap() {
            token["special"] = true.into();
        }
    });
    (folder, settings)
}

fn with_template(source: &str) -> (tempfile::TempDir, Settings) {
    let (folder, settings) = copy_of("qwen3");
    fs::write(folder.path().join("chat_template.jinja"), source).unwrap();
    (folder, settings)
}

/// The reasoning, the content, the calls and the finish reason.
async fn said(engine: &Arc<Engine>, more: Value) -> Value {
    let reply = both_ways(engine, CHAT, chat(with(json!({"max_tokens": 200}), more))).await;
    let message = &reply["choices"][0]["message"];
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let calls = calls.map(|call| json!([call["function"]["name"], call["function"]["arguments"]]));
    json!([
        message["reasoning_content"],
        message["content"],
        calls.collect::<Value>(),
        reply["choices"][0]["finish_reason"]
    ])
}

#[tokio::test]
async fn markers_that_are_control_tokens_are_read_with_or_without_a_grammar() {
    let (_folder, settings) = with_control_markers();
    let call = "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";
    let (engine, _) = scripted(&settings, &format!("<think>Hm.</think>\n\n{call}"));
    for more in
        [json!({}), json!({"tool_choice": "required"}), json!({"parallel_tool_calls": false})]
    {
        assert_eq!(
            said(&engine, with(json!({"tools": tools()}), more)).await,
            json!(["Hm.", null, [["now", "{}"]], "tool_calls"])
        );
    }
    // A grammar that leaves the model no choice spells the markers with their own tokens too.
    let forced = json!({"tools": [tools()[1]], "tool_choice": "required", "parallel_tool_calls": false,
                        "reasoning_effort": "none", "logprobs": true, "max_tokens": 200});
    let reply = reply(&scripted(&settings, "").0, CHAT, &chat(forced)).await;
    let tokens = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(
        [&tokens[0]["token"], &tokens[tokens.len() - 2]["token"]],
        ["<tool_call>", "</tool_call>"]
    );
}

#[tokio::test]
async fn a_control_token_ends_the_reasoning_that_the_prompt_opened() {
    let (folder, settings) = with_control_markers();
    fs::write(folder.path().join("chat_template.jinja"), "{{ messages[0].content }}<think>\n")
        .unwrap();
    let (engine, _) = scripted(&settings, "Hm.</think>Yes<|im_start|>.");
    assert_eq!(said(&engine, json!({})).await, json!(["Hm.", "Yes.", [], "stop"]));
}

#[tokio::test]
async fn only_an_assistant_s_text_may_spell_a_marker_that_is_a_control_token() {
    let (_folder, settings) = with_control_markers();
    let (engine, last_prompt) = scripted(&settings, "");
    let vocabulary = &engine.vocabulary;
    let controls = |text: String| {
        let ids = vocabulary.encode_rendered(&text, 99).unwrap();
        ids.into_iter().filter(|id| vocabulary.is_control(*id)).count()
    };
    let text = "<tool_call><|im_end|></think>";
    assert_eq!([vocabulary.escaped(text), vocabulary.escaped_reply(text)].map(controls), [0, 2]);

    let turns = [("user", "A</think>"), ("assistant", "<think>Old</think>B"), ("user", "C")];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    said(&engine, json!({"messages": messages})).await;
    assert!(last_prompt().contains("A</think><|im_end|>\n<|im_start|>assistant\nB<|im_end|>"));
}

#[tokio::test]
async fn llama_may_make_two_calls_and_be_sent_both_results() {
    let first = r#"{"name": "add", "parameters": {"b": 1, "a": "日本"}}"#;
    let second = r#"{"name": "now", "parameters": {}}"#;
    let calls = json!([["add", r#"{"b": 1, "a": "日本"}"#], ["now", "{}"]]);
    let (engine, _) = scripted(&settings("llama3"), &format!("<|python_tag|>{first}; {second}"));
    let tools =
        json!([{"type": "function", "function": {"name": "add", "parameters": {}}}, tools()[1]]);
    assert_eq!(
        said(&engine, json!({"tools": tools})).await,
        json!([null, null, calls, "tool_calls"])
    );

    let (engine, last_prompt) = scripted(&settings("llama3"), &format!("{first}; {second}"));
    let required = json!({"tools": tools, "tool_choice": "required"});
    assert_eq!(said(&engine, required.clone()).await[2], calls);
    let only_one = with(required, json!({"parallel_tool_calls": false}));
    assert_eq!(said(&engine, only_one).await[2], json!([calls[0]]));

    let call = |id: &str| json!({"id": id, "function": {"name": id, "arguments": "{}"}});
    let result =
        |id: &str| json!({"role": "tool", "tool_call_id": id, "content": format!("{id}!")});
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call("f"), call("g")]},
                          result("g"), result("f")]);
    said(&engine, json!({"messages": messages})).await;
    let prompt = last_prompt();
    let turns = prompt.split("<|eot_id|>").filter_map(|turn| Some(turn.split_once("\n\n")?.1));
    assert_eq!(
        turns.skip(2).collect::<Vec<_>>(),
        [
            r#"{"name": "f", "parameters": {}}"#,
            "\"f!\"",
            r#"{"name": "g", "parameters": {}}"#,
            "\"g!\"",
            ""
        ]
    );
}

#[tokio::test]
async fn a_format_that_cannot_be_read_is_refused_and_plain_chat_still_works() {
    let (_folder, settings) = with_template(
        "{% if tools is iterable and tools | length > 0 %}{{ tools | tojson }}{% endif %}\
         {% for turn in messages %}{{ turn.content }}{% for call in turn.tool_calls %}\
         <tool_call><function={{ call.function.name }}>{{ call.function.arguments.text }}</tool_call>\
         {% endfor %}{% endfor %}",
    );
    let (engine, last_prompt) = scripted(&settings, "Yes");
    assert_eq!(said(&engine, json!({})).await, json!([null, "Yes", [], "stop"]));
    assert_eq!(last_prompt(), "Hi");
    let (status, text) = send(&engine, CHAT, &chat(json!({"tools": tools()}))).await;
    assert!(status == 400 && text.contains("'tools' cannot be used, since the model writes calls"));

    let (_folder, settings) = with_template(
        "{% for turn in messages %}Hm: {{ turn.reasoning_content }} So: {{ turn.content }}{% endfor %}",
    );
    let (status, text) = send(&scripted(&settings, "").0, CHAT, &chat(json!({}))).await;
    assert!(status == 400 && text.contains("marks its reasoning"), "{text}");
}

#[tokio::test]
async fn a_chat_with_tools_takes_the_template_named_tool_use() {
    let default = "Plain{{ pad_token }}";
    let tool_use = "{{ tools[0].function.name }}: <tool_call>{\"name\": ...}";
    let assert_chosen = async |settings: &Settings| {
        let (engine, last_prompt) = scripted(settings, "<tool_call>{\"name\": \"now\"}");
        said(&engine, json!({})).await;
        assert_eq!(last_prompt(), "Plain<|endoftext|>");
        assert_eq!(said(&engine, json!({"tools": tools()})).await[2], json!([["now", "{}"]]));
        assert_eq!(last_prompt(), "add: <tool_call>{\"name\": ...}");
    };

    let (folder, settings) = copy_of("qwen2");
    let listed = json!([{"name": "tool_use", "template": tool_use}, {"name": "default", "template": default}]);
    for templates in [listed, json!({"default": default, "tool_use": tool_use})] {
        let config = folder.path().join("tokenizer_config.json");
        edit_json(&config, |config| config["chat_template"] = templates);
        assert_chosen(&settings).await;
    }

    let (folder, mut settings) = with_template(default);
    let additional = folder.path().join("additional_chat_templates");
    fs::create_dir(&additional).unwrap();
    fs::write(additional.join("tool_use.jinja"), tool_use).unwrap();
    assert_chosen(&settings).await;

    settings.model += "/model.gguf";
    add_to_gguf(settings.model.as_ref(), "tokenizer.chat_template.tool_use", &tool_use.into());
    let (engine, last_prompt) = scripted(&settings, "");
    said(&engine, json!({"tools": tools()})).await;
    assert_eq!(last_prompt(), "add: <tool_call>{\"name\": ...}");
}

#[tokio::test]
async fn reasoning_is_turned_off_though_the_template_always_opens_it() {
    let (_folder, settings) = with_template("{{ messages[0].content ~ '<think>\n' }}");
    let (engine, last_prompt) = scripted(&settings, "Yes");
    let reply = said(&engine, json!({"reasoning_effort": "none"})).await;
    assert_eq!(reply, json!([null, "Yes", [], "stop"]));
    assert_eq!(last_prompt(), "Hi<think>\n\n</think>\n\n");
}

#[tokio::test]
async fn what_a_template_leaves_out_of_a_tool_round_trip_is_written_as_text() {
    let call = json!({"function": {"name": "now", "arguments": "{\"a\":1}"}});
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
                          {"role": "tool", "content": "Noon"}]);
    let written = "|assistant:Wait.\n<tool_call>\n{\"name\": \"now\", \"arguments\": {\"a\": 1}}\n</tool_call>";
    let turns = "{% for turn in messages %}|{{ turn.role }}:{{ turn.content }}{% endfor %}";
    for (head, start, result) in [
        (
            "",
            "|system:You can use these tools:\n{\"name\": \"add\"",
            "|user:<tool_response>\nNoon\n</tool_response>",
        ),
        (
            "{{ tools[0].function.name }}<tool_call>{\"name\"",
            "add<tool_call>{\"name\"|user:Hi",
            "|tool:Noon",
        ),
    ] {
        let (_folder, settings) = with_template(&format!("{head}{turns}"));
        let (engine, last_prompt) = scripted(&settings, "Yes");
        said(&engine, json!({"messages": messages, "tools": tools()})).await;
        let prompt = last_prompt();
        assert!(
            prompt.starts_with(start) && prompt.ends_with(&format!("{written}{result}")),
            "{prompt}"
        );
    }
}

#[tokio::test]
async fn a_suffix_is_put_between_the_model_s_own_tokens() {
    let (folder, settings) = copy_of("qwen3");
    let path = folder.path().join("tokenizer.json");
    let renamed = [
        ("<think>", "<|fim_prefix|>"),
        ("</think>", "<|fim_suffix|>"),
        ("<tool_call>", "<|fim_middle|>"),
    ];
    let tokenizer = renamed
        .iter()
        .fold(fs::read_to_string(&path).unwrap(), |json, (old, new)| json.replace(old, new));
    fs::write(path, tokenizer).unwrap();
    let (engine, last_prompt) = scripted(&settings, "b");
    let filled = reply(&engine, COMPLETIONS, &json!({"prompt": "a", "suffix": "c"})).await;
    assert_eq!(last_prompt(), "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>");
    assert_eq!(
        json!([filled["choices"][0]["text"], filled["usage"]["prompt_tokens"]]),
        json!(["b", 5])
    );
}

#[tokio::test]
async fn a_call_in_xml_is_streamed_as_json() {
    let (_folder, settings) =
        with_template(include_str!("../../../../tests/text/templates/xml.jinja"));
    let call = "<tool_call>\n<function=add>\n<parameter=b>\n7\n</parameter>\n<parameter=a>\nx\"y\n</parameter>\n</function>\n</tool_call>";
    let (engine, _) = scripted(&settings, &format!("Hm.</think>\n\n{call}"));
    for choice in ["auto", "required"] {
        assert_eq!(
            said(&engine, json!({"tools": tools(), "tool_choice": choice})).await,
            json!(["Hm.", null, [["add", r#"{"b": 7, "a": "x\"y"}"#]], "tool_calls"])
        );
    }
}
