//! What the admin API gives a client that shows its lists: totals, searches, each entry's status, and safe repetition.

use crate::end_user_limits::FOR_ONE_REQUEST;
use crate::quotas::capped;
use crate::support::*;

fn names(list: &Value) -> Vec<&str> {
    list["data"].as_array().unwrap().iter().map(|entry| entry["name"].as_str().unwrap()).collect()
}

#[test]
fn keys_are_found_by_state_owner_and_id_in_either_order_with_their_total() {
    let (_upstream, tacho) = rig("compatible", "");
    tacho.admin.post("/admin/v1/tenants", json!({"name": "acme"}));
    let settings = [
        json!({"name": "plain"}),
        json!({"name": "off", "disabled": true}),
        json!({"name": "old", "expires_at": "2001-01-01"}),
        json!({"name": "hers", "owner": "Ann"}),
        json!({"name": "gone"}),
    ];
    let ids = settings.map(|key| {
        let made = tacho.admin.post("/admin/v1/keys", with(key, json!({"tenant": "acme"})));
        made.json()["id"].as_str().unwrap().to_owned()
    });
    tacho.admin.delete(&format!("/admin/v1/keys/{}", ids[4]));
    let list = |query: &str| tacho.admin.get(&format!("/admin/v1/keys?tenant=acme&{query}")).json();

    for (query, wanted) in [
        ("state=active".to_owned(), vec!["plain", "hers"]),
        ("state=disabled".into(), vec!["off"]),
        ("state=expired".into(), vec!["old"]),
        ("search=ann".into(), vec!["hers"]),
        ("search=e".into(), vec!["hers", "gone"]),
        (format!("search={}", &ids[1][..16]), vec!["off"]),
        (format!("id={}", ids[4]), vec!["gone"]),
    ] {
        let found = list(&query);
        assert_eq!(
            (names(&found), &found["total"]),
            (wanted.clone(), &json!(wanted.len())),
            "{query}"
        );
    }
    let first = list("order=newest&limit=3");
    assert_eq!((names(&first), &first["total"]), (vec!["gone", "hers", "old"], &json!(5)));
    let second = list(&format!("order=newest&after={}", first["next"].as_str().unwrap()));
    assert_eq!(names(&second), ["off", "plain"]);
    let of_another = tacho.admin.get(&format!("/admin/v1/keys?tenant=default&id={}", ids[0]));
    assert_has(&of_another.json(), json!({"data": [], "total": 0}));
    assert_eq!(tacho.admin.get("/admin/v1/tenants?search=ACM&limit=1").json()["total"], 1);
}

#[test]
fn a_status_has_the_quota_the_month_and_a_refusal_until_its_budget_has_more_room() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(hello);
    let limits = json!({"budgets": [{"tokens": FOR_ONE_REQUEST, "per": "month"}]});
    let tenant = json!({"name": "acme", "limits": limits, "timezone": "Asia/Tokyo"});
    let client = tacho.client_of(tenant, json!({})).header("x-tacho-user", "ann");
    tacho.client_of(json!({"name": "acme"}), json!({}));
    client.post(CHAT, capped(true, 2));
    let refused = client.post(CHAT, capped(true, 2));
    refused.assert_error(429, "insufficient_quota");

    // These push it out of the list of all refusals.
    for _ in 0..1_000 {
        tacho.client.bearer("wrong").get("/v1/models");
    }

    let get = |path: &str| tacho.admin.get(&format!("/admin/v1/{path}")).json();
    let status = get("tenants/acme/status");
    assert_has(&status["quota"]["budgets"][0], json!({"spent": 7, "is_refusing": true}));
    assert_has(&status["month"], json!({"requests": 1, "total_tokens": 7, "estimated_tokens": 0}));
    assert!(status["month"]["from"].as_str().unwrap().ends_with("T15:00:00.000Z"));
    assert_eq!(status["budget_refusal"]["id"], refused.id());
    let tenants = get("tenants?with_status=true");
    assert_eq!(tenants["status"]["acme"], status);
    assert_eq!(tenants["status"]["default"]["budget_refusal"], Value::Null);
    let keys = get("keys?tenant=acme&with_status=true");
    let of_key = |position: usize| &keys["status"][keys["data"][position]["id"].as_str().unwrap()];
    assert_has(of_key(0), json!({"month": {"total_tokens": 7}, "budget_refusal": null}));
    assert_has(of_key(1), json!({"month": {"total_tokens": 0}}));
    assert_eq!(get("tenants/acme/end-users?search=AN")["total"], 1);
    assert_eq!(get("tenants/acme/end-users?search=bob")["total"], 0);

    tacho
        .admin
        .post("/admin/v1/adjustments", json!({"tenant": "acme", "tokens": -7, "reason": "credit"}));
    assert_eq!(get("tenants/acme/status")["budget_refusal"], Value::Null);
}

