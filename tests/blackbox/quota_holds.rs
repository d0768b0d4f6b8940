//! What requests hold under a burst, and the order in which they wait.

use crate::quotas::{all_at_once, capped, first_budget, limit, obedient, tokens};
use crate::support::*;

fn saying(content: Value) -> Value {
    with(capped(false, 1), json!({"messages": [{"role": "user", "content": content}]}))
}

fn burst(tacho: &Tacho, count: usize, body: &Value) {
    let calls: Vec<_> = (0..count).map(|_| tacho.client.send("POST", CHAT, body)).collect();
    for reply in calls.into_iter().map(Call::finish).filter(|reply| reply.status != 200) {
        reply.assert_error(429, "insufficient_quota");
    }
}

fn counts_input(upstream: &Upstream, input: u64) {
    upstream
        .answer(move |wire| wire.pause(200).events([text("a"), finish(), usage(input, 1)]).done());
}

#[test]
fn input_passes_a_budget_by_at_most_one_request_s_whatever_it_is_made_of() {
    let pdf = "data:application/pdf;base64,QUJD";
    for (body, input) in [
        (saying(json!([{"type": "file", "file": {"file_data": pdf}}])), 150_000),
        (saying(json!([{"type": "image_url", "image_url": {"url": pdf}}])), 150_000),
        (saying(json!([{"type": "input_audio", "input_audio": {"data": "QUJD"}}])), 60_000),
        (
            saying(
                json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}]),
            ),
            36_000,
        ),
        (with(saying(json!("Hi")), json!({"web_search_options": {}})), 60_000),
        (saying(json!(" ".repeat(30_000))), 30_000),
    ] {
        let (upstream, tacho) = rig("compatible", "");
        upstream.answer_each(move |received, wire| {
            wire.pause(200);
            if received.json()["stream"] == true {
                return wire.events([text("a"), finish(), usage(input, 1)]).done();
            }
            let choice = json!({"index": 0, "message": {"content": "a"}, "finish_reason": "stop"});
            wire.json(200, with(usage(input, 1), json!({"choices": [choice]})));
        });
        limit(&tacho, tokens(100_000));
        burst(&tacho, 20, &body);
        assert_between(&first_budget(&tacho)["spent"], 96_000.0, (100_000 + input) as f64);
    }
}

#[test]
fn a_model_s_template_is_learnt_from_any_tenant_and_outlasts_a_restart_and_a_reload() {
    let (upstream, mut tacho) = rig("compatible", "");
    counts_input(&upstream, 3_000);
    assert_eq!(
        tacho.client_of(json!({"name": "other"}), json!({})).post(CHAT, request(false)).status,
        200
    );
    tacho.restart();
    assert_eq!(tacho.admin.post("/admin/v1/reload", "").status, 200);
    limit(&tacho, tokens(10_000));
    burst(&tacho, 20, &saying(json!("Hi")));
    assert_eq!(first_budget(&tacho)["spent"], 4 * 3_001);
}

#[test]
fn a_template_that_long_prompts_hide_is_held_for_and_one_tenant_s_excess_is_its_own() {
    let (upstream, tacho) = rig("compatible", "");
    let other = tacho.client_of(json!({"name": "other", "limits": tokens(1_000_000)}), json!({}));
    for (prompt, input) in [("word ".repeat(1_600), 7_000), ("Hi".into(), 120_000)] {
        counts_input(&upstream, input);
        assert_eq!(other.post(CHAT, saying(prompt.into())).status, 200);
    }
    limit(&tacho, tokens(30_000));
    let gate = Gate::before_output(&upstream);
    let calls = [(); 8].map(|()| tacho.client.send("POST", CHAT, saying(json!("Hi"))));
    upstream.wait_for_posts(2 + 5);
    sleep_ms(200);
    assert_eq!(upstream.posts().len(), 2 + 5);
    drop((gate, calls));
}

