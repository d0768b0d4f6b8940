use serde_json::{Value, json};

use super::{id, receipt};
use crate::api::dialect::CacheBlocks;
use crate::api::endpoint::Route;
use crate::api::request::Request;
use crate::explain::cache::{Diagnosis, PreviousTurn, Served};
use crate::explain::{DigestKey, Prompt, Turn, TurnKeys, TurnTable};
use crate::meter::inference::Cache;
use crate::meter::time::Timestamp;

const ENGINE: Served<'static> = Served {
    engine: "a",
    upstream_model: "m",
    input_tokens: 0,
    cached_tokens: 0,
    blocks: Some(CacheBlocks { tokens: 16, min_tokens: 0 }),
    has_restarted: false,
};

#[derive(Default)]
struct Gateway {
    table: TurnTable,
    requests: u32,
    session: Option<&'static str>,
    stored_tokens: Option<u64>,
}

impl Gateway {
    fn send(&mut self, body: &Value, input_tokens: u64, cached_tokens: u64) -> Cache {
        self.send_to(ENGINE, body, input_tokens, cached_tokens)
    }

    fn send_to(
        &mut self,
        engine: Served<'_>,
        body: &Value,
        input_tokens: u64,
        cached_tokens: u64,
    ) -> Cache {
        let routes = [
            ("system", Route::Messages),
            ("input", Route::Responses),
            ("prompt", Route::Completions),
        ];
        let route = routes
            .into_iter()
            .find(|(field, _)| !body[field].is_null())
            .map_or(Route::Chat, |(_, route)| route);
        let request = Request::inspect(route, body.to_string().into(), 16).unwrap();
        let key = DigestKey::new(1);
        let prompt = Prompt::of(&request, key).unwrap();
        let keys = TurnKeys::of(&request, self.session, key);
        let previous = PreviousTurn::among(self.table.find(&keys.searched), &prompt);
        let diagnosis =
            Diagnosis::new(&prompt, &previous, Served { input_tokens, cached_tokens, ..engine });
        self.requests += 1;
        let turn = Turn {
            id: id(self.requests),
            prompt,
            engine: engine.engine.into(),
            upstream_model: engine.upstream_model.into(),
            ended_at: Timestamp::from_unix_us(self.requests.into()),
            input_tokens,
            stored_tokens: self.stored_tokens,
        };
        self.table.remember(
            turn.into(),
            &keys.remembered,
            previous.comparison().and_then(|found| found.continued()),
        );
        let tokens = json!({"input": input_tokens, "cached_input": cached_tokens});
        diagnosis.into_cache(&previous, &receipt(0, 500.0, 900.0, json!({"tokens": tokens})), None)
    }
}

/// The first text is the system prompt. Each is repeated to 2,000 bytes.
fn chat(texts: &[&str]) -> Value {
    let roles = ["system"].into_iter().chain(["user", "assistant"].into_iter().cycle());
    let messages = roles
        .zip(texts)
        .map(|(role, text)| json!({"role": role, "content": text.repeat(2_000 / text.len())}));
    json!({"model": "m", "messages": messages.collect::<Vec<_>>()})
}

fn with(mut body: Value, name: &str, value: Value) -> Value {
    body[name] = value;
    body
}

/// The diagnosis of `second`, after a turn of 2,000 tokens.
fn after(first: &Value, second: &Value, cached_tokens: u64) -> Cache {
    let mut gateway = Gateway::default();
    assert_eq!(gateway.send(first, 2_000, 0).cause, "first_turn");
    gateway.send(second, 3_000, cached_tokens)
}

#[test]
fn the_first_part_that_differs_is_named_with_no_session_to_go_by() {
    let first = chat(&["S", "a", "b", "c"]);
    let next = chat(&["S", "a", "b", "c", "d", "e"]);
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    for (second, cached, cause, message, lost) in [
        (next.clone(), 1_984, "hit", None, 0),
        (next.clone(), 0, "evicted", None, 2_000),
        (next.clone(), 1_008, "evicted", None, 992),
        (chat(&["T", "a", "b", "c", "d", "e"]), 0, "system_changed", Some(0), 2_000),
        (chat(&["S", "A", "b", "c", "d", "e"]), 496, "message_changed", Some(1), 1_504),
        (chat(&["S", "a", "B", "c", "d", "e"]), 992, "message_changed", Some(2), 1_008),
        (chat(&["S", "a", "b", "C", "d", "e"]), 1_488, "message_changed", Some(3), 512),
        (with(chat(&["T", "a", "b", "c"]), "tools", tools), 0, "tools_changed", None, 2_000),
        (with(next.clone(), "reasoning_effort", "high".into()), 0, "settings_changed", None, 2_000),
        // What does not reach the prompt, or did not cost the cache, is no miss.
        (with(next.clone(), "temperature", 1.into()), 0, "evicted", None, 2_000),
        (with(next.clone(), "tool_choice", Value::Null), 0, "evicted", None, 2_000),
        (with(next, "reasoning_effort", "high".into()), 1_984, "hit", None, 0),
    ] {
        let cache = after(&first, &second, cached);
        assert_eq!(
            (&*cache.cause, cache.message, cache.lost_tokens, cache.previous),
            (cause, message, Some(lost), Some(id(1)))
        );
    }
    assert_eq!(after(&first, &chat(&["S", "x"]), 496).cause, "first_turn");
}

