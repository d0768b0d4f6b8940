//! Google's Application Default Credentials.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaKeyPair, UnparsedPublicKey};
use rustls_pki_types::PrivatePkcs8KeyDer;
use rustls_pki_types::pem::PemObject;
use serde_json::{Value, json};
use tacho_cloud::Cloud;

use crate::harness::{
    assert_lasts_an_hour, failure, field, headers, isolated, program, scripted, write,
};

const KEY: &str = include_str!("../data/test-key.pem");
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const NAMED_FILE: (&str, &str) = ("GOOGLE_APPLICATION_CREDENTIALS", "~/adc.json");
const IMPERSONATION_URL: &str =
    "http://127.0.0.1:2/v1/projects/-/serviceAccounts/tacho@example.test:generateAccessToken";

fn token(value: &str) -> Value {
    json!({"access_token": value, "expires_in": 3600, "token_type": "Bearer"})
}

fn impersonated_token() -> Value {
    json!({"accessToken": "impersonated", "expireTime": "2100-01-01T00:00:00Z"})
}

fn user() -> Value {
    json!({
        "type": "authorized_user", "client_id": "client", "client_secret": "hidden-secret",
        "refresh_token": "hidden-refresh", "quota_project_id": "from-file",
    })
}

fn external_account(source: Value) -> Value {
    json!({
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/pool/providers/provider",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": "http://127.0.0.1:2/v1/token",
        "credential_source": source,
    })
}

#[test]
fn a_service_account_exchanges_a_signed_assertion() {
    isolated(&[NAMED_FILE], async {
        let account = json!({
            "type": "service_account", "client_email": "tacho@example.test", "private_key": KEY,
            "token_uri": "http://127.0.0.1:2/token",
        });
        write("adc.json", account);
        let (provider, script) = scripted(Cloud::Google);
        script.reply(200, token("access"));
        let credential = provider.fetch().await.unwrap();
        assert_lasts_an_hour(&credential);
        assert_eq!(headers(&credential)["authorization"], "Bearer access");
        assert_eq!(headers(&credential).len(), 1);

        let request = script.request();
        assert_eq!(request.uri(), "http://127.0.0.1:2/token");
        let assertion = field(&request, "assertion");
        let (signed, signature) = assertion.rsplit_once('.').unwrap();
        let key = PrivatePkcs8KeyDer::from_pem_slice(KEY.as_bytes()).unwrap();
        let key = RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).unwrap();
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key.public());
        key.verify(signed.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).unwrap()).unwrap();
        let claims = URL_SAFE_NO_PAD.decode(signed.split_once('.').unwrap().1).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&claims).unwrap()["scope"], SCOPE);
    });
}

#[test]
fn a_user_is_found_in_gclouds_folder_with_a_quota_project() {
    isolated(&[("XDG_CONFIG_HOME", "~/elsewhere")], async {
        write(".config/gcloud/application_default_credentials.json", user());
        let (provider, script) = scripted(Cloud::Google);
        script.reply(200, token("access"));
        assert_eq!(headers(&provider.fetch().await.unwrap())["x-goog-user-project"], "from-file");
        assert_eq!(script.request().uri(), "https://oauth2.googleapis.com/token");
    });
}

#[test]
fn an_external_account_follows_its_rotated_token() {
    isolated(&[NAMED_FILE], async {
        let (provider, script) = scripted(Cloud::Google);
        for round in ["first", "second"] {
            write("adc.json", external_account(json!({"file": write("token", round)})));
            script.reply(200, token(round));
            let credential = provider.fetch().await.unwrap();
            assert_eq!(credential.secrets(), [round]);
            assert_lasts_an_hour(&credential);
            let request = script.request();
            assert_eq!(field(&request, "subject_token"), round);
            assert_eq!(field(&request, "scope"), SCOPE);
        }
    });
}

#[test]
fn an_external_account_impersonates_with_a_token_from_a_url() {
    isolated(&[NAMED_FILE], async {
        let mut account = external_account(json!({"url": "http://127.0.0.1:2/subject"}));
        account["service_account_impersonation_url"] = IMPERSONATION_URL.into();
        write("adc.json", account);
        let (provider, script) = scripted(Cloud::Google);
        script.reply(200, "subject");
        script.reply(200, token("federated"));
        script.reply(200, impersonated_token());
        assert_eq!(provider.fetch().await.unwrap().secrets(), ["impersonated"]);
    });
}

