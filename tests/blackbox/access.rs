//! Tenants and keys over their whole lives.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::support::*;

fn path_of(key: &Value) -> String {
    format!("/admin/v1/keys/{}", key["id"].as_str().unwrap())
}

fn chat_with(tacho: &Tacho, key: &Value) -> Reply {
    tacho.client.bearer(key["key"].as_str().unwrap()).post(CHAT, request(false))
}

#[track_caller]
fn assert_refused(tacho: &Tacho, key: &Value, why: &str) {
    let message = chat_with(tacho, key).assert_error(401, "invalid_api_key");
    assert!(message.contains(why), "{message}");
}

#[test]
fn a_tenant_s_name_may_be_any_text() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let mut names = vec![
        "=1+1",
        "a/b?c#d%",
        "line\nbreak \"quoted\"",
        "Ünïcode 日本語 🙂",
        "'; DROP TABLE keys; --",
    ];
    for name in &names {
        assert_eq!(chat_with(&tacho, &tacho.new_key(name)).status, 200);
        let path = format!("/admin/v1/tenants/{}", utf8_percent_encode(name, NON_ALPHANUMERIC));
        assert_has(
            &tacho.admin.get(&path).json(),
            json!({"name": name, "models": null, "allow_external": true, "metadata": {}}),
        );
    }
    assert_eq!(tacho.metric("tacho_requests_total", &[r#"tenant="line\nbreak \"quoted\"""#]), 1.0);
    names.push("default");
    names.sort_unstable();
    assert_eq!(
        tacho
            .every("tenants?limit=2")
            .iter()
            .map(|tenant| tenant["name"].clone())
            .collect::<Vec<_>>(),
        names
    );
    tacho.terminate();
    assert!(tacho.log().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
}

#[test]
fn a_patch_changes_only_what_it_names_and_a_bad_one_changes_nothing() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let path = path_of(&tacho.new_key("acme"));
    tacho
        .admin
        .patch(&path, json!({"name": "ci", "models": ["chat"], "metadata": {"team": "red"}}));
    let patched = tacho
        .admin
        .patch(&path, json!({"models": null, "expires_at": "2999-01-01T09:00:00+09:00"}))
        .json();
    let expected = json!({"name": "ci", "models": null, "metadata": {"team": "red"}, "expires_at": "2999-01-01T00:00:00.000Z"});
    assert_has(&patched, expected);
    assert_eq!(patched.get("key"), None);

    let deep = (0..20).fold(json!(1), |inner, _| json!({"a": inner}));
    let bad = [
        ("expires_at", json!("soon")),
        ("disabled", json!(null)),
        ("models", json!("chat")),
        ("models", json!([""])),
        ("metadata", json!({"a": "x".repeat(5_000)})),
        ("metadata", deep),
        ("tenant", json!("default")),
        ("colour", json!("red")),
    ];
    for (field, value) in bad {
        let message = tacho
            .admin
            .patch(&path, json!({"name": "changed", field: value}))
            .assert_error(400, "invalid_value");
        assert!(message.contains(field), "{message}");
    }
    tacho
        .admin
        .patch("/admin/v1/tenants/acme", json!({"name": "other"}))
        .assert_error(400, "invalid_value");
    tacho.admin.patch("/admin/v1/keys/key_none", "{}").assert_error(404, "not_found");
    tacho.restart();
    assert_eq!(tacho.admin.get(&path).json(), patched);
}

#[test]
fn disabling_expiry_and_revocation_apply_to_the_next_request() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let key = tacho.new_key("acme");
    let changes = [
        (json!({"disabled": true}), "is disabled", json!({"disabled": false})),
        (json!({"expires_at": "2020-01-01"}), "has expired", json!({"expires_at": null})),
    ];
    for (change, why, undo) in changes {
        tacho.admin.patch(&path_of(&key), change);
        assert_refused(&tacho, &key, why);
        tacho.admin.patch(&path_of(&key), undo);
        assert_eq!(chat_with(&tacho, &key).status, 200);
    }
    // Its last use is known once its receipts are stored.
    tacho.nth_receipt(2);
    let revoked = tacho.admin.delete(&path_of(&key)).json();
    assert_refused(&tacho, &key, "revoked");
    tacho.restart();
    assert_refused(&tacho, &key, "revoked");
    assert_eq!(tacho.admin.delete(&path_of(&key)).json(), revoked);
    tacho.admin.patch(&path_of(&key), json!({"disabled": false})).assert_error(409, "key_revoked");
    tacho.admin.post(&format!("{}/rotate", path_of(&key)), "").assert_error(409, "key_revoked");
}

#[test]
fn rotation_keeps_the_id_and_old_secrets_work_only_through_the_overlap() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let first = tacho.new_key("acme");
    let path = format!("{}/rotate", path_of(&first));
    let second = tacho.admin.post(&path, r#"{"overlap_seconds": 3600}"#).json();
    for _ in 0..2 {
        assert_eq!([&first, &second].map(|key| chat_with(&tacho, key).status), [200; 2]);
        tacho.restart();
    }
    let rotate = |body: &str| tacho.admin.post(&path, body).json();
    let third = rotate(r#"{"overlap_seconds": 1}"#);
    eventually(|| (chat_with(&tacho, &second).status == 401).then_some(()));
    assert_refused(&tacho, &first, "replaced");

    let fourth = rotate("");
    assert_refused(&tacho, &third, "replaced");
    rotate(r#"{"overlap_seconds": 3600}"#);
    assert_refused(&tacho, &third, "replaced");
    assert_eq!(chat_with(&tacho, &fourth).status, 200);
    assert_eq!(tacho.nth_receipt(tacho.receipts().len())["key_id"], first["id"]);
}

#[test]
fn a_key_from_another_gateway_is_adopted_by_its_digest() {
    let (_upstream, tacho) = rig("compatible", "");
    let digest_of_abc = "BA7816BF8F01CFEA414140DE5DAE2223B00361A396177A9CB410FF61F20015AD";
    let adopt = |digest: &str| {
        tacho.admin.post("/admin/v1/keys", json!({"tenant": "default", "key_sha256": digest}))
    };
    assert_has(&adopt(digest_of_abc).json(), json!({"tenant": "default", "key": null}));
    assert_eq!(chat_with(&tacho, &json!({"key": "abc"})).status, 200);
    adopt(&digest_of_abc.to_lowercase()).assert_error(409, "already_exists");
    assert!(adopt("abc").assert_error(400, "invalid_value").contains("key_sha256"));
    assert_eq!(tacho.every("keys?limit=1").len(), 2);
}

#[test]
fn deleting_a_tenant_revokes_its_keys_and_keeps_its_history_and_its_name() {
    let (_upstream, tacho) = rig("compatible", "");
    let key = tacho.new_key("acme");
    chat_with(&tacho, &key);
    assert_eq!(tacho.admin.delete("/admin/v1/tenants/acme").status, 204);

    assert_refused(&tacho, &key, "revoked");
    assert!(tacho.every("keys?tenant=acme")[0]["revoked_at"].is_string());
    assert_eq!(
        (tacho.every("requests?tenant=acme").len(), tacho.every("tenants?limit=9").len()),
        (1, 1)
    );
    tacho.admin.get("/admin/v1/tenants/acme").assert_error(404, "not_found");
    tacho.admin.post("/admin/v1/keys", json!({"tenant": "acme"})).assert_error(404, "not_found");
    tacho
        .admin
        .post("/admin/v1/tenants", json!({"name": "acme"}))
        .assert_error(409, "already_exists");
}

#[test]
fn a_model_must_be_allowed_by_both_the_key_and_its_tenant() {
    let alias = |name| format!("[[models]]\nname = \"{name}\"\nupstreams = [\"engine\"]\n");
    let (upstream, tacho) = rig("compatible", &(alias("big") + &alias("small")));
    let key = tacho.new_key("acme");
    tacho.admin.patch("/admin/v1/tenants/acme", json!({"models": ["chat", "big"]}));
    tacho.admin.patch(&path_of(&key), json!({"models": ["chat", "small"]}));
    let client = tacho.client.bearer(key["key"].as_str().unwrap());
    let ask = |model: &str| client.post(CHAT, with(request(false), json!({"model": model})));

    for model in ["big", "small"] {
        ask(model).assert_error(403, "model_not_allowed");
        client.get(&format!("/v1/models/{model}")).assert_error(403, "model_not_allowed");
    }
    assert!(ask("nope").assert_error(404, "model_not_found").ends_with("serves: chat."));
    assert_has(&client.get("/v1/models").json()["data"], json!([{"id": "chat"}]));
    assert_eq!((ask("chat").status, upstream.posts().len()), (200, 1));
}

#[test]
fn a_tenant_that_forbids_it_never_reaches_an_external_upstream() {
    let (_reserved, down) = reserved_port();
    let hosted = Upstream::start();
    let settings = format!(
        "[[upstreams]]\nname = \"hosted\"\nurl = \"{}\"\nkind = \"openai\"\n\
         [[models]]\nname = \"either\"\nupstreams = [\"hosted\", \"engine\"]\n\
         [[models]]\nname = \"outside\"\nupstreams = [\"hosted\"]\n",
        hosted.url()
    );
    let tacho = Tacho::with_config(&config(&format!("http://{down}"), "compatible", &settings));
    let ask = |model: &str| tacho.chat(with(request(false), json!({"model": model})));
    tacho.admin.patch("/admin/v1/tenants/default", json!({"allow_external": false}));
    ask("outside").assert_error(403, "external_not_allowed");
    ask("either").assert_error(502, "upstream_unreachable");
    assert!(hosted.posts().is_empty());

    tacho.admin.patch("/admin/v1/tenants/default", json!({"allow_external": true}));
    assert_eq!([ask("outside").status, ask("either").status], [200; 2]);
}

#[test]
fn the_audit_trail_has_every_change_and_no_secret() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let key = tacho.new_key("acme");
    let admin = tacho.admin.header("x-tacho-actor", "nightly job");
    for _twice in 0..2 {
        admin.patch(&path_of(&key), json!({"disabled": true}));
    }
    let rotated = admin.post(&format!("{}/rotate", path_of(&key)), "").json();
    admin.post("/admin/v1/tenants", json!({"name": "acme"}));
    admin.delete("/admin/v1/tenants/acme");

    tacho.restart();
    let trail = Value::from(tacho.every("audit?limit=2"));
    let expected = json!([
        {"actor": "nightly job", "action": "tenant.delete", "target": "acme", "details": {"revoked_keys": 1}},
        {"action": "key.rotate", "target": key["id"]},
        {"action": "key.update", "details": {"disabled": {"from": false, "to": true}}},
        {"actor": "admin", "action": "key.create", "details": {"tenant": "acme"}},
        {"action": "tenant.create"},
        {"actor": "first start", "action": "key.create"},
        {"actor": "first start", "action": "tenant.create"},
    ]);
    assert_has(&trail, expected);
    assert_eq!(tacho.every("audit?target=acme").len(), 2);
    let kept = trail.to_string() + &String::from_utf8_lossy(&tacho.stored_bytes());
    assert!([key, rotated].iter().all(|key| !kept.contains(key["key"].as_str().unwrap())));
}

#[test]
fn the_read_only_token_reads_everything_and_changes_nothing() {
    let (_upstream, tacho) = rig("compatible", "");
    let reader = tacho
        .admin
        .bearer(std::fs::read_to_string(tacho.data_dir().join("admin-read-token")).unwrap().trim());
    for listing in ["tenants", "keys", "requests", "active", "refusals", "audit"] {
        assert_eq!(reader.get(&format!("/admin/v1/{listing}")).status, 200, "{listing}");
    }
    assert_eq!(reader.get("/metrics").status, 200);
    let tenant = "/admin/v1/tenants/default";
    for reply in [
        reader.post("/admin/v1/keys", json!({"tenant": "default"})),
        reader.patch(tenant, "{}"),
        reader.delete(tenant),
    ] {
        reply.assert_error(403, "read_only_token");
    }
}

#[test]
fn a_key_that_is_revoked_while_its_body_comes_is_refused() {
    use std::io::Write;
    let (_upstream, tacho) = rig("compatible", "");
    let bytes = tacho.client.header("expect", "100-continue").bytes(
        "POST",
        CHAT,
        &request(false).to_string(),
    );
    let (first, last) = bytes.split_at(bytes.len() - 1);
    let mut call = tacho.client.try_raw(first).unwrap();
    assert_eq!(call.try_finish().unwrap().status, 100);
    tacho.admin.delete("/admin/v1/tenants/default");
    call.socket().write_all(last).unwrap();
    assert!(call.finish().assert_error(401, "invalid_api_key").contains("revoked"));
}
