use std::time::Instant;

use serde_json::{Value, json};

use super::*;
use crate::api::dialect::COMPATIBLE;
use crate::api::endpoint::Route;
use crate::api::reader::Reader;
use crate::api::request::Request;
use crate::meter::receipt::TokenSource;
use crate::meter::{Clock, Meter};
use crate::pricing::catalog::Catalog;

fn cards() -> Catalog {
    let entry = |input: f64| {
        json!({
            "input_cost_per_token": input, "output_cost_per_token": input * 2.0, "input_cost_per_token_flex": input / 2.0,
            "input_cost_per_token_priority": input * 3.0, "input_cost_per_token_above_200k_tokens": input * 2.0,
            "cache_creation_input_token_cost_above_1hr": input * 2.0, "cache_creation_input_token_cost_above_12hr": input * 4.0,
            "input_cost_per_audio_token": input * 8.0, "output_cost_per_audio_token": input * 16.0,
            "search_context_cost_per_query": {"search_context_size_medium": 0.01, "search_context_size_high": 0.02},
            "provider_specific_entry": {"fast": 6, "us": 1.1},
        })
    };
    Catalog::parse(&json!({"m": entry(1e-6), "dear": entry(1e-5)}).to_string()).unwrap()
}

fn request(route: Route, more: Value) -> Request {
    let mut body = json!({"model": "m", "messages": [], "input": "", "max_tokens": 9});
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    Request::inspect(route, body.to_string().into(), 64).unwrap()
}

/// The bill of a reply to model `m`, and each of its lines as `unit quantity rate`, with any model and `!` if unpriced.
fn billed(route: Route, asked: Value, events: &[Value]) -> (Bill, Vec<String>) {
    let (catalog, request, now) = (cards(), request(route, asked), Instant::now());
    let mut meter = Meter::new((&request).into(), &COMPATIBLE);
    let mut reader = Reader::new(route.protocol());
    for event in events {
        meter.observe_chunk(&reader.event(event.to_string().as_bytes()).unwrap(), now);
    }
    let clock = Clock { started: now, sent: now, ended: now };
    let identify = |name: &str| match catalog.get(name) {
        Some(_) if name == "m" => NamedModel::Requested,
        Some(entry) => NamedModel::Other { name: name.into(), card: entry.card.clone().unwrap() },
        None => NamedModel::Unknown,
    };
    let pricer = Pricer {
        card: catalog.get("m").unwrap().card.as_deref(),
        started_at: Timestamp::default(),
        requested: &request.paid_options(),
        details: meter.details(),
        is_finished: meter.is_finished(true),
        is_in_dollars: true,
        identify: &identify,
    };
    let bill = pricer.bill(meter.complete(clock).unwrap_or_else(|| meter.partial(clock)).tokens);
    let lines = bill.charge.iter().flat_map(|charge| &charge.lines).map(|line| {
        let rate = line.rate.map_or("none".into(), |rate| rate.to_string());
        let model = line.model.as_ref().map(|model| format!(" {model}")).unwrap_or_default();
        format!(
            "{} {} {rate}{model}{}",
            line.unit,
            line.quantity,
            if line.unpriced { "!" } else { "" }
        )
    });
    let lines = lines.collect();
    (bill, lines)
}

