//! What is kept of end users and tags: its bounds, erasure, and a caller's view of its own usage.

use crate::end_user_limits::{END_USERS, FOR_ONE_REQUEST, person};
use crate::quotas::{capped, limit, tokens};
use crate::support::*;

/// Requests by the value of one grouping.
fn requests_by(tacho: &Tacho, grouping: &str) -> Value {
    let name = |row: &Value| row[grouping].as_str().unwrap_or("null").to_owned();
    tacho
        .every(&format!("usage?group_by={grouping}"))
        .iter()
        .map(|row| (name(row), row["requests"].clone()))
        .collect()
}

#[test]
fn past_the_bound_reports_fold_the_rest_into_one_row_and_limits_still_hold() {
    let (_upstream, tacho) =
        rig("compatible", "[attribution]\nmax_end_users = 2\nmax_tag_values = 1");
    limit(&tacho, json!({"per_end_user": tokens(FOR_ONE_REQUEST)}));
    let chat = |tacho: &Tacho, name: &str| {
        person(tacho, name)
            .header("x-tacho-tags", &format!("run={name}"))
            .post(CHAT, capped(true, 2))
    };
    for name in ["a", "b", "c", "d", "e"] {
        assert_eq!(chat(&tacho, name).status, 200);
        // Each is stored before the next, so that it is known which come first.
        tacho.every("usage?limit=1");
    }
    assert_eq!(requests_by(&tacho, "end_user"), json!({"(other)": 3, "a": 1, "b": 1}));
    assert_eq!(requests_by(&tacho, "tag:run"), json!({"(other)": 4, "a": 1}));
    assert_eq!(tacho.every("tenants/default/end-users?limit=1").len(), 2);
    assert_eq!(tacho.receipts()[0]["end_user"], "e");
    for name in ["a", "e"] {
        assert_has(
            &json!(tacho.every(&format!("usage?end_user={name}"))),
            json!([{"requests": 1, "total_tokens": 7}]),
        );
    }
    // A report that begins within a quarter of an hour is added up from the receipts, and must fold alike.
    let from = tacho.receipts()[3]["started_at"].as_str().unwrap().to_owned();
    assert_has(
        &json!(tacho.every(&format!("usage?group_by=end_user&from={from}"))),
        json!([{"end_user": "(other)", "requests": 3}, {"end_user": "b"}]),
    );

    let mut tacho = tacho;
    tacho.restart();
    chat(&tacho, "e").assert_error(429, "insufficient_quota");
}

#[test]
fn an_erased_person_is_nowhere_and_every_total_stays() {
    const NAME: &str = "ann-marker@example.com";
    let (_upstream, mut tacho) = rig("compatible", "[log]\nlevel = \"error\"");
    limit(
        &tacho,
        json!({"per_end_user": {"budgets": [{"tokens": FOR_ONE_REQUEST + 7, "per": "total", "warn_at": 0.4}]}}),
    );
    let own_key = tacho.client_of(json!({"name": "default"}), json!({"owner": NAME}));
    let elsewhere =
        tacho.client_of(json!({"name": "other"}), json!({})).header("x-tacho-user", "bob");
    let clients = [&own_key, &person(&tacho, NAME), &own_key, &person(&tacho, "bob"), &elsewhere];
    assert_eq!(
        clients.map(|client| client.post(CHAT, capped(true, 2)).status),
        [200, 200, 429, 200, 200]
    );
    let credit =
        json!({"tenant": "default", "end_user": NAME, "cost": "0.5", "reason": "an old bill"});
    assert_eq!(tacho.admin.post("/admin/v1/adjustments", credit).status, 201);
    eventually(|| tacho.every("warnings?limit=9").pop());
    assert_eq!(
        tacho.admin.put(&format!("{END_USERS}/{NAME}"), json!({"disabled": true})).status,
        200
    );
    let totals = tacho.every("usage?group_by=tenant,key,day,model");

    assert_eq!(output_of(tacho.cli(&["end-users", "erase", NAME])), format!("Erased {NAME}.\n"));
    assert_eq!(tacho.every("usage?group_by=tenant,key,day,model"), totals);
    assert_eq!(requests_by(&tacho, "end_user"), json!({"(erased)": 2, "bob": 2}));
    for listing in [
        "requests",
        "refusals",
        "warnings",
        "audit",
        "adjustments",
        "keys",
        "tenants/default/end-users",
    ] {
        let text = json!(tacho.every(&format!("{listing}?limit=1000"))).to_string();
        assert!(!text.contains(NAME), "{listing}: {text}");
    }
    tacho.admin.get(&format!("{END_USERS}/{NAME}")).assert_error(404, "not_found");
    assert!(own_key.get("/v1/models").assert_error(401, "invalid_api_key").contains("revoked"));
    assert_eq!(
        person(&tacho, NAME).get("/v1/quota").json()["tenant"]["per_end_user"]["budgets"][0]["spent"],
        0
    );
    tacho.terminate();
    assert!(memchr::memmem::find(&tacho.stored_bytes(), NAME.as_bytes()).is_none());
}

