//! Rate cards: what a request is charged, what is held for it, and where its lines show.

use crate::support::*;

const BIG: &str = r#"
[[models]]
name = "chat"
upstreams = ["hosted"]
[models.price]
input = 5
output = 30
cached_input = 0.5
search = 0.01
tiers = [{ above = 272000, input = 10, output = 45 }]
service_tiers = { flex = { input = 2.5, output = 15 }, priority = { input = 10, output = 60 } }
"#;

fn hosted(kind: &str, settings: &str) -> (Upstream, Tacho) {
    let upstream = Upstream::start();
    let url = upstream.url();
    let config =
        format!("[[upstreams]]\nname = \"hosted\"\nurl = \"{url}\"\nkind = \"{kind}\"\n{settings}");
    (upstream, Tacho::with_config(&config))
}

/// Answers with this usage, and with `labels` on every chunk.
fn answer(upstream: &Upstream, labels: Value, usage: Value) {
    upstream.answer(move |wire| {
        let events = [text("a"), finish(), json!({"choices": [], "usage": usage})];
        wire.events(events.map(|event| with(event, labels.clone()))).done()
    });
}

fn counts(input: u64, output: u64) -> Value {
    json!({"prompt_tokens": input, "completion_tokens": output})
}

#[test]
fn a_long_prompt_and_a_service_tier_have_their_own_rates() {
    let (upstream, tacho) = hosted("openai", BIG);
    answer(&upstream, json!({"service_tier": "default"}), counts(400_000, 2_000));
    for stream in [true, false] {
        let receipt = tacho.receipt(&tacho.chat(request(stream)));
        assert_has(
            &receipt,
            json!({"cost": "4.09", "price_source": "config", "service_tier": "default", "price": {"input": "10.00"}}),
        );
        let lines = json!([
            {"unit": "input", "quantity": 400_000, "rate": "10", "cost": "4.00"},
            {"unit": "output", "quantity": 2_000, "rate": "45", "cost": "0.09"},
        ]);
        assert_eq!(receipt["lines"], lines);
    }
    answer(&upstream, json!({"service_tier": "flex"}), counts(100_000, 1_000));
    assert_has(
        &tacho.receipt(&tacho.chat(request(true))),
        json!({"cost": "0.265", "service_tier": "flex"}),
    );

    assert_eq!(
        tacho.metric("tacho_billed_units_total", &["unit=\"input\"", "priced=\"true\""]),
        900_000.0
    );
    assert_eq!(tacho.metric("tacho_billed_cost_total", &["unit=\"input\""]), 8.25);
}

#[test]
fn a_one_hour_cache_write_costs_twice_claudes_input_in_any_protocol() {
    let model = "[[models]]\nname = \"chat\"\nupstreams = [\"hosted\"]\nprice = { input = 4, cache_write = 5, output = 0 }";
    let (upstream, tacho) = hosted("anthropic", model);
    upstream.answer(|wire| {
        let lifetimes = json!({"ephemeral_1h_input_tokens": 100_000});
        message_stream(wire, json!({"input_tokens": 0, "output_tokens": 1, "cache_creation_input_tokens": 100_000, "cache_creation": lifetimes}))
    });
    for route in [CHAT, "/v1/messages"] {
        let receipt =
            tacho.receipt(&tacho.client.post(route, with(request(true), json!({"max_tokens": 9}))));
        let lines = json!([{"unit": "output"}, {"unit": "cache_write_1h", "rate": "8"}]);
        assert_has(
            &receipt,
            json!({"cost": "0.80", "tokens": {"input": 100_000, "cache_write": 100_000}, "lines": lines}),
        );
    }
}

#[test]
fn what_has_a_rate_needs_no_allow() {
    let (upstream, tacho) = hosted("openai", BIG);
    upstream.answer_each(|received, wire| match received.json().get("input") {
        Some(_) => response_stream(wire),
        None => hello_either_way(received, wire),
    });
    let chat = |more| tacho.chat(with(request(true), more));
    let respond = |tools| {
        tacho.client.post(
            "/v1/responses",
            json!({"model": "chat", "input": "Hi", "stream": true, "tools": tools}),
        )
    };
    assert_eq!(chat(json!({"service_tier": "priority"})).status, 200);
    assert_eq!(respond(json!([{"type": "web_search"}])).status, 200);
    let searched = tacho.receipt(&chat(json!({"web_search_options": {}})));
    assert_has(&searched["lines"][2], json!({"unit": "search", "quantity": 1, "cost": "0.01"}));

    for refused in [
        chat(json!({"service_tier": "ultrafast"})),
        chat(json!({"models": ["other"]})),
        chat(json!({"tools": [{"type": "web_search"}]})),
        respond(json!([{"type": "web_search"}, {"type": "code_interpreter"}])),
    ] {
        assert!(refused.assert_error(400, "unsupported_parameter").contains("allow"));
    }
}