#[test]
fn an_external_account_proves_an_aws_identity() {
    let aws = [
        ("AWS_REGION", "us-east-1"),
        ("AWS_ACCESS_KEY_ID", "id"),
        ("AWS_SECRET_ACCESS_KEY", "key"),
        NAMED_FILE,
    ];
    isolated(&aws, async {
        let url = "https://sts.{region}.amazonaws.com?Action=GetCallerIdentity&Version=2011-06-15";
        let mut account = external_account(
            json!({"environment_id": "aws1", "regional_cred_verification_url": url}),
        );
        account["subject_token_type"] = "urn:ietf:params:aws:token-type:aws4_request".into();
        write("adc.json", account);
        let (provider, script) = scripted(Cloud::Google);
        script.reply(200, token("federated"));
        assert_eq!(provider.fetch().await.unwrap().secrets(), ["federated"]);
        assert!(field(&script.request(), "subject_token").contains("AWS4-HMAC-SHA256"));
    });
}

#[test]
fn an_external_account_runs_its_program_only_if_allowed() {
    isolated(&[NAMED_FILE], async {
        write(
            "adc.json",
            external_account(json!({"executable": {"command": program("subject", "exit 1")}})),
        );
        let error = failure(&scripted(Cloud::Google).0).await;
        assert!(error.contains("GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES"), "{error}");
    });
}

#[test]
fn an_external_account_takes_its_token_from_a_program() {
    isolated(&[NAMED_FILE, ("GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES", "1")], async {
        let output = json!({
            "version": 1, "success": true, "token_type": "urn:ietf:params:oauth:token-type:jwt",
            "id_token": "subject", "expiration_time": 4_102_444_800_u64,
        });
        let command = program("subject", &format!("echo '{output}'"));
        write("adc.json", external_account(json!({"executable": {"command": command}})));
        let (provider, script) = scripted(Cloud::Google);
        script.reply(200, token("federated"));
        assert_eq!(provider.fetch().await.unwrap().secrets(), ["federated"]);
        assert_eq!(field(&script.request(), "subject_token"), "subject");
    });
}

#[test]
fn a_user_impersonates_a_service_account() {
    isolated(&[NAMED_FILE], async {
        let account = json!({
            "type": "impersonated_service_account", "service_account_impersonation_url": IMPERSONATION_URL,
            "source_credentials": user(),
        });
        write("adc.json", account);
        let (provider, script) = scripted(Cloud::Google);
        script.reply(200, token("user"));
        script.reply(200, impersonated_token());
        assert_eq!(provider.fetch().await.unwrap().secrets(), ["impersonated"]);
        script.request();
        assert_eq!(script.request().headers()["authorization"], "Bearer user");
    });
}

#[test]
fn the_metadata_server_comes_last() {
    isolated(&[("GOOGLE_CLOUD_QUOTA_PROJECT", "from-variable")], async {
        let (provider, script) = scripted(Cloud::Google);
        script.reply(200, token("access"));
        let credential = provider.fetch().await.unwrap();
        assert_lasts_an_hour(&credential);
        assert_eq!(headers(&credential)["x-goog-user-project"], "from-variable");
        let path = "computeMetadata/v1/instance/service-accounts/default/token";
        assert_eq!(
            script.request().uri().to_string(),
            format!("http://127.0.0.1:1/{path}?scopes={SCOPE}")
        );

        let error = failure(&provider).await;
        assert!(
            error.ends_with("gave none (127.0.0.1 could not be reached: connection refused)"),
            "{error}"
        );
    });
}

#[test]
fn the_metadata_server_can_be_disabled() {
    isolated(&[("NO_GCE_CHECK", "true")], async {
        let (provider, script) = scripted(Cloud::Google);
        assert!(failure(&provider).await.ends_with("(NO_GCE_CHECK disables it)"));
        assert!(script.is_idle());
    });
}

#[test]
fn a_failing_file_ends_the_chain_and_shows_no_secret() {
    isolated(&[NAMED_FILE], async {
        let (provider, script) = scripted(Cloud::Google);
        assert!(failure(&provider).await.contains("adc.json: No such file"));
        write("adc.json", r#"{"type": "hidden"#);
        assert!(failure(&provider).await.ends_with("failed to parse credential file"));
        assert!(script.is_idle());

        write("adc.json", user());
        script.reply(
            400,
            json!({"error": "invalid_grant", "error_description": "hidden-refresh was revoked."}),
        );
        assert_eq!(
            failure(&provider).await,
            "cannot get Google Cloud credentials: GOOGLE_APPLICATION_CREDENTIALS failed: oauth2.googleapis.com \
             answered 400: [redacted] was revoked"
        );
    });
}

#[test]
fn a_key_in_place_of_its_path_is_not_shown() {
    isolated(&[("GOOGLE_APPLICATION_CREDENTIALS", r#"{"private_key": "hidden"}"#)], async {
        let error = failure(&scripted(Cloud::Google).0).await;
        assert!(error.contains("looks like a key") && !error.contains("hidden"), "{error}");
    });
}
