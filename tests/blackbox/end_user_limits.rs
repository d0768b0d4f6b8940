//! Limits for each end user, model and tag.

use crate::quotas::{capped, limit, obedient, tokens};
use crate::support::*;

pub const END_USERS: &str = "/admin/v1/tenants/default/end-users";

/// A budget with room for one request of 7 tokens, whose prompt is estimated at more than it has.
pub const FOR_ONE_REQUEST: u64 = 22;

pub fn person(tacho: &Tacho, name: &str) -> Client {
    tacho.client.header("x-tacho-user", name)
}

fn spent(client: &Client) -> Value {
    client.get("/v1/quota").json()["tenant"]["per_end_user"]["budgets"][0]["spent"].take()
}

#[test]
fn two_hundred_requests_of_one_person_keep_to_their_budget_and_a_colleague_is_served() {
    let (upstream, tacho) = rig("compatible", "");
    obedient(&upstream, 100);
    limit(&tacho, json!({"per_end_user": {"budgets": [{"tokens": 1_000, "per": "day"}]}}));
    let ann = person(&tacho, "ann");
    let calls: Vec<_> = (0..200).map(|_| ann.send("POST", CHAT, capped(false, 100))).collect();
    let of_bob = person(&tacho, "bob").post(CHAT, capped(false, 100));
    assert_eq!(of_bob.status, 200);
    assert_eq!(tacho.receipt(&of_bob)["tokens"]["output"], 100);
    for reply in calls.into_iter().map(Call::finish).filter(|reply| reply.status != 200) {
        let message = reply.assert_error(429, "insufficient_quota");
        assert!(
            message.contains("day budget of 1000 tokens for the end user 'ann'")
                && message.contains("resets at 20"),
            "{message}"
        );
    }
    let charged = tacho.every("usage?end_user=ann")[0]["total_tokens"].clone();
    assert_between(&charged, 980.0, 1_000.0);
    assert_eq!(spent(&ann), charged);
    assert_has(
        &tacho.every("refusals?limit=1000")[0],
        json!({"end_user": "ann", "model": "chat", "code": "insufficient_quota"}),
    );
}

#[test]
fn no_way_of_naming_or_not_naming_a_person_gains_anything() {
    let (upstream, tacho) = rig("compatible", "");
    obedient(&upstream, 95);
    limit(&tacho, json!({"per_end_user": tokens(100)}));
    let as_user = |user: Value| tacho.chat(with(capped(false, 95), json!({"user": user})));
    assert_eq!(
        [json!(" ann "), json!(null), json!("a/u\0b c")].map(|user| as_user(user).status),
        [200; 3]
    );
    person(&tacho, "ann").post(CHAT, request(false)).assert_error(429, "insufficient_quota");
    as_user(json!("a/u\0b c")).assert_error(429, "insufficient_quota");
    for unnamed in [json!(""), json!("  "), json!(null)] {
        assert!(
            as_user(unnamed)
                .assert_error(429, "insufficient_quota")
                .contains("for requests that name no end user")
        );
    }
    let own_key = tacho.client_of(json!({"name": "default"}), json!({"owner": "ann"}));
    let message = own_key
        .header("x-tacho-user", "someone else")
        .post(CHAT, request(false))
        .assert_error(429, "insufficient_quota");
    assert!(message.contains("'ann'"), "{message}");
}

#[test]
fn what_was_spent_counts_after_a_restart_a_pause_in_the_limit_and_an_adjustment() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let chat =
        |tacho: &Tacho| assert_eq!(person(tacho, "ann").post(CHAT, capped(true, 2)).status, 200);
    for (round, expected) in [7, 21].into_iter().enumerate() {
        chat(&tacho);
        limit(&tacho, json!({"per_end_user": tokens(1_000)}));
        assert_eq!(spent(&person(&tacho, "ann")), expected, "round {round}");
        chat(&tacho);
        limit(&tacho, json!({}));
    }
    limit(&tacho, json!({"per_end_user": tokens(1_000)}));
    assert_eq!(spent(&person(&tacho, "ann")), 28);
    let credit =
        json!({"tenant": "default", "end_user": "ann", "tokens": -8, "reason": "goodwill"});
    assert_eq!(tacho.admin.post("/admin/v1/adjustments", credit).status, 201);
    chat(&tacho);
    assert_eq!(spent(&person(&tacho, "ann")), 27);
    tacho.restart();
    assert_eq!([spent(&person(&tacho, "ann")), spent(&person(&tacho, "bob"))], [27, 0]);
}

#[test]
fn a_model_and_a_tag_have_limits_of_their_own_on_a_tenant_or_a_key() {
    let (_upstream, tacho) =
        rig("compatible", "[[models]]\nname = \"big\"\nupstreams = [\"engine\"]");
    limit(&tacho, json!({"per_tag": {"team=search": tokens(FOR_ONE_REQUEST)}}));
    let client = tacho.client_of(
        json!({"name": "default"}),
        json!({"limits": {"per_model": {"big": {"requests_per_minute": 1}}}}),
    );
    let big = with(request(true), json!({"model": "big"}));
    assert_eq!(client.post(CHAT, &big).header("x-ratelimit-remaining-requests"), Some("0"));
    let message = client.post(CHAT, &big).assert_error(429, "rate_limit_exceeded");
    assert!(
        message.starts_with("The key's limit of 1 requests_per_minute for the model 'big'"),
        "{message}"
    );
    assert_eq!(client.post(CHAT, request(true)).header("x-ratelimit-remaining-requests"), None);
    assert_eq!(tacho.chat(&big).status, 200);

    let tagged = |tags| client.header("x-tacho-tags", tags).post(CHAT, capped(true, 2));
    assert_eq!(tagged("env=prod, team = search").status, 200);
    assert!(
        tagged("team=search")
            .assert_error(429, "insufficient_quota")
            .contains("for the tag 'team=search'")
    );
    assert_eq!(tagged("team=maps").status, 200);
    let quota = client.get("/v1/quota").json();
    assert_has(
        &quota,
        json!({"tenant": {"per_tag": {"team=search": {"budgets": [{"spent": 7}]}}}, "key": {"per_model": {"big": {"requests_per_minute": {"limit": 1}}}}}),
    );
    let shown = output_of(tacho.cli(&["tenants", "show", "default"]));
    assert!(shown.contains("22 tokens/total for tag team=search"), "{shown}");
}