#[test]
fn a_hold_covers_the_dearest_rate_that_the_request_could_get() {
    let (upstream, tacho) = hosted("openai", BIG);
    upstream.answer_each(hello_either_way);
    let cap_within = |name: &str, more: Value| {
        let client = tacho.client_of(
            json!({"name": name, "limits": {"budgets": [{"cost": "0.06", "per": "day"}]}}),
            json!({}),
        );
        assert_eq!(
            client
                .post(
                    CHAT,
                    with(with(request(true), json!({"max_completion_tokens": 9_000})), more)
                )
                .status,
            200
        );
        upstream.last_post().json()["max_completion_tokens"].take()
    };
    // The account's own default may be the priority tier, at 60 a million.
    assert_between(&cap_within("open", json!({})), 990.0, 999.0);
    assert_between(&cap_within("standard", json!({"service_tier": "default"})), 1_990.0, 1_999.0);
    // A search costs a cent, and what it finds may take the prompt into the dearer tier, at 45.
    assert_between(
        &cap_within("search", json!({"service_tier": "default", "web_search_options": {}})),
        1_100.0,
        1_111.0,
    );
}

#[test]
fn a_refusal_names_what_searches_may_cost() {
    let (_upstream, tacho) = hosted("openai", BIG);
    let client = tacho.client_of(
        json!({"name": "a", "limits": {"budgets": [{"cost": "0.45", "per": "day"}]}}),
        json!({}),
    );
    let refused = client.post(
        "/v1/responses",
        json!({"model": "chat", "input": "Hi", "tools": [{"type": "web_search"}]}),
    );
    assert!(
        refused
            .assert_error(429, "insufficient_quota")
            .contains("beside the 0.50 that its searches")
    );
}