#[test]
fn a_window_that_drops_the_oldest_messages_loses_those_that_it_keeps() {
    let cache =
        after(&chat(&["S", "a", "b", "c", "d", "e"]), &chat(&["S", "c", "d", "e", "f", "g"]), 320);
    assert_eq!(
        (&*cache.cause, cache.message, cache.lost_tokens),
        ("message_changed", Some(1), Some(1_008))
    );
}

#[test]
fn an_unchanged_prompt_has_moved_or_its_engine_has_restarted() {
    let long = ["S", "a", "b", "c", "d", "e", "f", "g"];
    let late_change = ["S", "a", "b", "c", "d", "e", "f", "G", "h", "i"];
    for (engine, second, cause) in [
        (Served { engine: "b", ..ENGINE }, &long[..], "moved"),
        (Served { has_restarted: true, ..ENGINE }, &long, "engine_restarted"),
        (Served { upstream_model: "other", ..ENGINE }, &long, "settings_changed"),
        (Served { engine: "b", ..ENGINE }, &late_change, "moved"),
        (
            Served { engine: "b", ..ENGINE },
            &["S", "A", "b", "c", "d", "e", "f", "g"],
            "message_changed",
        ),
        (Served { blocks: None, ..ENGINE }, &long, "unknown"),
    ] {
        let mut gateway = Gateway::default();
        gateway.send(&chat(&long), 4_000, 0);
        assert_eq!(gateway.send_to(engine, &chat(second), 5_000, 0).cause, cause);
    }
}

#[test]
fn no_hit_is_a_miss_whatever_the_block_size_and_the_minimum() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let blocks = CacheBlocks {
            tokens: [1, 16, 128, 528][random.usize(..4)],
            min_tokens: [0, 1_024][random.usize(..2)],
        };
        let engine = Served { blocks: Some(blocks), ..ENGINE };
        let mut gateway = Gateway::default();
        let texts = ["S", "a", "b", "c", "d", "e", "f", "g"];
        let mut input = random.u64(20..1_500);
        gateway.send_to(engine, &chat(&texts[..2]), input, 0);
        for length in [4, 6, 8] {
            // A template writes the opening of an answer in another way once that is history.
            let cached = (input - random.u64(..12)) / blocks.tokens * blocks.tokens;
            input += random.u64(1..600);
            let cached = if cached < blocks.min_tokens { 0 } else { cached };
            let cache = gateway.send_to(engine, &chat(&texts[..length]), input, cached);
            assert_eq!((&*cache.cause, cache.lost_tokens), ("hit", Some(0)), "{blocks:?}");
        }
    }
}