#[test]
fn a_person_s_own_limits_replace_the_tenant_s_and_a_disabled_one_is_refused() {
    let (_upstream, tacho) = rig("compatible", "");
    limit(
        &tacho,
        json!({"per_end_user": {"requests_per_minute": 100, "budgets": [{"tokens": FOR_ONE_REQUEST, "per": "total"}]}}),
    );
    let status = |name| person(&tacho, name).post(CHAT, capped(true, 2)).status;
    assert_eq!(["ann", "ann", "bob"].map(status), [200, 429, 200]);
    output_of(tacho.cli(&["end-users", "update", "ann", "--token-budget", "100/total"]));
    assert_eq!(["ann", "bob"].map(status), [200, 429]);
    let ann = tacho.admin.get(&format!("{END_USERS}/ann")).json();
    assert_has(
        &ann,
        json!({"limits": {"requests_per_minute": 100}, "disabled": false, "spent": {"total": {"tokens": 14}}}),
    );

    output_of(tacho.cli(&["end-users", "update", "ann", "--disabled"]));
    person(&tacho, "ann").post(CHAT, request(true)).assert_error(403, "end_user_disabled");
    assert_eq!(tacho.admin.put(&format!("{END_USERS}/ann"), "{}").status, 200);
    assert_eq!(status("ann"), 429);
    let found = output_of(tacho.cli(&["end-users", "list", "--search", "BO"]));
    assert!(found.contains("bob") && !found.contains("ann"), "{found}");
}

#[test]
fn a_person_who_passes_a_share_is_warned_of_by_name() {
    let (_upstream, tacho) = rig("compatible", "");
    limit(
        &tacho,
        json!({"per_end_user": {"budgets": [{"tokens": 8, "per": "day", "enforce": false}]}}),
    );
    for name in ["ann", "bob"] {
        assert_eq!(person(&tacho, name).post(CHAT, request(true)).status, 200);
    }
    let warnings =
        eventually(|| Some(tacho.every("warnings?limit=9")).filter(|all| all.len() == 2));
    let mut names: Vec<_> =
        warnings.iter().map(|warning| warning["end_user"].as_str().unwrap()).collect();
    names.sort_unstable();
    assert_eq!(names, ["ann", "bob"]);
}

#[test]
fn limits_of_a_part_cannot_be_nested_and_a_tag_needs_its_value() {
    let (_upstream, tacho) = rig("compatible", "");
    for (limits, param) in [
        (json!({"per_end_user": {"per_model": {"chat": {}}}}), "limits.per_end_user"),
        (json!({"per_model": {"chat": {"concurrency": 0}}}), "limits.per_model.chat.concurrency"),
        (json!({"per_tag": {"team": {}}}), "limits.per_tag"),
    ] {
        let reply = tacho.admin.patch("/admin/v1/tenants/default", json!({"limits": limits}));
        reply.assert_error(400, "invalid_value");
        assert_eq!(reply.json()["error"]["param"], param);
    }
}

#[test]
fn one_person_s_waiting_requests_leave_room_for_a_colleague_s() {
    let (upstream, tacho) = rig("compatible", "[limits]\nrequests = 40");
    upstream.answer_each(|received, wire| {
        if received.json()["stop"].is_null() {
            hello(wire.pause(100))
        } else {
            wire.events([role(), text("Hel")]).stall()
        }
    });
    limit(&tacho, json!({"per_end_user": tokens(1_000)}));
    let mut running =
        person(&tacho, "ann").send("POST", CHAT, with(capped(true, 900), json!({"stop": "never"})));
    running.read_until("Hel");
    let _waiting: Vec<_> =
        (0..24).map(|_| person(&tacho, "ann").send("POST", CHAT, capped(true, 900))).collect();
    eventually(|| (tacho.every("refusals?limit=99").len() >= 20).then_some(()));
    let of_bob = [(); 2].map(|()| person(&tacho, "bob").send("POST", CHAT, capped(true, 900)));
    assert_eq!(of_bob.map(|call| call.finish().status), [200, 200]);
}

#[test]
fn a_model_has_one_account_with_ollama_s_default_tag_or_without() {
    let (_upstream, mut tacho) =
        rig("compatible", "[[models]]\nname = \"llama:latest\"\nupstreams = [\"engine\"]");
    limit(&tacho, json!({"per_model": {"llama": tokens(1_000)}}));
    let spent = |tacho: &Tacho| {
        tacho.client.get("/v1/quota").json()["tenant"]["per_model"]["llama"]["budgets"][0]["spent"]
            .take()
    };
    assert_eq!(tacho.chat(with(request(true), json!({"model": "llama:latest"}))).status, 200);
    assert_eq!(spent(&tacho), 7);
    tacho.restart();
    assert_eq!(spent(&tacho), 7);
}
