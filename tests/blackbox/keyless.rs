//! Requests with a JWT in place of a key, or with nothing.

use crate::end_user_limits::FOR_ONE_REQUEST;
use crate::quotas::{capped, limit, tokens};
use crate::support::*;

fn jwt_settings(issuer: &Issuer) -> String {
    format!(
        "[auth.jwt]\nissuer = \"{}/\"\naudience = \"tacho\"\ntenant_claim = \"org.teams\"\nuser_claim = \"email\"\n",
        issuer.url()
    )
}

fn claims(email: &str) -> Value {
    json!({"email": email, "org": {"teams": ["everyone", "default"]}})
}

#[test]
fn a_token_is_its_person_s_in_limits_receipts_and_usage() {
    let issuer = Issuer::start();
    let (upstream, tacho) = rig("compatible", &jwt_settings(&issuer));
    limit(&tacho, json!({"per_end_user": tokens(FOR_ONE_REQUEST)}));
    let token = issuer.token(claims("ann@example.com"));
    let ann = tacho.client.bearer(&token).header("x-tacho-user", "bob@example.com");
    let bob = tacho.client.bearer(&issuer.token(claims("bob@example.com")));
    let reply = ann.post(CHAT, capped(true, 2));
    let receipt = format!("/v1/receipts/{}", reply.id());
    assert_has(
        &ann.get(&receipt).json(),
        json!({"tenant": "default", "key_id": "jwt", "end_user": "ann@example.com"}),
    );
    assert_eq!(upstream.last_post().header("authorization"), None);
    ann.post(CHAT, capped(true, 2)).assert_error(429, "insufficient_quota");
    assert_eq!(bob.post(CHAT, capped(true, 2)).status, 200);

    tacho.admin.post("/admin/v1/tenants", json!({"name": "other"}));
    let namesake = tacho
        .client
        .bearer(&issuer.token(with(claims("ann@example.com"), json!({"org": {"teams": "other"}}))));
    assert_eq!([bob.get(&receipt).status, namesake.get(&receipt).status], [404, 404]);
    assert_has(
        &bob.get("/v1/usage?group_by=end_user").json(),
        json!({"data": [{"end_user": "bob@example.com", "requests": 1}]}),
    );
    bob.get("/v1/usage?end_user=ann@example.com").assert_error(403, "not_permitted");
    assert!(
        !tacho.log().contains(&token)
            && memchr::memmem::find(&tacho.stored_bytes(), token.as_bytes()).is_none()
    );
    tacho.admin.delete("/admin/v1/tenants/default");
    assert_eq!(bob.get("/v1/models").status, 401);
}

#[test]
fn a_bad_token_gets_401_with_the_cause_and_the_issuer_is_not_flooded() {
    let issuer = Issuer::start();
    let (_upstream, tacho) = rig("compatible", &jwt_settings(&issuer));
    tacho.admin.post("/admin/v1/tenants", json!({"name": "second"}));
    let valid = issuer.token(claims("ann@example.com"));
    assert_eq!(tacho.client.bearer(&valid).get("/v1/models").status, 200);
    let changed = |change| issuer.token(with(claims("ann@example.com"), change));
    let with_header = |header| issuer.token_with(header, claims("ann@example.com"));
    let unsigned = |token: String| format!("{}.", token.rsplit_once('.').unwrap().0);
    let forged =
        unsigned(issuer.token(claims("boss@example.com"))) + valid.rsplit_once('.').unwrap().1;
    for (token, cause) in [
        (changed(json!({"exp": Issuer::in_seconds(-10)})), "has expired"),
        (changed(json!({"nbf": Issuer::in_seconds(60)})), "is not valid yet"),
        (changed(json!({"exp": null})), "has no valid 'exp' claim"),
        (changed(json!({"aud": ["another"]})), "is for another audience"),
        (changed(json!({"aud": null})), "has no valid 'aud' claim"),
        (changed(json!({"iss": "https://issuer.example"})), "is from another issuer"),
        (changed(json!({"email": null})), "has no valid 'email' claim"),
        (changed(json!({"email_verified": false})), "is not verified"),
        (changed(json!({"org": {"teams": ["nobody"]}})), "names no tenant"),
        (changed(json!({"org": {"teams": ["default", "second"]}})), "names more than one tenant"),
        (
            unsigned(with_header(json!({"alg": "none"}))),
            "is not signed with a public-key algorithm",
        ),
        (with_header(json!({"alg": "HS256"})), "is not signed with a public-key algorithm"),
        (with_header(json!({"alg": "RS256"})), "has a signature that is not valid"),
        (with_header(json!({"alg": "EdDSA"})), "has a signature that is not valid"),
        (with_header(json!({"alg": "ES384"})), "has a signature that is not valid"),
        (forged, "has a signature that is not valid"),
        (unsigned(valid.clone()), "has a signature that is not valid"),
        ("e30.%%.x".into(), "is not a valid JWT"),
    ] {
        let message =
            tacho.client.bearer(&token).get("/v1/models").assert_error(401, "invalid_api_key");
        assert!(message.contains(cause), "{cause}: {message}");
    }
    let (before, began) = (issuer.key_fetches(), std::time::Instant::now());
    let calls: Vec<_> = (0..100)
        .map(|number| {
            tacho.client.bearer(&with_header(json!({"kid": format!("k{number}")}))).send(
                "GET",
                "/v1/models",
                "",
            )
        })
        .collect();
    for call in calls {
        assert!(call.finish().assert_error(401, "invalid_api_key").contains("unknown key id"));
    }
    assert!(issuer.key_fetches() - before <= 2 + began.elapsed().as_secs() as usize / 5);
}

