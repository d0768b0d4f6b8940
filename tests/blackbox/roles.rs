//! The four roles, on every route that the OpenAPI document has.

use std::collections::HashMap;

use crate::end_user_limits::FOR_ONE_REQUEST;
use crate::support::*;

/// What a tenant's admin may do in their tenant. The document must say the same, and any other route is refused.
const FOR_TENANT_ADMINS: [&str; 15] = [
    "tenants_status",
    "tenants_list",
    "tenants_read",
    "tenants_quota",
    "people_list",
    "people_set",
    "people_erase",
    "keys_update",
    "adjustments_list",
    "adjustments_read",
    "activity_active",
    "activity_stop",
    "activity_refusals",
    "activity_warnings",
    "performance_traffic",
];

/// What a member may do too, with what is their own.
const FOR_MEMBERS: [&str; 19] = [
    "people_status",
    "keys_models",
    "keys_chat",
    "upstreams_models",
    "performance_stalls",
    "people_read",
    "people_quota",
    "keys_create",
    "keys_list",
    "keys_read",
    "keys_revoke",
    "keys_rotate",
    "keys_quota",
    "requests_list",
    "requests_read",
    "requests_feed",
    "requests_explain",
    "performance_cache_misses",
    "usage_report",
];

const FOR_EVERY_ROLE: [&str; 2] = ["session_read", "session_end"];

const ANN: &str = "ann";

/// One person's things in one tenant.
struct Objects {
    tenant: &'static str,
    person: &'static str,
    key: String,
    receipt: String,
    adjustment: String,
    running: String,
    _call: Call,
}

fn signed_in(tacho: &Tacho, issuer: &Issuer, name: &str, groups: &[&str]) -> Client {
    tacho.admin.bearer(&issuer.token(json!({"sub": name, "groups": groups})))
}

impl Objects {
    fn make(tacho: &Tacho, tenant: &'static str, person: &'static str) -> Objects {
        let id = |reply: Reply| reply.json()["id"].as_str().unwrap().to_owned();
        let limits = json!({"budgets": [{"tokens": 1, "per": "day", "enforce": false}]});
        let client = tacho
            .client_of(json!({"name": tenant}), json!({"limits": limits}))
            .header("x-tacho-user", person);
        let receipt = client.post(CHAT, request(true)).id().into();
        client.post(CHAT, with(request(true), json!({"model": "unknown"})));
        let mut call = client.send("POST", CHAT, with(request(true), json!({"stop": "never"})));
        Objects {
            tenant,
            person,
            key: id(tacho.admin.post("/admin/v1/keys", json!({"tenant": tenant, "owner": person}))),
            receipt,
            adjustment: id(tacho.admin.post(
                "/admin/v1/adjustments",
                json!({"tenant": tenant, "tokens": 1, "reason": "test"}),
            )),
            running: call.head().id().into(),
            _call: call,
        }
    }

    /// A valid call of the operation, about these objects.
    fn call(&self, client: &Client, method: &str, template: &str, operation: &Value) -> Reply {
        let id = match template.split('/').nth(3).unwrap_or_default() {
            "tenants" => self.person,
            "keys" => &self.key,
            "requests" => &self.receipt,
            "adjustments" => &self.adjustment,
            "active" => &self.running,
            _ => "2001-01",
        };
        let name = if template.contains("upstreams") { "engine" } else { self.tenant };
        let takes = |name: &str| {
            operation["parameters"]
                .as_array()
                .unwrap()
                .iter()
                .any(|parameter| parameter["name"] == name)
        };
        let filters = [("tenant", self.tenant), ("end_user", self.person), ("owner", self.person)];
        let query: Vec<_> = filters
            .iter()
            .filter(|(name, _)| takes(name))
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let body = match operation["operationId"].as_str().unwrap() {
            "keys_create" => json!({"tenant": self.tenant, "owner": self.person}),
            "keys_chat" => {
                json!({"model": request(true)["model"], "messages": request(true)["messages"]})
            }
            _ => json!({}),
        };
        let path = template.replace("{name}", name).replace("{id}", id);
        client
            .send(
                method,
                &format!("{path}?{}", query.join("&")),
                if method == "GET" { String::new() } else { body.to_string() },
            )
            .finish()
    }
}

/// Each operation's method, path and description. Those that destroy something come last, the tenant's own at the end.
fn operations(tacho: &Tacho) -> Vec<(String, String, Value)> {
    let document = tacho.admin.get("/admin/v1/openapi.json").json();
    let mut all = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        all.extend(
            methods.as_object().unwrap().iter().map(|(method, operation)| {
                (method.to_uppercase(), path.clone(), operation.clone())
            }),
        );
    }
    all.sort_by_key(|(method, _, operation)| {
        (
            method == "DELETE",
            ["people_erase", "tenants_delete"]
                .iter()
                .position(|id| operation["operationId"] == *id),
        )
    });
    all
}