fn chat(more: Value, usage: Value) -> [Value; 2] {
    let mut first =
        json!({"model": "m", "choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]});
    first.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let mut counts = json!({"prompt_tokens": 1000, "completion_tokens": 100});
    counts.as_object_mut().unwrap().extend(usage.as_object().unwrap().clone());
    [first, json!({"choices": [], "usage": counts})]
}

#[test]
fn a_chat_is_billed_in_the_tier_that_its_reply_names() {
    let flex = json!({"service_tier": "flex"});
    let (bill, lines) = billed(Route::Chat, json!({}), &chat(flex.clone(), json!({})));
    assert_eq!((bill.service_tier.as_deref(), &*lines[0]), (Some("flex"), "input 1000 0.5"));
    let (bill, lines) =
        billed(Route::Chat, flex.clone(), &chat(json!({"service_tier": "default"}), json!({})));
    assert_eq!((bill.service_tier.as_deref(), &*lines[0]), (Some("default"), "input 1000 1"));
    assert_eq!(billed(Route::Chat, flex.clone(), &chat(json!({}), json!({}))).0.service_tier, None);
    assert_eq!(
        billed(Route::Chat, json!({"service_tier": "priority"}), &chat(json!({}), json!({}))).1[0],
        "input 1000 3"
    );
    // A reply that was cut before it named one.
    assert_eq!(billed(Route::Chat, flex, &[]).0.service_tier.as_deref(), Some("flex"));
    let (bill, lines) =
        billed(Route::Chat, json!({}), &chat(json!({"service_tier": "<b>\n"}), json!({})));
    assert_eq!((bill.service_tier.as_deref(), &*lines[0]), (Some("other"), "input 1000 1!"));
}

#[test]
fn a_chat_has_audio_seconds_and_an_implied_search() {
    let usage = json!({
        "prompt_tokens_details": {"cached_tokens": 200, "audio_tokens": 900}, "completion_tokens_details": {"audio_tokens": 60},
        "prompt_audio_seconds": 2.5,
    });
    let asked = json!({"web_search_options": {"search_context_size": "high"}});
    assert_eq!(
        billed(Route::Chat, asked, &chat(json!({}), usage)).1,
        [
            "cached_input 200 1",
            "output 40 2",
            "audio_input 800 8",
            "audio_output 60 16",
            "second 2.5 none!",
            "search 1 0.02"
        ]
    );
}

#[test]
fn a_providers_own_cost_is_kept_and_compared() {
    for (usage, theirs, differs) in [
        (json!({"cost": 0.0012}), Some("0.0012"), false),
        (json!({"cost": 0.00121}), Some("0.00121"), false),
        (json!({"cost": 0.0013}), Some("0.0013"), true),
        (
            json!({"cost": 0, "is_byok": true, "cost_details": {"upstream_inference_cost": 0.0012}}),
            Some("0.0012"),
            false,
        ),
        (
            json!({"cost": 0.0012, "is_byok": false, "cost_details": {"upstream_inference_cost": 0.0012}}),
            Some("0.0012"),
            false,
        ),
        (json!({"cost": {"total_cost": 0.006}}), Some("0.006"), true),
        (json!({"cost_in_usd_ticks": 12_000_000}), Some("0.0012"), false),
        (json!({"cost": -1}), None, false),
        (json!({"cost": 1e300}), None, false),
    ] {
        let (bill, _) = billed(Route::Chat, json!({}), &chat(json!({}), usage.clone()));
        let found = (bill.provider_cost.map(|cost| cost.to_string()), bill.has_cost_mismatch);
        assert_eq!(found, (theirs.map(Into::into), differs), "{usage}");
    }
}

#[test]
fn a_reply_from_another_model_is_priced_as_that_one() {
    let (bill, lines) = billed(Route::Chat, json!({}), &chat(json!({"model": "dear"}), json!({})));
    assert_eq!((bill.served_model.as_deref(), &*lines[0]), (Some("dear"), "input 1000 10"));
    let unknown = chat(json!({"model": "unheard-of"}), json!({}));
    assert_eq!(billed(Route::Chat, json!({}), &unknown).1[0], "input 1000 1");
    assert_eq!(
        billed(Route::Chat, json!({"models": ["unheard-of"]}), &unknown).1[0],
        "input 1000 1!"
    );
}

fn message(first_usage: Value, between: Option<Value>, last_usage: Value) -> Vec<Value> {
    let start = json!({"type": "message_start", "message": {"model": "m", "usage": first_usage}});
    let end =
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last_usage});
    [start].into_iter().chain(between).chain([end]).collect()
}