#[test]
fn keys_rotate_and_tokens_work_while_the_issuer_is_down_even_after_a_restart() {
    let issuer = Issuer::start();
    issuer.set_down(true);
    let (_upstream, mut tacho) = rig("compatible", &jwt_settings(&issuer));
    let models =
        |tacho: &Tacho, name| tacho.client.bearer(&issuer.token(claims(name))).get("/v1/models");
    models(&tacho, "ann").assert_error(503, "issuer_unavailable");
    assert_eq!(tacho.chat(request(true)).status, 200);

    issuer.set_down(false);
    tacho.restart();
    assert_eq!(models(&tacho, "ann").status, 200);
    let of_old_key = issuer.token(claims("old"));
    issuer.rotate();
    eventually(|| (models(&tacho, "bob").status == 200).then_some(()));
    tacho.client.bearer(&of_old_key).get("/v1/models").assert_error(401, "invalid_api_key");

    issuer.set_down(true);
    assert_eq!(models(&tacho, "cy").status, 200);
    tacho.restart();
    assert_eq!(models(&tacho, "di").status, 200);
}

#[test]
fn a_token_that_was_accepted_is_refused_once_it_expires() {
    let issuer = Issuer::start();
    let (_upstream, tacho) = rig("compatible", &jwt_settings(&issuer));
    let client = tacho
        .client
        .bearer(&issuer.token(with(claims("ann"), json!({"exp": Issuer::in_seconds(1)}))));
    assert_eq!(client.get("/v1/models").status, 200);
    let refused = eventually(|| Some(client.get("/v1/models")).filter(|reply| reply.status != 200));
    assert!(refused.assert_error(401, "invalid_api_key").contains("expired"));
}

#[test]
fn a_request_with_no_key_is_the_anonymous_tenant_s_unless_a_foreign_page_sent_it() {
    let settings =
        "[auth]\nanonymous_tenant = \"default\"\n[cors]\norigins = [\"https://app.example\"]";
    let (upstream, tacho) = rig("compatible", settings);
    let nobody = Client::new(tacho.client.address);
    assert_eq!(nobody.post(CHAT, request(true)).status, 200);
    assert_has(&tacho.nth_receipt(1), json!({"tenant": "default", "key_id": "anonymous"}));
    assert_eq!(
        nobody.header("origin", "https://app.example").post(CHAT, request(true)).status,
        200
    );
    nobody
        .header("origin", "https://elsewhere.example")
        .post(CHAT, request(true))
        .assert_error(401, "invalid_api_key");
    nobody.get("/v1/usage").assert_error(403, "not_permitted");
    nobody.bearer("a wrong key").post(CHAT, request(true)).assert_error(401, "invalid_api_key");
    Client::new(tacho.admin.address)
        .get("/admin/v1/tenants")
        .assert_error(401, "invalid_admin_token");

    for (listen, warns) in [("127.0.0.1:1", false), ("0.0.0.0:1", true)] {
        tacho.write_config(&format!(
            "listen = \"{listen}\"\n{}",
            config(&upstream.url(), "compatible", settings)
        ));
        let checked = tacho.cli(&["check", "--config"]).arg(tacho.config_file()).output().unwrap();
        assert_eq!(
            String::from_utf8_lossy(&checked.stderr).contains("anyone who can reach it"),
            warns
        );
    }
}
