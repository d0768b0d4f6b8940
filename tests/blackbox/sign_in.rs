//! Signing in through a browser, against a provider that can be told to answer wrongly.

use std::collections::HashMap;

use crate::support::*;

/// A sign-in that has been begun, as the browser has it.
struct Begun {
    browser: Client,
    /// The parameters of the request to the provider.
    asked: HashMap<String, String>,
}

fn parameters(text: &[u8]) -> HashMap<String, String> {
    form_urlencoded::parse(text).into_owned().collect()
}

fn cookie<'a>(reply: &'a Reply, name: &str) -> Option<&'a str> {
    let mut set = reply.headers.iter().filter(|(header, _)| header == "set-cookie");
    set.find(|(_, cookie)| cookie.starts_with(&format!("__Host-{name}=")))
        .map(|(_, cookie)| &**cookie)
}

fn browser_with(tacho: &Tacho, set_cookie: &str) -> Client {
    Client::new(tacho.admin.address)
        .header("cookie", &format!("theme=dünn; {}", set_cookie.split(';').next().unwrap()))
}

fn begin(tacho: &Tacho) -> Begun {
    let reply = Client::new(tacho.admin.address).get("/auth/sign-in");
    let asked = parameters(reply.header("location").unwrap().split_once('?').unwrap().1.as_bytes());
    Begun { browser: browser_with(tacho, cookie(&reply, "tacho_sign_in").unwrap()), asked }
}

impl Begun {
    /// Comes back from the provider, whose ID token has `changes`.
    fn finish(&self, issuer: &Issuer, changes: Value) -> Reply {
        let claims = json!({"sub": "1", "email": "ann@example.com", "groups": ["admin"], "nonce": self.asked["nonce"]});
        let tokens = json!({"access_token": "access-marker", "token_type": "Bearer", "expires_in": "3599", "id_token": issuer.token(with(claims, changes))});
        issuer.server.answer(move |wire| wire.json(200, &tokens));
        self.browser.get(&format!("/auth/callback?code=code-marker&state={}", self.asked["state"]))
    }
}

fn session(tacho: &Tacho, issuer: &Issuer) -> Client {
    browser_with(tacho, cookie(&begin(tacho).finish(issuer, json!({})), "tacho_session").unwrap())
}

#[test]
fn a_sign_in_uses_pkce_and_gives_a_guarded_cookie_that_sign_out_ends() {
    let issuer = Issuer::start();
    let (_upstream, mut tacho) = rig("compatible", &issuer.admin_settings());
    let begun = begin(&tacho);
    assert_has(
        &json!(begun.asked),
        json!({"response_type": "code", "code_challenge_method": "S256", "scope": "openid email profile", "redirect_uri": "https://tacho.example/auth/callback"}),
    );
    let reply = begun.finish(&issuer, json!({}));
    assert_eq!((reply.status, reply.header("location")), (303, Some("https://tacho.example/")));
    let verifier = &parameters(&issuer.server.last_post().body)["code_verifier"];
    assert_eq!(
        Issuer::encode(ring::digest::digest(&ring::digest::SHA256, verifier.as_bytes())),
        begun.asked["code_challenge"]
    );
    let set = cookie(&reply, "tacho_session").unwrap();
    assert!(
        ["HttpOnly", "Secure", "SameSite=Strict", "Max-Age=43200"]
            .iter()
            .all(|attribute| set.contains(attribute)),
        "{set}"
    );

    tacho.restart();
    let browser = browser_with(&tacho, set);
    let create = |client: &Client| client.post("/admin/v1/tenants", json!({"name": "acme"}));
    create(&browser).assert_error(403, "not_permitted");
    let of_another = session(&tacho, &issuer).get("/admin/v1/me").json();
    create(&browser.header("x-tacho-csrf", of_another["csrf_token"].as_str().unwrap()))
        .assert_error(403, "not_permitted");
    let page = browser
        .header("x-tacho-csrf", browser.get("/admin/v1/me").json()["csrf_token"].as_str().unwrap());
    assert_eq!(create(&page).status, 201);
    assert_has(
        &tacho.every("audit?target=acme")[0],
        json!({"actor": "ann@example.com", "verified": true}),
    );
    let secret = set.split(['=', ';']).nth(1).unwrap();
    for secret in [secret, "access-marker", "code-marker"] {
        assert!(
            memchr::memmem::find(&tacho.stored_bytes(), secret.as_bytes()).is_none()
                && !tacho.log().contains(secret)
        );
    }

    issuer.set_down(true);
    assert!(
        cookie(&page.post("/admin/v1/sign-out", ""), "tacho_session")
            .unwrap()
            .contains("Max-Age=0")
    );
    browser.get("/admin/v1/me").assert_error(401, "invalid_admin_token");
}

#[test]
fn an_answer_that_is_not_for_this_browser_or_this_client_starts_no_session() {
    let issuer = Issuer::start();
    let (_upstream, tacho) = rig("compatible", &issuer.admin_settings());
    let in_another_browser = Begun { browser: begin(&tacho).browser, ..begin(&tacho) };
    let with_no_cookie = Begun { browser: Client::new(tacho.admin.address), ..begin(&tacho) };
    let denied = begin(&tacho);
    for (reply, cause) in [
        (in_another_browser.finish(&issuer, json!({})), "not begun in this browser"),
        (with_no_cookie.finish(&issuer, json!({})), "not begun in this browser"),
        (begin(&tacho).finish(&issuer, json!({"nonce": "another"})), "for another sign-in"),
        (begin(&tacho).finish(&issuer, json!({"nonce": null})), "for another sign-in"),
        (begin(&tacho).finish(&issuer, json!({"aud": "another"})), "for another audience"),
        (
            begin(&tacho).finish(&issuer, json!({"aud": ["tacho", "another"], "azp": "another"})),
            "for another client",
        ),
        (begin(&tacho).finish(&issuer, json!({"email_verified": false})), "not verified"),
        (begin(&tacho).finish(&issuer, json!({"groups": ["guests"]})), "none of the groups"),
        (
            denied.browser.get(&format!(
                "/auth/callback?error=%3Cb%3Edenied&state={}",
                denied.asked["state"]
            )),
            "<b>denied",
        ),
    ] {
        assert!(reply.status == 401 && reply.text().contains(cause), "{cause}: {}", reply.text());
        assert_eq!(
            (cookie(&reply, "tacho_session"), reply.header("content-type")),
            (None, Some("text/plain; charset=utf-8"))
        );
    }
}

#[test]
fn a_session_expires_and_follows_the_configuration_s_roles() {
    let issuer = Issuer::start();
    let (upstream, tacho) = rig("compatible", &issuer.admin_settings());
    let reload = |settings: String| {
        assert!(tacho.reload(&config(&upstream.url(), "compatible", &settings)).status < 300)
    };
    let browser = session(&tacho, &issuer);
    reload(
        issuer.admin_settings().replace(r#"role = "admin""#, r#"role = "viewer""#)
            + "session_lifetime = \"1s\"",
    );
    assert_eq!(browser.get("/admin/v1/me").json()["role"], "viewer");
    let brief = session(&tacho, &issuer);
    eventually(|| (brief.get("/admin/v1/me").status == 401).then_some(()));
    assert_eq!(browser.get("/admin/v1/me").status, 200);
    reload(String::new());
    assert_eq!(
        [browser.get("/admin/v1/me").status, browser.get("/auth/sign-in").status],
        [401, 404]
    );
}