#[test]
fn a_refusal_is_put_down_only_to_the_key_person_or_model_whose_budget_it_was() {
    let (_upstream, tacho) = rig("compatible", "");
    let budget = |tokens: u64| json!({"budgets": [{"tokens": tokens, "per": "day"}]});
    let tenant = json!({"name": "acme", "limits": budget(1_000_000)});
    let poor = tacho.client_of(tenant.clone(), json!({"name": "poor", "limits": budget(0)}));
    tacho.admin.put("/admin/v1/tenants/acme/end-users/ann", json!({"limits": budget(0)}));
    let ann = tacho.client_of(tenant, json!({"name": "shared"})).header("x-tacho-user", "ann");
    let [of_key, of_person] = [poor, ann].map(|client| client.post(CHAT, capped(true, 2)));

    let get = |path: &str| tacho.admin.get(&format!("/admin/v1/{path}")).json();
    let refusals = |path: &str| -> Vec<Value> {
        let statuses = get(path)["status"].as_object().unwrap().clone();
        statuses
            .values()
            .map(|status| status["budget_refusal"]["id"].clone())
            .filter(Value::is_string)
            .collect()
    };
    assert_eq!(refusals("tenants?with_status=true"), [""; 0]);
    assert_eq!(refusals("keys?with_status=true"), [of_key.id()]);
    assert_eq!(refusals("tenants/acme/end-users?with_status=true"), [of_person.id()]);

    tacho
        .admin
        .patch("/admin/v1/tenants/default", json!({"limits": {"per_model": {"chat": budget(0)}}}));
    tacho.chat(capped(true, 2));
    assert_eq!(
        get("tenants/default/status")["quota"]["per_model"]["chat"]["budgets"][0]["is_refusing"],
        true
    );
    tacho.admin.delete("/admin/v1/tenants/acme/end-users/ann");
    tacho.admin.put("/admin/v1/tenants/acme/end-users/ann", json!({"limits": budget(0)}));
    assert_eq!(get("tenants/acme/end-users/ann/status")["budget_refusal"], Value::Null);
}

#[test]
fn receipts_refusals_and_the_audit_trail_are_narrowed_and_receipts_are_counted() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(hello);
    for _ in 0..3 {
        tacho.chat(request(true));
    }
    upstream.answer(|wire| wire.whole(200, "", "<html>"));
    let failed = tacho.chat(request(true));
    tacho.client.bearer("wrong").post(CHAT, request(true));
    tacho.chat(with(request(true), json!({"model": "unknown"})));
    tacho.admin.header("x-tacho-actor", "ann").post("/admin/v1/tenants", json!({"name": "acme"}));

    let get = |path: &str| tacho.admin.get(&format!("/admin/v1/{path}")).json();
    assert_eq!(
        get("requests?with_total=true&limit=1")["total"],
        json!({"count": 4, "has_more": false})
    );
    let by_code = get("requests?error_code=upstream_invalid_response&with_total=true");
    assert_eq!(
        (&by_code["data"][0]["id"], &by_code["total"]["count"]),
        (&json!(failed.id()), &json!(1))
    );
    assert_eq!(get("refusals?code=invalid_api_key&limit=1")["data"][0]["status"], 401);
    assert_eq!(tacho.every("audit?actor=ann").len(), 1);
    assert_eq!(tacho.every("audit?action=tenant.create").len(), 2);
}

#[test]
fn a_repeated_creation_makes_one_key_and_never_tells_its_secret_again() {
    let (_upstream, tacho) = rig("compatible", "");
    let create = |call: &str, name: &str| {
        let body =
            json!({"tenant": "default", "name": name, "expires_at": "2100-01-01T00:00:00.123456Z"});
        tacho.admin.header("idempotency-key", call).post("/admin/v1/keys", body)
    };
    let [first, again] =
        [create("one", "laptop"), create("one", "laptop")].map(|reply| reply.json());
    assert!(first["key"].is_string());
    assert_has(&again, json!({"id": first["id"], "key": null}));
    let message = create("one", "phone").assert_error(409, "already_exists");
    assert!(message.contains(first["id"].as_str().unwrap()), "{message}");
    assert_ne!(create("two", "laptop").json()["id"], first["id"]);
    assert_eq!(tacho.every("keys?search=laptop").len(), 2);
    let adopt = |secret: &str| {
        let body = json!({"tenant": "default", "key_sha256": sha256_hex(secret)});
        tacho.admin.header("idempotency-key", "three").post("/admin/v1/keys", body).status
    };
    assert_eq!(["one secret", "one secret", "another"].map(adopt), [201, 201, 409]);
    assert_eq!(tacho.client.bearer(first["key"].as_str().unwrap()).get("/v1/models").status, 200);
}

