//! Bedrock, Vertex and Azure, on scripted servers. The interop suite checks signatures and frames with botocore.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

const CLAUDE: &str = "upstream_model = \"claude-x@1\"";

/// Every chain of credentials is pointed at `tokens`, so that none asks a metadata service.
fn gateway(config: &str, tokens: &Upstream) -> Tacho {
    let (url, address) = (tokens.url(), tokens.address.to_string());
    let home = tempfile::tempdir().unwrap();
    Tacho::with_config_and(config, move |command| {
        let is_a_clouds = |name: &String| {
            ["AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "GCE_", "IDENTITY_", "MSI_"]
                .iter()
                .any(|start| name.starts_with(start))
        };
        for name in
            std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(is_a_clouds)
        {
            command.env_remove(name);
        }
        command.env("HOME", home.path()).env("AWS_EC2_METADATA_DISABLED", "true");
        command.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", &url).env("GCE_METADATA_HOST", &address);
        command.env("IDENTITY_ENDPOINT", &url).env("IDENTITY_HEADER", "header");
    })
}

#[test]
fn claude_is_sent_messages_at_each_clouds_own_path_and_other_models_chat() {
    let key = "api_key_env = \"ENGINE_KEY\"";
    let location = "/v1/projects/p/locations/l";
    for (kind, base, claude, others, version) in [
        (
            "bedrock",
            "",
            "/model/claude-x%401/invoke-with-response-stream".into(),
            "/openai/v1".into(),
            json!("bedrock-2023-05-31"),
        ),
        (
            "vertex",
            location,
            format!("{location}/publishers/anthropic/models/claude-x@1:streamRawPredict"),
            format!("{location}/endpoints/openapi"),
            json!("vertex-2023-10-16"),
        ),
        ("azure", "/openai/v1", "/anthropic/v1/messages".into(), "/openai/v1".into(), Value::Null),
    ] {
        let upstream = Upstream::start();
        let models = format!("{CLAUDE}\n[[models]]\nname = \"other\"\nupstreams = [\"a\"]");
        let tacho = Tacho::with_config(&fleet_config(
            [upstream.url() + base],
            [&format!("kind = {kind:?}\n{key}")],
            &models,
        ));
        tacho.chat(with(request(true), json!({"model": "other"})));
        assert_eq!(upstream.last_post().target, others + "/chat/completions");

        upstream.answer(|wire| message_stream(wire, json!({"output_tokens": 2})));
        assert!(tacho.chat(request(true)).has_done());
        let received = upstream.last_post();
        assert_eq!((&received.target, &received.json()["anthropic_version"]), (&claude, &version));
        assert_eq!(received.json().get("model").is_some(), kind == "azure");
    }
}

#[test]
fn without_credentials_a_request_fails_over_and_with_them_it_comes_back() {
    let (tokens, vertex, spare) = (Upstream::start(), Upstream::start(), Upstream::start());
    let is_working = Arc::new(AtomicBool::new(false));
    let works = is_working.clone();
    tokens.answer_gets(move |_, wire| {
        let token = json!({"access_token": "cloud-token-marker", "expires_in": 3_600, "token_type": "Bearer"});
        if works.load(Ordering::SeqCst) { wire.json(200, token) } else { wire.json(404, "{}") }
    });
    let config = format!(
        "[[upstreams]]\nname = \"a\"\nkind = \"vertex\"\nauth = \"google\"\nurl = \"{}/v1/projects/p/locations/l\"\n\
         [[upstreams]]\nname = \"b\"\nurl = \"{}\"\n[routing]\neject_after = 1000\n\
         [[models]]\nname = \"chat\"\nupstreams = [\"a\"]\nfallbacks = [\"spare\"]\n[[models]]\nname = \"spare\"\nupstreams = [\"b\"]",
        vertex.url(),
        spare.url()
    );
    let tacho = gateway(&config, &tokens);
    assert_eq!(
        attempts(&tacho, &tacho.chat(request(true))),
        ["a only upstream_account_error", "b fallback_error"]
    );
    assert!(vertex.posts().is_empty());
    assert!(
        tacho.upstream("a")["last_error"]
            .to_string()
            .contains("cannot get Google Cloud credentials"),
        "{}",
        tacho.upstream("a")
    );

    is_working.store(true, Ordering::SeqCst);
    eventually(|| (attempts(&tacho, &tacho.chat(request(true))).len() == 1).then_some(()));
    assert_eq!(vertex.last_post().header("authorization"), Some("Bearer cloud-token-marker"));

    // A reload keeps the token, though its source is away again.
    is_working.store(false, Ordering::SeqCst);
    assert_eq!(tacho.reload(&config).status, 200);
    vertex.answer(|wire| refuse(wire, 400, "not with cloud-token-marker"));
    assert!(tacho.chat(request(true)).text().contains("not with [redacted]"));
    assert!(!tacho.log().contains("cloud-token-marker"));
}

#[test]
fn a_client_is_not_told_why_there_are_no_credentials() {
    let (tokens, vertex) = (Upstream::start(), Upstream::start());
    tokens.answer_gets(|_, wire| wire.json(404, "{}"));
    let config = format!(
        "[[upstreams]]\nname = \"a\"\nkind = \"vertex\"\nauth = \"google\"\nurl = \"{}/v1/projects/p/locations/l\"\ndiscover_models = true",
        vertex.url()
    );
    let tacho = gateway(&config, &tokens);
    let told = tacho.chat(request(true)).text();
    assert!(told.contains("has no usable credentials") && !told.contains("Google"), "{told}");
    eventually(|| tacho.log().contains("cannot get Google Cloud credentials").then_some(()));
}

#[test]
fn a_clouds_upstream_that_cannot_work_is_refused_with_its_cause() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (keys, cause) in [
        ("kind = \"vertex\"", "/v1/projects/PROJECT/locations/LOCATION"),
        ("auth = \"aws\"", "needs a `region`"),
        ("auth = \"azure\"\napi_key_env = \"ENGINE_KEY\"", "either `auth` or a key"),
        ("auth = \"gcp\"", "`google`"),
    ] {
        std::fs::write(&file, fleet_config(["http://127.0.0.1:9".into()], [keys], "")).unwrap();
        let mut check = command();
        check.args(["check", "--config"]).arg(file.path());
        assert!(error_of(check).contains(cause), "{keys}");
    }
}
