//! An identity provider that signs whatever a test tells it to. The interop suite signs in at a real one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair};

use super::{Upstream, Value, json, with};

pub struct Issuer {
    pub server: Upstream,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    /// A key's position is its id. Only the last is published.
    keys: Mutex<Vec<EcdsaKeyPair>>,
    is_down: AtomicBool,
    key_fetches: AtomicUsize,
}

impl Issuer {
    pub fn start() -> Issuer {
        let issuer = Issuer { server: Upstream::start(), state: Arc::default() };
        issuer.rotate();
        let (url, state) = (issuer.url(), issuer.state.clone());
        issuer.server.answer_gets(move |received, wire| match &*received.target {
            _ if state.is_down.load(Ordering::SeqCst) => wire.cut(),
            "/.well-known/openid-configuration" => {
                let [keys, authorize, token] = ["keys", "authorize", "token"].map(|path| format!("{url}/{path}"));
                wire.json(200, json!({"issuer": url, "jwks_uri": keys, "authorization_endpoint": authorize, "token_endpoint": token}));
            }
            _ => {
                state.key_fetches.fetch_add(1, Ordering::SeqCst);
                let keys = state.keys.lock().unwrap();
                let (x, y) = keys.last().unwrap().public_key().as_ref()[1..].split_at(32);
                let key = json!({"kty": "EC", "crv": "P-256", "kid": keys.len().to_string(), "x": Issuer::encode(x), "y": Issuer::encode(y)});
                wire.json(200, json!({"keys": [{"kty": "of the future"}, key]}));
            }
        });
        issuer
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    pub fn rotate(&self) {
        let random = SystemRandom::new();
        let document = EcdsaKeyPair::generate_pkcs8(&ES256, &random).unwrap();
        self.state
            .keys
            .lock()
            .unwrap()
            .push(EcdsaKeyPair::from_pkcs8(&ES256, document.as_ref(), &random).unwrap());
    }

    pub fn set_down(&self, is_down: bool) {
        self.state.is_down.store(is_down, Ordering::SeqCst);
    }

    pub fn key_fetches(&self) -> usize {
        self.state.key_fetches.load(Ordering::SeqCst)
    }

    /// A valid token for the audience `tacho`, with `claims` added or changed.
    pub fn token(&self, claims: Value) -> String {
        self.token_with(json!({}), claims)
    }

    pub fn token_with(&self, header: Value, claims: Value) -> String {
        let keys = self.state.keys.lock().unwrap();
        let header = with(json!({"alg": "ES256", "kid": keys.len().to_string()}), header);
        let claims = with(
            json!({"iss": self.url(), "aud": "tacho", "exp": Issuer::in_seconds(600)}),
            claims,
        );
        let signed = [header, claims].map(|part| Issuer::encode(part.to_string())).join(".");
        let signature = keys.last().unwrap().sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", Issuer::encode(signature))
    }

    /// `[admin.oidc]`, in which each role has a group of its name. The two roles of a tenant are in `acme`.
    pub fn admin_settings(&self) -> String {
        format!(
            r#"[admin.oidc]
            issuer = "{}"
            client_id = "tacho"
            client_secret_env = "ENGINE_KEY"
            redirect_url = "https://tacho.example/auth/callback"
            roles = [
                {{ group = "admin", role = "admin" }},
                {{ group = "viewer", role = "viewer" }},
                {{ group = "tenant_admin", role = "tenant_admin", tenants = ["acme"] }},
                {{ group = "member", role = "member", tenants = ["acme"] }},
                {{ group = "member of default", role = "member", tenants = ["default"] }},
            ]
            "#,
            self.url()
        )
    }

    pub fn in_seconds(seconds: i64) -> i64 {
        SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs().cast_signed() + seconds
    }

    pub fn encode(bytes: impl AsRef<[u8]>) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }
}
