//! Warnings of budgets: the record, the metrics and the webhook.

use crate::support::*;

fn set_budget(tacho: &Tacho, of: &str, budget: Value) {
    let reply =
        tacho.admin.patch(&format!("/admin/v1/{of}"), json!({"limits": {"budgets": [budget]}}));
    assert_eq!(reply.status, 200, "{}", reply.text());
}

#[track_caller]
fn wait_for(tacho: &Tacho, count: usize) -> Vec<Value> {
    let warnings =
        eventually(|| Some(tacho.every("warnings?limit=2")).filter(|all| all.len() >= count));
    assert_eq!(warnings.len(), count, "{warnings:?}");
    warnings
}

#[test]
fn a_budget_warns_once_for_each_share_whatever_passes_it_and_across_restarts() {
    let (upstream, mut tacho) = rig("compatible", "[warnings]\nwarn_at = 0.5");
    upstream.answer(hello);
    set_budget(&tacho, "tenants/default", json!({"tokens": 20, "per": "total", "enforce": false}));
    (0..2).for_each(|_| drop(tacho.chat(request(false))));
    assert_has(
        &wait_for(&tacho, 1)[0],
        json!({"tenant": "default", "key_id": null, "share": 0.5, "spent": 14}),
    );
    assert_eq!(
        tacho.metric("tacho_budget_warnings_total", &["owner=\"tenant\"", "unit=\"tokens\""]),
        1.0
    );
    eventually(|| tacho.log().contains("has 14 spent").then_some(()));

    tacho.restart_with("");
    assert_eq!(
        tacho.metric("tacho_budget_spent_ratio", &["tenant=\"default\"", "limit=\"20\""]),
        0.7
    );
    tacho
        .admin
        .post("/admin/v1/adjustments", json!({"tenant": "default", "tokens": 6, "reason": "test"}));
    assert_has(&wait_for(&tacho, 2)[0], json!({"share": 1.0, "spent": 20}));

    assert_eq!(tacho.chat(request(false)).status, 200);
    let key_id = tacho.receipts()[0]["key_id"].take();
    let budget = json!({"cost": "0.00001", "per": "total", "warn_at": 0.25});
    set_budget(&tacho, &format!("keys/{}", key_id.as_str().unwrap()), budget.clone());
    assert_has(
        &wait_for(&tacho, 3)[0],
        json!({"key_id": key_id, "budget": budget, "spent": "0.0000039"}),
    );
}

#[test]
fn the_webhook_is_tried_until_it_takes_the_warning_and_its_url_stays_secret() {
    let receiver = Upstream::start();
    receiver.answer(|wire| wire.json(500, "{}"));
    let url = format!("{}/path-marker?token=query-marker", receiver.url());
    let mut tacho = Tacho::with_config(&format!(
        "[warnings]\nwebhook_url = \"{url}\"\nwebhook_secret_env = \"ENGINE_KEY\"\n"
    ));
    set_budget(&tacho, "tenants/default", json!({"tokens": 10, "per": "total"}));
    tacho
        .admin
        .post("/admin/v1/adjustments", json!({"tenant": "default", "tokens": 9, "reason": "test"}));
    eventually(|| tacho.log().contains("it answered 500").then_some(()));
    assert!(tacho.metric("tacho_webhook_calls_total", &["result=\"failed\""]) >= 1.0);
    assert!(!tacho.log().contains("marker"), "{}", tacho.log());

    tacho.restart_with("");
    receiver.answer(|wire| wire.json(200, "{}"));
    let warning = eventually(|| {
        wait_for(&tacho, 1).pop().filter(|warning| warning["delivered_at"].is_string())
    });
    let (first, last) = (receiver.posts().remove(0), receiver.last_post());
    assert_has(
        &last.json(),
        json!({"type": "budget.warning", "data": {"id": warning["id"], "share": 0.8}}),
    );
    assert_eq!((&first.body, first.header("webhook-id")), (&last.body, warning["id"].as_str()));
    assert_eq!(last.target, "/path-marker?token=query-marker");
    assert!(memchr::memmem::find(&tacho.stored_bytes(), b"marker").is_none());
}

#[test]
fn a_crash_just_after_a_share_is_passed_loses_no_warning() {
    let (upstream, mut tacho) = rig("compatible", "");
    upstream.answer(hello);
    set_budget(&tacho, "tenants/default", json!({"tokens": 8, "per": "total", "enforce": false}));
    tacho.chat(request(false));
    tacho.kill();
    let tacho = tacho.another();
    tacho.admin.get("/metrics");
    assert_has(&wait_for(&tacho, 1)[0], json!({"spent": 7}));
}