fn gateway(issuer: &Issuer) -> (Upstream, Tacho) {
    let (upstream, tacho) = rig("compatible", &issuer.admin_settings());
    upstream.answer_each(|received, wire| {
        if received.json()["stop"].is_null() {
            hello(wire)
        } else {
            wire.events([role(), text("Hel")]).stall()
        }
    });
    (upstream, tacho)
}

#[test]
fn every_route_as_every_role_against_its_own_and_others_objects() {
    let issuer = Issuer::start();
    for role in ["no role", "member", "tenant_admin", "viewer", "admin"] {
        let (_upstream, tacho) = gateway(&issuer);
        let client = signed_in(&tacho, &issuer, ANN, &[role]);
        let foreign = Objects::make(&tacho, "rival-marker", ANN);
        let colleague_s = Objects::make(&tacho, "acme", "colleague-marker");
        let own = Objects::make(&tacho, "acme", ANN);
        let operations = operations(&tacho);
        assert!(operations.len() > 45);
        let mut tried = HashMap::new();
        for (method, path, operation) in &operations {
            let id = operation["operationId"].as_str().unwrap();
            let may = match role {
                _ if FOR_EVERY_ROLE.contains(&id) => true,
                "no role" => false,
                "member" => FOR_MEMBERS.contains(&id),
                "tenant_admin" => FOR_MEMBERS.contains(&id) || FOR_TENANT_ADMINS.contains(&id),
                "viewer" => method == "GET",
                _ => true,
            };
            assert_eq!(
                operation["x-roles"].as_array().unwrap().contains(&role.into()),
                may && role != "no role",
                "{role}: {id}"
            );
            let is_of_a_tenant = matches!(role, "member" | "tenant_admin");
            let is_about_objects = !FOR_EVERY_ROLE.contains(&id)
                && !["tenants_list", "upstreams_models"].contains(&id);
            for (objects, is_in_reach) in
                [(&foreign, !is_of_a_tenant), (&colleague_s, role != "member"), (&own, true)]
            {
                // A tenant can be deleted only once.
                if id == "tenants_delete" && objects.person != ANN {
                    continue;
                }
                let reply = objects.call(&client, method, path, operation);
                let context = format!(
                    "{role}: {id} of {} in {}: {} {}",
                    objects.person,
                    objects.tenant,
                    reply.status,
                    reply.text()
                );
                let is_well_formed = FOR_MEMBERS.contains(&id)
                    || FOR_TENANT_ADMINS.contains(&id)
                    || FOR_EVERY_ROLE.contains(&id);
                match (may, is_in_reach || !is_about_objects) {
                    (false, _) => assert_eq!(
                        (reply.status, &reply.json()["error"]["code"]),
                        (403, &json!("not_permitted")),
                        "{context}"
                    ),
                    (true, false) => assert_eq!(
                        reply.status,
                        if path.contains('{') { 404 } else { 403 },
                        "{context}"
                    ),
                    (true, true) if is_well_formed => {
                        assert!((200..300).contains(&reply.status), "{context}")
                    }
                    (true, true) => assert!(![401, 403].contains(&reply.status), "{context}"),
                }
                *tried.entry(reply.status).or_insert(0) += 1;
            }
            if is_of_a_tenant && may && method == "GET" && !path.contains('{') {
                let unfiltered = client.get(path);
                let text = unfiltered.text();
                assert!(
                    unfiltered.status == 200 && !text.contains("rival-marker"),
                    "{role}: {id}: {text}"
                );
                assert!(role != "member" || !text.contains("colleague-marker"), "{id}: {text}");
            }
        }
        if role != "admin" {
            assert!(tried[&403] > 40, "{role}: {tried:?}");
            assert_eq!(tacho.admin.get(&format!("/admin/v1/keys/{}", foreign.key)).status, 200);
            assert_eq!(tacho.every("active?tenant=rival-marker").len(), 1);
        }
    }
}