#[test]
fn a_model_is_out_of_service_or_on_its_fallback_and_an_upstream_says_since_when() {
    let more = "[[models]]\nname = \"small\"\nupstreams = [\"a\"]\nfallbacks = [\"chat\"]\n\
                [[models]]\nname = \"alone\"\nupstreams = [\"a\"]";
    let (_upstreams, tacho) = fleet(["", "external = true"], more);
    let before = tacho.upstream("a")["since"].clone();
    sleep_ms(5);
    tacho.admin.post("/admin/v1/upstreams/a/drain", "");
    assert!(tacho.upstream("a")["since"].as_str() > before.as_str());

    let states = |path: &str| -> Vec<Value> {
        let state =
            |model: Value| json!([model["name"], model["in_service"], model["served_by_fallback"]]);
        tacho.admin.get(path).json()["data"]
            .as_array()
            .unwrap()
            .iter()
            .cloned()
            .map(state)
            .collect()
    };
    let for_all = [
        json!(["alone", false, null]),
        json!(["chat", true, null]),
        json!(["small", false, "chat"]),
    ];
    assert_eq!(states("/admin/v1/models"), for_all);
    tacho.admin.post("/admin/v1/tenants", json!({"name": "private", "allow_external": false}));
    let key =
        tacho.admin.post("/admin/v1/keys", json!({"tenant": "private", "models": ["chat"]})).json();
    let path = format!("/admin/v1/keys/{}/models", key["id"].as_str().unwrap());
    assert_eq!(states(&path), [json!(["chat", false, null])]);
}

#[test]
fn a_chat_through_the_admin_api_is_limited_charged_and_audited_as_its_key_s() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| {
        wire.head(200, "content-type: text/event-stream\r\nclear-site-data: \"*\"\r\n");
        wire.events([role(), text("Hello"), finish(), usage(5, 2)]).done();
    });
    let settings =
        json!({"tenant": "default", "owner": "ann", "limits": {"requests_per_minute": 1}});
    let id = tacho.admin.post("/admin/v1/keys", settings).json()["id"].as_str().unwrap().to_owned();
    let body = json!({"model": request(true)["model"], "messages": [{"role": "user", "content": "prompt-marker"}]});
    let chat = || tacho.admin.post(&format!("/admin/v1/keys/{id}/chat"), &body);

    let reply = chat();
    assert!(reply.has_done() && reply.text().contains("Hello"), "{}", reply.text());
    assert_eq!(reply.header("clear-site-data"), None);
    assert_eq!(upstream.last_post().header("authorization"), None);
    let receipt = tacho.admin.get(&format!("/admin/v1/requests/{}", reply.id())).json();
    assert_has(
        &receipt,
        json!({"key_id": id, "end_user": "ann", "tags": {"source": "playground"}, "outcome": "ok"}),
    );
    assert_has(&tacho.every("audit?action=key.chat")[0], json!({"target": id, "details": {}}));
    chat().assert_error(429, "rate_limit_exceeded");
    tacho.admin.delete(&format!("/admin/v1/keys/{id}"));
    chat().assert_error(401, "invalid_api_key");
    assert_eq!(tacho.every("audit?action=key.chat").len(), 2);
    assert!(!String::from_utf8_lossy(&tacho.stored_bytes()).contains("prompt-marker"));
}

#[test]
fn the_base_url_is_the_listener_s_unless_a_public_one_is_set() {
    let (upstream, tacho) = rig("compatible", "[warnings]\nwarn_at = 0.5");
    let me = || tacho.admin.get("/admin/v1/me").json();
    assert_eq!(me()["warn_at"], 0.5);
    let address = me()["base_url"].as_str().unwrap().replace("http://", "").replace("/v1", "");
    assert_eq!(Client::new(address.parse().unwrap()).get("/v1/models").status, 401);

    let with_url =
        |url: &str| format!("public_url = {url:?}\n{}", config(&upstream.url(), "compatible", ""));
    assert_eq!(tacho.reload(&with_url("https://llm.example")).status, 200);
    assert_eq!(me()["base_url"], "https://llm.example/v1");
    assert!(tacho.reload(&with_url("llm.example")).text().contains("`public_url`: expected a URL"));
}

#[test]
fn apply_takes_a_file_as_an_editor_saved_it_and_names_the_line_of_a_fault() {
    let (_upstream, tacho) = rig("compatible", "");
    let apply = |text: &str| {
        let utf16: Vec<u8> =
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        tacho
            .admin
            .header("content-type", "application/toml")
            .send_bytes("/admin/v1/apply", &utf16)
            .finish()
    };
    let applied = apply("[[tenants]]\r\nname = \"café\"\r\n").json();
    assert_has(&applied["differences"][0], json!({"action": "create", "tenant": "café"}));
    let unknown_field = apply("[[tenants]]\nname = \"a\"\nwieght = 2\n");
    assert!(unknown_field.assert_error(400, "invalid_value").contains("line 3"));
    let unknown_tenant = apply("[[keys]]\nname = \"k\"\ntenant = \"nobody\"\n");
    assert!(unknown_tenant.text().contains("line 3"), "{}", unknown_tenant.text());
}