#[test]
fn a_message_has_cache_lifetimes_searches_a_speed_and_a_region() {
    let first = json!({
        "input_tokens": 10, "cache_creation_input_tokens": 300, "service_tier": "standard", "speed": "fast", "inference_geo": "us",
        "cache_creation": {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200},
    });
    let last = json!({"output_tokens": 5, "server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 9}});
    let (bill, lines) = billed(Route::Messages, json!({}), &message(first, None, last));
    assert_eq!(
        lines,
        [
            "input 10 6.6",
            "cache_write 100 6.6",
            "output 5 13.2",
            "cache_write_1h 200 13.2",
            "search 3 0.01"
        ]
    );
    assert_eq!(bill.service_tier.as_deref(), Some("fast"));
}

#[test]
fn a_message_that_is_cut_is_charged_for_the_searches_that_it_had() {
    let result = |content| json!({"type": "content_block_start", "content_block": {"type": "web_search_tool_result", "content": content}});
    let start = json!({"type": "message_start", "message": {"usage": {"input_tokens": 10}}});
    let (bill, lines) = billed(
        Route::Messages,
        json!({}),
        &[start, result(json!([])), result(json!({"error_code": "x"})), result(json!([{}]))],
    );
    assert_eq!(lines, ["input 16010 1", "search 2 0.01"]);
    assert_eq!(bill.tokens.source, Some(TokenSource::Estimated));
}

#[test]
fn the_longest_turn_chooses_the_tier_and_not_the_sum_of_turns() {
    let turns = [
        json!({"type": "compaction", "input_tokens": 180_000}),
        json!({"type": "message", "input_tokens": 25_000}),
    ];
    let last = json!({"input_tokens": 25_000, "output_tokens": 1, "iterations": turns});
    assert_eq!(
        billed(Route::Messages, json!({}), &message(json!({}), None, last)).1[0],
        "input 205000 1"
    );
}

#[test]
fn each_models_turns_in_a_message_have_that_models_rates() {
    let turn = |kind, model, input| json!({"type": kind, "model": model, "input_tokens": input, "output_tokens": 5});
    let advised = json!({"output_tokens": 5, "iterations": [
        turn("message", None, 10), turn("advisor_message", Some("dear"), 70), turn("advisor_message", Some("new"), 30),
    ]});
    assert_eq!(
        billed(Route::Messages, json!({}), &message(json!({"input_tokens": 10}), None, advised)).1,
        [
            "input 10 1",
            "output 5 2",
            "input 70 10 dear",
            "output 5 20 dear",
            "input 30 1!",
            "output 5 2!"
        ]
    );

    let switch = json!({"type": "content_block_start", "content_block": {"type": "fallback", "to": {"model": "dear"}}});
    let turns = [turn("message", Some("m"), 10), turn("fallback_message", Some("dear"), 12)];
    let last = json!({"input_tokens": 12, "output_tokens": 5, "iterations": turns});
    let (bill, lines) = billed(
        Route::Messages,
        json!({}),
        &message(json!({"input_tokens": 10}), Some(switch), last),
    );
    assert_eq!(lines, ["input 12 10", "output 5 20", "input 10 1 m", "output 5 2 m"]);
    assert_eq!(bill.served_model.as_deref(), Some("dear"));
}

#[test]
fn a_response_counts_each_hosted_call_once() {
    let search = |action| json!({"type": "web_search_call", "status": "completed", "action": {"type": action}});
    let items = [
        search("search"),
        search("open_page"),
        search("search"),
        json!({"type": "image_generation_call"}),
    ];
    let writes =
        json!({"cache_write_tokens": 40, "cache_write_tokens_details": {"ttl_12h_tokens": 30}});
    let usage = json!({"input_tokens": 50, "output_tokens": 5, "input_tokens_details": writes});
    for listed in [json!(items), json!([])] {
        let mut events = vec![
            json!({"type": "response.created", "response": {"model": "m", "service_tier": "auto", "output": []}}),
        ];
        events.extend(
            items.iter().map(|item| json!({"type": "response.output_item.done", "item": item})),
        );
        events.push(json!({"type": "response.completed", "response": {"service_tier": "default", "usage": usage, "output": listed}}));
        assert_eq!(
            billed(Route::Responses, json!({}), &events).1,
            [
                "input 10 1",
                "cache_write 10 1",
                "output 5 2",
                "cache_write_12h 30 4",
                "image 1 none!",
                "search 2 0.01"
            ]
        );
    }
}

#[test]
fn a_request_is_held_for_the_searches_and_lifetimes_that_it_can_have() {
    let searches = |route, asked| request(route, asked).paid_options().max_searches;
    let limited = json!({"type": "web_search_20250305", "max_uses": 3});
    assert_eq!(searches(Route::Messages, json!({"tools": [limited, limited]})), 6);
    assert_eq!(searches(Route::Responses, json!({"tools": [{"type": "web_search"}]})), 50);
    assert_eq!(
        searches(Route::Responses, json!({"tools": [{"type": "web_search"}], "max_tool_calls": 2})),
        2
    );
    assert_eq!(searches(Route::Rerank, json!({"query": "q", "documents": vec!["d"; 150]})), 2);
    assert_eq!(searches(Route::Chat, json!({})), 0);
    assert_eq!(
        request(Route::Messages, json!({"tools": [limited]})).prompt_size().contexts,
        Some(4)
    );

    let may_cache = |body: &str| {
        Request::inspect(Route::Chat, body.to_owned().into(), 64).unwrap().may_cache_for_long()
    };
    assert!(may_cache(r#"{"model":"m","messages":[{"cache_control":{"ttl":"1h"}}]}"#));
    assert!(may_cache(r#"{"model":"m","messages":[{"cache_control":{"t\u0074l":"1h"}}]}"#));
    assert!(!may_cache(r#"{"model":"m","messages":[{"cache_control":{"type":"ephemeral"}}]}"#));
}