#[test]
fn files_do_not_race_past_a_token_rate() {
    let (upstream, tacho) = rig("compatible", "");
    counts_input(&upstream, 150_000);
    limit(&tacho, json!({"tokens_per_minute": 100_000}));
    let file = saying(json!([{"type": "file", "file": {"file_data": "QUJD"}}]));
    let calls = [(); 20].map(|()| tacho.client.send("POST", CHAT, &file));
    assert_eq!(calls.map(Call::finish).iter().filter(|reply| reply.status == 200).count(), 4);
}

#[test]
fn a_token_rate_holds_in_a_burst_and_better_once_replies_are_known_to_be_long() {
    let (upstream, tacho) = rig("compatible", "");
    let gate = Gate::before_output(&upstream);
    limit(&tacho, json!({"tokens_per_minute": 5_000}));
    let calls: Vec<_> =
        (0..40).map(|_| tacho.client.send("POST", CHAT, capped(false, 64_000))).collect();
    upstream.wait_for_posts(12);
    sleep_ms(300);
    assert!(upstream.posts().len() <= 13);
    drop(gate);
    assert!(
        calls.into_iter().all(|call| call.finish().status == 200),
        "short replies give their share back"
    );

    let (upstream, tacho) = rig("compatible", "");
    obedient(&upstream, 4_000);
    limit(&tacho, json!({"tokens_per_minute": 10_000}));
    assert_eq!(tacho.chat(capped(false, 4_000)).status, 200);
    let served = all_at_once(&tacho, 40, 4_000).iter().filter(|reply| reply.status == 200).count();
    assert_eq!(served, 2);
}

#[test]
fn requests_with_no_cap_run_side_by_side_under_a_small_budget() {
    let (upstream, tacho) = rig("compatible", "");
    let gate = Gate::before_output(&upstream);
    limit(&tacho, tokens(30_000));
    let calls = [(); 3].map(|()| tacho.client.send("POST", CHAT, request(false)));
    upstream.wait_for_posts(3);
    drop(gate);
    for reply in calls.map(Call::finish) {
        assert_eq!((reply.status, reply.header("x-tacho-max-tokens")), (200, Some("9895")));
    }
}

#[test]
fn waiters_go_in_order_and_one_key_s_hold_up_no_other_key() {
    let (upstream, tacho) = rig("compatible", "[log]\nlevel = 'debug'");
    let gate = Gate::before_output(&upstream);
    let limited = tacho.client_of(
        json!({"name": "team", "limits": tokens(1_000_000)}),
        json!({"limits": tokens(1_000)}),
    );
    let mut calls = vec![limited.send("POST", CHAT, capped(false, 500))];
    upstream.wait_for_posts(1);
    for (waiting, cap) in (1..).zip([900, 10, 880, 11]) {
        calls.push(limited.send("POST", CHAT, capped(false, cap)));
        eventually(|| {
            (tacho.log().matches("waiting for a limit").count() == waiting).then_some(())
        });
    }
    calls.push(tacho.client_of(json!({"name": "team"}), json!({})).send(
        "POST",
        CHAT,
        capped(false, 7),
    ));
    upstream.wait_for_posts(2);
    drop(gate);
    assert!(calls.into_iter().all(|call| call.finish().status == 200));
    let mut caps: Vec<_> =
        upstream.posts().iter().map(|post| post.json()["max_tokens"].as_u64().unwrap()).collect();
    // Two that are admitted together may reach the engine in either order.
    assert_eq!(caps[..2], [500, 7]);
    caps.retain(|&cap| cap > 100);
    assert_eq!(caps, [500, 900, 880]);
}

fn with_dear_fallback() -> ([Upstream; 2], Tacho) {
    let upstreams = [Upstream::start(), Upstream::start()];
    let more = format!(
        "[[upstreams]]\nname = 'dear'\nurl = '{}'\nkind = 'compatible'\n\
         [[models]]\nname = 'dear'\nupstreams = ['dear']\nprice = {{ input = 100, output = 1000 }}\n\
         [routing]\nretries = 0\neject_after = 0",
        upstreams[1].url()
    );
    let file = config(&upstreams[0].url(), "compatible", &more).replacen(
        "price",
        "fallbacks = ['dear']\nprice",
        1,
    );
    let tacho = Tacho::with_config(&file);
    limit(&tacho, json!({"budgets": [{"cost": "5.00", "per": "total"}]}));
    (upstreams, tacho)
}