#[test]
fn usage_that_no_rate_covers_is_flagged_and_shown_apart() {
    let (upstream, tacho) = hosted("openai", BIG);
    answer(&upstream, json!({}), counts(1_000, 100));
    tacho.chat(request(true));
    answer(
        &upstream,
        json!({}),
        with(
            counts(1_000, 100),
            json!({"prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 400}}),
        ),
    );
    let receipt = tacho.receipt(&tacho.chat(request(true)));
    assert_has(&receipt, json!({"cost": "0.008", "flags": ["unpriced_usage"]}));
    assert_has(&receipt["lines"][2], json!({"unit": "audio_input", "rate": "5", "unpriced": true}));

    let report =
        |query: &str| tacho.admin.get(&format!("/admin/v1/usage?{query}")).json()["data"].take();
    assert_has(
        &report(""),
        json!([{"cost": "0.016", "unpriced_usage_requests": 1, "unpriced_usage_cost": "0.002", "provider_cost": null}]),
    );
    assert_has(
        &report("group_by=unit"),
        json!([
            {"unit": "audio_input", "quantity": 400, "cost": "0.002", "unpriced_usage_cost": "0.002", "requests": 0},
            {"unit": "input", "quantity": 1_600, "cost": "0.008", "unpriced_usage_cost": "0.00", "requests": 2},
            {"unit": "output", "quantity": 200, "cost": "0.006", "output_tokens": 200},
        ]),
    );
}

#[test]
fn a_reply_from_another_model_is_priced_as_that_one_beside_the_providers_own_cost() {
    let small = "[[models]]\nname = \"small\"\nupstream_model = \"maker/small\"\nupstreams = [\"hosted\"]\nprice = { input = 1, output = 2 }";
    let (upstream, tacho) =
        hosted("openrouter", &format!("allow = [\"other_models\"]\n{BIG}\n{small}"));
    let receipt = |model: &str, cost: f64| {
        answer(
            &upstream,
            json!({"model": model}),
            with(
                counts(1_000, 100),
                json!({"cost": cost, "prompt_tokens_details": {"cached_tokens": 0}}),
            ),
        );
        tacho.receipt(&tacho.chat(with(request(true), json!({"models": ["maker/small"]}))))
    };
    assert_has(
        &receipt("maker/small", 0.0012),
        json!({"model": "chat", "served_model": "small", "cost": "0.0012", "provider_cost": "0.0012", "flags": []}),
    );
    assert_has(
        &receipt("chat-2026-12-01", 0.01),
        json!({"served_model": "chat", "cost": "0.008", "provider_cost": "0.01", "flags": ["cost_mismatch"]}),
    );
    assert_has(
        &receipt("maker/unheard-of", 0.008),
        json!({"served_model": "chat", "cost": "0.008", "flags": ["unpriced_usage"]}),
    );

    assert_has(
        &tacho.admin.get("/admin/v1/usage?group_by=model,served_model").json()["data"],
        json!([
            {"model": "chat", "served_model": "chat", "requests": 2, "cost": "0.016", "provider_cost": "0.018"},
            {"model": "chat", "served_model": "small", "requests": 1, "cost": "0.0012"},
        ]),
    );
}

#[test]
fn a_model_that_always_searches_is_charged_for_that() {
    let model = "[[models]]\nname = \"chat\"\nupstream_model = \"sonar\"\nupstreams = [\"hosted\"]\nprice = { input = 0, search = 0.008 }";
    let (upstream, tacho) = hosted("compatible", model);
    upstream.answer(hello);
    assert_eq!(tacho.receipt(&tacho.chat(request(true)))["cost"], "0.008");
}

#[test]
fn a_rerank_that_is_billed_by_the_search_needs_no_count_of_tokens() {
    let model = |name, price| {
        format!("[[models]]\nname = \"{name}\"\nupstreams = [\"hosted\"]\nprice = {{ {price} }}\n")
    };
    let (upstream, tacho) = hosted(
        "compatible",
        &(model("searches", "search = 0.002") + &model("tokens", "input = 1")),
    );
    upstream.answer(|wire| {
        wire.json(
            200,
            json!({"results": [{"index": 0}], "meta": {"billed_units": {"search_units": 2}}}),
        )
    });
    let client = tacho.client_of(
        json!({"name": "a", "limits": {"budgets": [{"cost": "1", "per": "day"}]}}),
        json!({}),
    );
    let rerank = |model| {
        client.post("/v1/rerank", json!({"model": model, "query": "q", "documents": ["d"]}))
    };
    assert_eq!(rerank("searches").status, 200);
    let lines = json!([{"unit": "search", "quantity": 2, "rate": "0.002"}]);
    assert_has(
        &tacho.nth_receipt(1),
        json!({"cost": "0.004", "lines": lines, "tokens": {"source": "estimated"}}),
    );
    rerank("tokens").assert_error(502, "invalid_token_count");
    for (usage, cost) in
        [(json!({"search_units": 3}), "0.006"), (json!({"total_tokens": 9}), "0.002")]
    {
        upstream
            .answer(move |wire| wire.json(200, json!({"results": [{"index": 0}], "usage": usage})));
        let receipt = client.get(&format!("/v1/receipts/{}", rerank("searches").id())).json();
        assert_eq!(receipt["cost"], cost);
    }
    client
        .post(CHAT, with(request(true), json!({"model": "searches"})))
        .assert_error(403, "model_not_priced");
}

#[test]
fn a_bad_price_is_named_and_the_old_one_stays() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(hello);
    let with_price = |price: &str| {
        config(&upstream.url(), "compatible", "")
            .replace("input = 0.10, cached_input = 0.01, output = 0.40", price)
    };
    // A replica's file begins with a line for its cluster.
    let line = 5 + usize::from(is_cluster());
    let negative = format!("line {line}: `output`: expected an amount such as 0.25: not negative");
    for (price, cause) in [
        (
            "input = 1, tiers = [{ above = 9, input = 2 }, { above = 9, output = 3 }]",
            "the `price` of `chat`: two of `tiers` overlap, since both have `above = 9`",
        ),
        ("input = 1, service_tiers = { flex = { output = -2 } }", &negative),
        ("input = 1, audio_inpt = 2", "did you mean `audio_input`?"),
        ("input = 1, tiers = [{ input = 2 }]", "lacks `above`"),
        (
            "input = 1, service_tiers = { default = { input = 2 } }",
            "`default` is the standard service tier",
        ),
        ("output = 1", "missing key `input`"),
    ] {
        let message = tacho.reload(&with_price(price)).assert_error(409, "invalid_configuration");
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(tacho.receipt(&tacho.chat(request(true)))["cost"], "0.0000013");

    assert_eq!(tacho.reload(&with_price("input = 0.2, output = 0.40")).status, 200);
    let rates = json!({"input": {"from": "0.1", "to": "0.2"}, "cached_input": {"from": "0.01", "to": null}});
    let audit = tacho.admin.get("/admin/v1/audit?target=chat").json();
    assert_has(&audit["data"], json!([{"action": "price.change", "actor": "admin"}]));
    assert_eq!(audit["data"][0]["details"], json!({"upstream": "engine", "rates": rates}));
}