#[test]
fn a_member_s_keys_are_their_own_share_their_limits_and_are_audited_under_their_name() {
    let issuer = Issuer::start();
    let (_upstream, tacho) = gateway(&issuer);
    let limits = json!({"per_end_user": {"budgets": [{"tokens": FOR_ONE_REQUEST, "per": "day"}]}});
    tacho.admin.post("/admin/v1/tenants", json!({"name": "acme", "limits": limits}));
    let ann = signed_in(&tacho, &issuer, ANN, &["member"]).header("x-tacho-actor", "the boss");
    let [first, second] = ["laptop", "phone"]
        .map(|name| ann.post("/admin/v1/keys", json!({"name": name, "owner": null})).json());
    assert_has(&first, json!({"tenant": "acme", "owner": ANN}));
    let chat = |key: &Value| {
        tacho
            .client
            .bearer(key["key"].as_str().unwrap())
            .post(CHAT, crate::quotas::capped(true, 2))
            .status
    };
    assert_eq!([chat(&first), chat(&second)], [200, 429]);
    assert_eq!(
        ann.delete(&format!("/admin/v1/keys/{}", first["id"].as_str().unwrap())).status,
        200
    );
    assert_eq!(chat(&first), 401);
    assert_has(
        &tacho.every("audit?limit=99")[0],
        json!({"action": "key.revoke", "actor": ANN, "verified": true}),
    );
    tacho.admin.header("x-tacho-actor", ANN).post("/admin/v1/keys", json!({"tenant": "acme"}));
    assert_has(&tacho.every("audit?limit=99")[0], json!({"actor": ANN, "verified": false}));

    for body in [
        r#"{"owner": "bob"}"#,
        r#"{"owner": "ann", "owner": "bob"}"#,
        r#"{"tenant": "default"}"#,
        r#"{"key_sha256": null}"#,
    ] {
        ann.post("/admin/v1/keys", body).assert_error(403, "not_permitted");
    }
    for query in
        ["tenant=acme&tenant=default", "%74enant=default", "end_user=ann&end_user=bob", "end_user="]
    {
        ann.get(&format!("/admin/v1/requests?{query}")).assert_error(403, "not_permitted");
    }
    let statuses: Vec<u16> = (0..50).map(|_| ann.post("/admin/v1/keys", "").status).collect();
    assert_eq!(statuses, [vec![201; 49], vec![409]].concat());
}

#[test]
fn roles_add_up_by_tenant_and_a_route_with_no_rule_is_refused() {
    let issuer = Issuer::start();
    let (_upstream, tacho) = gateway(&issuer);
    tacho.admin.post("/admin/v1/tenants", json!({"name": "acme"}));
    let ann = signed_in(&tacho, &issuer, ANN, &["member", "tenant_admin", "member of default"]);
    assert_has(
        &ann.get("/admin/v1/me").json(),
        json!({"name": ANN, "role": null, "tenants": {"acme": "tenant_admin", "default": "member"}}),
    );
    ann.get("/admin/v1/keys").assert_error(400, "missing_field");
    let owner_in =
        |tenant| ann.post("/admin/v1/keys", json!({"tenant": tenant})).json()["owner"].take();
    assert_eq!([owner_in("acme"), owner_in(" default ")], [json!(null), json!(ANN)]);
    assert_eq!(ann.get("/admin/v1/tenants/default").status, 404);
    assert_eq!(
        [ann.get("/admin/v1/unknown").status, ann.put("/admin/v1/keys", "").status],
        [403, 403]
    );
    let expired = issuer.token(json!({"sub": ANN, "groups": ["admin"], "exp": 1}));
    assert!(
        tacho
            .admin
            .bearer(&expired)
            .get("/admin/v1/me")
            .assert_error(401, "invalid_admin_token")
            .contains("expired")
    );
    assert_has(&tacho.admin.get("/admin/v1/me").json(), json!({"name": null, "role": "admin"}));
}

#[test]
fn erasure_hides_nobody_s_administration_and_a_member_cannot_pile_up_secrets() {
    let issuer = Issuer::start();
    let (_upstream, tacho) = gateway(&issuer);
    tacho.admin.post("/admin/v1/tenants", json!({"name": "acme"}));
    let lead = signed_in(&tacho, &issuer, "lead", &["tenant_admin"]);
    for owner in [json!(null), json!("lead")] {
        assert_eq!(lead.post("/admin/v1/keys", json!({"owner": owner})).status, 201);
    }
    assert_eq!(lead.delete("/admin/v1/tenants/acme/end-users/lead").status, 204);
    let trail = tacho.every("audit?limit=99");
    let creators: Vec<_> = trail
        .iter()
        .filter(|entry| entry["action"] == "key.create")
        .map(|entry| &entry["actor"])
        .collect();
    assert_eq!(creators, ["(erased)", "lead", "first start"]);

    let ann = signed_in(&tacho, &issuer, ANN, &["member"]);
    ann.post("/admin/v1/keys", json!({"models": vec!["a model"; 900]}))
        .assert_error(403, "not_permitted");
    let path = format!(
        "/admin/v1/keys/{}/rotate",
        ann.post("/admin/v1/keys", "").json()["id"].as_str().unwrap()
    );
    let statuses: Vec<u16> = (0..100).map(|_| ann.post(&path, "").status).collect();
    assert_eq!(statuses, [vec![200; 99], vec![409]].concat());
}