#[test]
fn a_marker_that_moves_and_a_text_that_leaves_its_list_are_no_change() {
    let marked = |text: &str| json!([{"cache_control": {"type": "ephemeral"}, "type": "text", "text": text}]);
    let first = json!({"model": "m", "max_tokens": 9, "system": marked("S"), "messages": [{"role": "user", "content": marked("a")}]});
    let messages = json!([{"content": "a", "role": "user"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": marked("c")}]);
    let second = with(with(first.clone(), "messages", messages), "system", "S".into());
    assert_eq!(after(&first, &second, 0).cause, "evicted");
    let cache = after(&first, &with(second, "system", "T".into()), 0);
    assert_eq!((&*cache.cause, cache.message), ("system_changed", None));
}

#[test]
fn responses_and_plain_prompts_are_compared_too() {
    let first =
        json!({"model": "m", "instructions": "09:00", "input": [{"role": "user", "content": "a"}]});
    assert_eq!(
        after(&first, &with(first.clone(), "instructions", "09:01".into()), 0).cause,
        "system_changed"
    );

    let text: String = (0..3_000).map(|number| format!("{number} ")).collect();
    let plain =
        |start: &str, end: &str| json!({"model": "m", "prompt": format!("{start}{text}{end}")});
    let longer = "more ".repeat(200);
    assert_eq!(after(&plain("09:00", ""), &plain("09:00", &longer), 1_984).cause, "hit");
    assert_eq!(after(&plain("09:00", ""), &plain("09:00", &longer), 0).cause, "evicted");
    let cache = after(&plain("09:00", ""), &plain("09:01", &longer), 0);
    assert_eq!((&*cache.cause, cache.message), ("message_changed", None));
}

#[test]
fn a_session_finds_a_turn_that_shares_no_message_and_passes_over_its_side_requests() {
    let mut gateway = Gateway { session: Some("s"), ..Gateway::default() };
    let one_question = |system: &str, question: &str| json!({"model": "m", "messages": [{"role": "system", "content": system}, {"role": "user", "content": question}]});
    let rules = "rules ".repeat(900);
    gateway.send(&one_question(&format!("09:00 {rules}"), "Why?"), 1_000, 0);
    assert_eq!(
        gateway.send(&one_question(&format!("09:01 {rules}"), "How?"), 1_000, 0).cause,
        "system_changed"
    );
    assert_eq!(
        gateway.send(&one_question(&format!("09:01 {rules}"), "Who?"), 1_000, 976).cause,
        "hit"
    );

    gateway.send(&chat(&["S", "a"]), 1_000, 0);
    assert_eq!(
        gateway.send(&one_question("Write a title.", "About a."), 300, 0).cause,
        "first_turn"
    );
    let cache = gateway.send(&chat(&["S", "a", "b", "c"]), 2_000, 992);
    assert_eq!((&*cache.cause, cache.previous), ("hit", Some(id(4))));
}

#[test]
fn what_cannot_be_told_is_unknown_with_its_reason() {
    let reason = |cache: Cache| (cache.cause == "unknown").then_some(cache.reason).flatten();
    let mut first = chat(&["S", "a", "b", "c"]);
    let mut second = chat(&["S", "a", "b", "c", "d", "e"]);
    for body in [&mut first, &mut second] {
        body["messages"][2]["reasoning_content"] = "Hm.".into();
        body["messages"][3]["role"] = "tool".into();
    }
    assert_eq!(reason(after(&first, &second, 992)).unwrap(), "reasoning_may_be_dropped");
    assert_eq!(after(&first, &second, 0).cause, "evicted");
    second["messages"][5]["role"] = "tool".into();
    assert_eq!(after(&first, &second, 992).cause, "evicted");

    let many =
        json!({"model": "m", "messages": vec![json!({"role": "user", "content": "a"}); 5_000]});
    assert_eq!(reason(after(&many, &many, 0)).unwrap(), "too_many_messages");

    for (stored, cached, cause) in [(0, 0, "unknown"), (500, 500, "hit"), (500, 0, "evicted")] {
        let mut gateway = Gateway { stored_tokens: Some(stored), ..Gateway::default() };
        gateway.send(&first, 2_000, 0);
        assert_eq!(gateway.send(&first, 2_000, cached).cause, cause);
    }
}

#[test]
fn a_loss_is_priced_at_what_its_tokens_were_charged_and_timed_by_its_own_prefill() {
    let body = chat(&["S", "a"]);
    let request = Request::inspect(Route::Chat, body.to_string().into(), 16).unwrap();
    let key = DigestKey::new(1);
    let prompt = Prompt::of(&request, key).unwrap();
    let mut gateway = Gateway::default();
    gateway.send(&body, 8_000, 0);
    let previous = PreviousTurn::among(
        gateway.table.find(&TurnKeys::of(&request, None, key).searched),
        &prompt,
    );
    let diagnosis = Diagnosis::new(&prompt, &previous, Served { input_tokens: 10_000, ..ENGINE });

    let unpriced = json!({"tokens": {"input": 10_000, "cached_input": 0}});
    let mut priced = with(
        unpriced.clone(),
        "price",
        json!({"input": "3", "cached_input": "0.3", "output": "15"}),
    );
    priced["lines"] = json!([
        {"unit": "input", "quantity": 4_000, "rate": "3", "cost": "0.012"},
        {"unit": "cache_write", "quantity": 6_000, "rate": "3.75", "cost": "0.0225"},
    ]);
    // 6,000 tokens at 3.45 more and 2,000 at 2.70 more; or 400 ms at 9 an hour.
    for (more, hourly_cost, lost_cost) in [
        (priced, Some("9"), Some("0.0261")),
        (unpriced.clone(), Some("9"), Some("0.001")),
        (unpriced, None, None),
    ] {
        let money = |amount: Option<&str>| amount.map(|amount| amount.parse().unwrap());
        let cache =
            diagnosis.into_cache(&previous, &receipt(0, 500.0, 900.0, more), money(hourly_cost));
        assert_eq!(
            (cache.lost_tokens, cache.lost_ms, cache.lost_cost),
            (Some(8_000), Some(400.0), money(lost_cost))
        );
    }
}

#[test]
fn claude_codes_billing_block_is_no_part_of_the_system_prompt() {
    let request = |billing: &str| {
        let texts = [format!("x-anthropic-billing-header: cch={billing};"), "S".into()];
        with(
            chat(&["S", "a"]),
            "system",
            texts.map(|text| json!({"type": "text", "text": text})).into(),
        )
    };
    let [first, second] = ["1", "2"].map(|billing| with(request(billing), "max_tokens", 9.into()));
    assert_eq!(after(&first, &second, 0).cause, "evicted");
}

#[test]
fn what_is_new_after_a_shared_prefix_is_not_lost() {
    let closing = |document: &str| {
        let mut body = chat(&["S", "a", "b", document]);
        body["messages"]
            .as_array_mut()
            .unwrap()
            .push(json!({"role": "user", "content": "Answer in JSON."}));
        body
    };
    let attached = |part: Value| {
        let mut body = chat(&["S", "a"]);
        body["messages"][1]["content"] = json!([part]);
        body
    };
    let image = |name: &str| attached(json!({"type": "image_url", "image_url": {"url": name}}));
    let schema = json!({"type": "json_object"});
    for (first, input, second, cached) in [
        (chat(&["S", "a", "b", "c"]), 2_000, chat(&["S", "a", "b", "C"]), 1_488),
        (closing("c"), 2_000, closing("C"), 1_488),
        (image("a.png"), 2_000, image("b.png"), 400),
        (
            attached(json!({"type": "file", "file": {"file_data": "…"}})),
            40_000,
            chat(&["S", "a"]),
            400,
        ),
        // Digits have far more tokens than the prose before them.
        (chat(&["S", "1"]), 2_400, with(chat(&["S", "b"]), "response_format", schema), 400),
    ] {
        let mut gateway = Gateway { session: Some("s"), ..Gateway::default() };
        gateway.send(&first, input, 0);
        assert_eq!(gateway.send(&second, 2_400, cached).cause, "hit", "{input} {cached}");
    }
    let mut gateway = Gateway { stored_tokens: Some(2_000), ..Gateway::default() };
    gateway.send(&chat(&["S", "a", "b", "c"]), 2_000, 0);
    assert_eq!(
        gateway.send(&chat(&["S", "a", "b", "C"]), 2_000, 0).reason.unwrap(),
        "no_breakpoint"
    );
}

#[test]
fn a_small_late_edit_is_not_blamed_for_an_eviction() {
    let mut first = chat(&["S", "a", "b", "c"]);
    first["messages"][3]["content"] = "Context: none. Why?".into();
    let mut second = chat(&["S", "a", "b", "c", "d", "e"]);
    second["messages"][3]["content"] = "Why?".into();
    assert_eq!(after(&first, &second, 0).cause, "evicted");
}

#[test]
fn digests_differ_by_key_and_by_scope() {
    let request = Request::inspect(Route::Chat, chat(&["S", "a"]).to_string().into(), 16).unwrap();
    let keys = [
        DigestKey::new(1),
        DigestKey::new(2),
        DigestKey::new(1).within("acme"),
        DigestKey::new(1).within("rival"),
    ];
    let digests = keys.map(|key| {
        (
            Prompt::of(&request, key).unwrap().messages[0].digest,
            TurnKeys::of(&request, None, key).searched,
        )
    });
    for (position, (part, searched)) in digests.iter().enumerate() {
        assert!(digests[..position].iter().all(|other| other.0 != *part && other.1 != *searched));
    }
}

#[test]
fn the_table_forgets_the_oldest_conversations_and_a_long_one_takes_the_room_of_one_turn() {
    let conversation = |name: u32, messages: u32| {
        let messages: Vec<_> = (0..messages)
            .map(|at| json!({"role": "user", "content": format!("{name} {at}")}))
            .collect();
        json!({"model": "m", "messages": messages})
    };
    let mut gateway = Gateway::default();
    gateway.send(&conversation(0, 1), 1_000, 0);
    let request =
        Request::inspect(Route::Chat, conversation(1, 4_000).to_string().into(), 16).unwrap();
    let prompt = Prompt::of(&request, DigestKey::new(1)).unwrap();
    let fill = |gateway: &mut Gateway, is_one_conversation: bool| {
        for number in 1_000..1_300 {
            let turn = Turn {
                id: id(number),
                prompt: prompt.clone(),
                engine: "a".into(),
                upstream_model: "m".into(),
                ended_at: Timestamp::default(),
                input_tokens: 1,
                stored_tokens: None,
            };
            gateway.table.remember(
                turn.into(),
                &[number.into()],
                is_one_conversation.then(|| id(number - 1)),
            );
        }
    };
    fill(&mut gateway, true);
    assert_eq!(gateway.send(&conversation(0, 2), 1_100, 0).cause, "evicted");
    fill(&mut gateway, false);
    assert_eq!(gateway.send(&conversation(0, 3), 1_200, 0).cause, "first_turn");
}