#[test]
fn names_are_forgotten_after_a_time_but_for_those_with_settings_or_keys() {
    let (_upstream, tacho) =
        rig("compatible", "[attribution]\nmax_end_users = 3\nforget_end_users_after = \"2s\"");
    tacho.admin.put(&format!("{END_USERS}/listed"), json!({"limits": {"concurrency": 1}}));
    tacho.client_of(json!({"name": "default"}), json!({"owner": "owner"}));
    for name in ["listed", "owner", "passer-by", "folded"] {
        assert_eq!(person(&tacho, name).post(CHAT, request(true)).status, 200);
        tacho.every("usage?limit=1");
    }
    let names =
        || tacho.receipts().iter().map(|receipt| receipt["end_user"].clone()).collect::<Vec<_>>();
    eventually(|| (names() == ["(erased)", "(erased)", "owner", "listed"]).then_some(()));
    eventually(|| {
        (requests_by(&tacho, "end_user")
            == json!({"(erased)": 1, "(other)": 1, "listed": 1, "owner": 1}))
        .then_some(())
    });
}

#[test]
fn a_key_sees_its_own_usage_and_no_other_s() {
    let (_upstream, tacho) = rig("compatible", "");
    let other = tacho.new_key("default");
    for client in [
        &person(&tacho, "ann"),
        &tacho.client,
        &tacho.client.bearer(other["key"].as_str().unwrap()),
    ] {
        assert_eq!(client.post(CHAT, request(true)).status, 200);
    }
    assert_has(
        &tacho.client.get("/v1/usage").json(),
        json!({"currency": "USD", "data": [{"requests": 2, "total_tokens": 14, "cost": "0.0000026"}]}),
    );
    let csv = tacho.client.get("/v1/usage?group_by=end_user&format=csv&end_user=ann").text();
    assert!(csv.lines().count() == 2 && csv.contains("ann"), "{csv}");
    tacho
        .client
        .get(&format!("/v1/usage?key_id={}", other["id"].as_str().unwrap()))
        .assert_error(403, "not_permitted");
    tacho.client.get("/v1/usage?tenant=other").assert_error(403, "not_permitted");
    tacho.client.get("/v1/usage?group_by=colour").assert_error(400, "invalid_value");
    tacho.client.bearer("wrong").get("/v1/usage").assert_error(401, "invalid_api_key");
}

#[test]
fn clients_cannot_have_a_limited_tag_or_a_key_s_owner_folded_nor_pile_up_warnings() {
    let (_upstream, tacho) =
        rig("compatible", "[attribution]\nmax_end_users = 1\nmax_tag_values = 1");
    let send = |client: &Client, tag| {
        assert_eq!(client.header("x-tacho-tags", tag).post(CHAT, request(true)).status, 200);
        tacho.every("usage?limit=1");
    };
    send(&person(&tacho, "first"), "team=first");
    let warns = json!({"budgets": [{"tokens": 8, "per": "total", "enforce": false}]});
    limit(&tacho, json!({"per_end_user": warns, "per_tag": {"team=search": tokens(1_000)}}));
    send(&person(&tacho, "made up"), "team=made up");
    send(&tacho.client_of(json!({"name": "default"}), json!({"owner": "ann"})), "team=search");
    assert_eq!(requests_by(&tacho, "end_user"), json!({"(other)": 1, "ann": 1, "first": 1}));
    assert_eq!(requests_by(&tacho, "tag:team"), json!({"(other)": 1, "first": 1, "search": 1}));
    let warnings = eventually(|| {
        Some(tacho.every("warnings?limit=9"))
            .filter(|all| all.iter().any(|warning| warning["end_user"] == "ann"))
    });
    assert!(warnings.iter().all(|warning| warning["end_user"] != "made up"), "{warnings:?}");
}

#[test]
fn a_request_that_is_running_does_not_bring_an_erased_name_back() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| wire.events([role(), text("Hel")]).stall());
    let mut call = person(&tacho, "ann").send("POST", CHAT, request(true));
    call.read_until("Hel");
    assert_eq!(tacho.admin.delete(&format!("{END_USERS}/ann")).status, 204);
    drop(call);
    assert_eq!(tacho.nth_receipt(1)["end_user"], "(erased)");
    assert_eq!(tacho.every("tenants/default/end-users?limit=9"), [] as [Value; 0]);
}

#[test]
fn nobody_is_forgotten_while_a_budget_counts_what_they_spent() {
    let (_upstream, tacho) =
        rig("compatible", "[attribution]\nmax_end_users = 1\nforget_end_users_after = \"1s\"");
    limit(
        &tacho,
        json!({"per_end_user": {"budgets": [{"tokens": FOR_ONE_REQUEST, "per": "month"}]}}),
    );
    let chat = |name| {
        (person(&tacho, name).post(CHAT, capped(true, 2)).status, tacho.every("usage?limit=1")).0
    };
    assert_eq!(["listed", "folded"].map(chat), [200, 200]);
    tacho
        .client_of(json!({"name": "with no budget"}), json!({}))
        .header("x-tacho-user", "bob")
        .post(CHAT, request(true));
    eventually(|| (tacho.receipts()[0]["end_user"] == "(erased)").then_some(()));
    assert_eq!(["listed", "folded"].map(chat), [429, 429]);
}