#[test]
fn a_model_is_held_at_its_own_price_and_a_fallback_that_costs_too_much_is_dropped() {
    let ([cheap, dear], tacho) = with_dear_fallback();
    let reply = tacho.chat(capped(false, 30_000));
    assert_eq!((reply.status, reply.header("x-tacho-max-tokens")), (200, None));

    cheap.answer(|wire| refuse(wire, 500, "down"));
    tacho.chat(capped(false, 30_000)).assert_error(502, "upstream_error");
    assert!(dear.posts().is_empty());
    assert_eq!(tacho.chat(capped(false, 4_000)).header("x-tacho-served-model"), Some("dear"));
    let uncapped = tacho.chat(request(false));
    assert_eq!(uncapped.header("x-tacho-max-tokens"), Some("4096"));
    assert_eq!(dear.last_post().json()["max_tokens"], 4_096);
    assert_has(
        &tacho.receipt(&uncapped),
        json!({"served_model": "dear", "flags": ["cap_lowered"]}),
    );
    assert_eq!(first_budget(&tacho)["held"], "0.00");
}

#[test]
fn what_is_held_for_a_file_does_not_pay_for_a_dearer_fallback_s_output() {
    let ([cheap, dear], tacho) = with_dear_fallback();
    let file = std::fs::read_to_string(tacho.config_file()).unwrap();
    let file = file
        .replace("input = 0.10", "input = 100")
        .replace("upstreams = ['dear']", "upstreams = ['dear']\ncontext_window = 4000");
    assert_eq!(tacho.reload(&file).status, 200);
    cheap.answer(|wire| refuse(wire, 500, "down"));
    let body = saying(json!([{"type": "file", "file": {"file_data": "QUJD"}}]));
    tacho.chat(with(body, json!({"max_tokens": 10_000}))).assert_error(502, "upstream_error");
    assert!(dear.posts().is_empty());
}

#[test]
fn requests_that_fall_back_together_wait_for_each_other_and_keep_to_the_budget() {
    let ([cheap, dear], tacho) = with_dear_fallback();
    cheap.answer(|wire| refuse(wire.pause(100), 500, "down"));
    obedient(&dear, 1_500);
    let served = all_at_once(&tacho, 12, 3_000).iter().filter(|reply| reply.status == 200).count();
    assert_eq!((served, dear.posts().len()), (2, 2));
    assert_has(&first_budget(&tacho), json!({"spent": "3.001", "held": "0.00"}));
}

#[test]
fn a_request_that_waits_for_a_budget_counts_against_the_limit_on_requests() {
    let (upstream, tacho) = rig("compatible", "[log]\nlevel = 'debug'\n[limits]\nrequests = 2");
    let gate = Gate::before_output(&upstream);
    limit(&tacho, tokens(1_000));
    let running = tacho.client.send("POST", CHAT, capped(false, 900));
    upstream.wait_for_posts(1);
    let waiting = tacho.client.send("POST", CHAT, capped(false, 900));
    eventually(|| tacho.log().contains("waiting for a limit").then_some(()));
    tacho.chat(capped(false, 1)).assert_error(503, "overloaded");
    drop(gate);
    assert_eq!([running, waiting].map(|call| call.finish().status), [200; 2]);
}

#[test]
fn counting_tokens_is_under_the_rates_but_not_the_budgets() {
    let (_upstream, tacho) = rig("compatible", "");
    limit(&tacho, with(tokens(1), json!({"requests_per_minute": 2, "concurrency": 1})));
    let count = || tacho.client.post("/v1/messages/count_tokens", request(false)).status;
    assert_eq!([count(), count(), count()], [200, 200, 429]);
    assert_has(&first_budget(&tacho), json!({"spent": 0, "held": 0}));
}
