//! AWS's chain.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};
use tacho_cloud::{Cloud, FETCH_TIMEOUT};

use crate::harness::{failure, field, headers, isolated, program, scripted, write};

const EXPIRY: &str = "2100-01-01T00:00:00Z";
const EXPIRY_SECONDS: u64 = 4_102_444_800;
const WEB_IDENTITY: &[(&str, &str)] = &[
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "~/token"),
    ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/tacho"),
    ("AWS_ENDPOINT_URL_STS", "http://127.0.0.1:2"),
];
const CONTAINER: &[(&str, &str)] = &[
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://127.0.0.1:2/credentials"),
    ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "~/token"),
];

fn keys(id: &str, expiry: &str) -> Value {
    json!({"Code": "Success", "AccessKeyId": id, "SecretAccessKey": "key", "Token": "session", "Expiration": expiry})
}

fn sts_keys(action: &str, id: &str) -> String {
    format!(
        "<{action}Response><{action}Result><Credentials><AccessKeyId>{id}</AccessKeyId>\
         <SecretAccessKey>key</SecretAccessKey><SessionToken>session</SessionToken><Expiration>{EXPIRY}</Expiration>\
         </Credentials></{action}Result></{action}Response>"
    )
}

#[test]
fn a_bedrock_api_key_comes_first() {
    let variables = [
        ("AWS_BEARER_TOKEN_BEDROCK", "api"),
        ("AWS_ACCESS_KEY_ID", "id"),
        ("AWS_SECRET_ACCESS_KEY", "key"),
    ];
    isolated(&variables, async {
        let credential = scripted(Cloud::Aws).0.fetch().await.unwrap();
        assert!(!credential.signs_requests());
        assert_eq!(headers(&credential)["authorization"], "Bearer api");
    });
}

#[test]
fn keys_in_the_environment_need_no_request() {
    isolated(
        &[
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", "key"),
            ("AWS_SESSION_TOKEN", "session"),
        ],
        async {
            let (provider, script) = scripted(Cloud::Aws);
            let credential = provider.fetch().await.unwrap();
            assert_eq!(credential.expires_at(), None);
            let headers = headers(&credential);
            assert!(
                headers["authorization"]
                    .to_str()
                    .unwrap()
                    .starts_with("AWS4-HMAC-SHA256 Credential=id/")
            );
            assert_eq!(headers["x-amz-security-token"], "session");
            assert!(script.is_idle());
        },
    );
}

#[test]
fn a_profile_is_read_at_each_fetch() {
    isolated(&[("AWS_PROFILE", "work")], async {
        let (provider, _) = scripted(Cloud::Aws);
        for id in ["first", "second"] {
            write(
                ".aws/credentials",
                format!("[work]\naws_access_key_id = {id}\naws_secret_access_key = key\n"),
            );
            assert_eq!(provider.fetch().await.unwrap().secrets(), ["key", id]);
        }
    });
}

#[test]
fn a_profile_runs_its_credential_process_and_hides_its_output() {
    isolated(&[], async {
        let (provider, _) = scripted(Cloud::Aws);
        write(".aws/config", "[default]\ncredential_process = keys\n");
        program("keys", r#"echo '{"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "key"}'"#);
        assert_eq!(provider.fetch().await.unwrap().secrets(), ["key", "id"]);

        program("keys", "echo hidden >&2; exit 3");
        let error = failure(&provider).await;
        assert!(error.contains("external process exited") && !error.contains("hidden"), "{error}");
    });
}

#[test]
fn a_profile_assumes_a_role() {
    isolated(&[], async {
        let role = "role_arn = arn:aws:iam::123456789012:role/tacho\nsource_profile = base\nregion = eu-west-1";
        write(".aws/config", format!("[default]\n{role}\n"));
        write(
            ".aws/credentials",
            "[base]\naws_access_key_id = base\naws_secret_access_key = key\n",
        );
        let (provider, script) = scripted(Cloud::Aws);
        script.reply(200, sts_keys("AssumeRole", "role"));
        assert_eq!(provider.fetch().await.unwrap().secrets(), ["key", "session", "role"]);
        assert_eq!(script.request().uri(), "https://sts.eu-west-1.amazonaws.com/");
    });
}

#[test]
fn a_profile_uses_the_cached_sso_token() {
    isolated(&[], async {
        let start = "https://example.test/start";
        let sso = "sso_region = eu-west-1\nsso_account_id = 123456789012\nsso_role_name = tacho";
        write(".aws/config", format!("[default]\nsso_start_url = {start}\n{sso}\n"));
        let name = hex::encode(ring::digest::digest(
            &ring::digest::SHA1_FOR_LEGACY_USE_ONLY,
            start.as_bytes(),
        ));
        write(
            &format!(".aws/sso/cache/{name}.json"),
            json!({"accessToken": "sso", "expiresAt": EXPIRY}),
        );
        let (provider, script) = scripted(Cloud::Aws);
        let keys = json!({
            "accessKeyId": "id", "secretAccessKey": "key", "sessionToken": "session", "expiration": EXPIRY_SECONDS * 1000,
        });
        script.reply(200, json!({"roleCredentials": keys}));
        assert_eq!(provider.fetch().await.unwrap().secrets(), ["key", "session", "id"]);
        assert_eq!(script.request().headers()["x-amz-sso_bearer_token"], "sso");
    });
}

#[test]
fn web_identity_follows_its_rotated_token() {
    isolated(WEB_IDENTITY, async {
        let (provider, script) = scripted(Cloud::Aws);
        for round in ["first", "second"] {
            write("token", round);
            script.reply(200, sts_keys("AssumeRoleWithWebIdentity", round));
            let credential = provider.fetch().await.unwrap();
            assert_eq!(credential.secrets(), ["key", "session", round]);
            assert_eq!(
                credential.expires_at(),
                Some(UNIX_EPOCH + Duration::from_secs(EXPIRY_SECONDS))
            );
            let request = script.request();
            assert_eq!(request.uri(), "http://127.0.0.1:2/");
            assert_eq!(field(&request, "WebIdentityToken"), round);
        }
    });
}

#[test]
fn a_refusal_by_sts_is_reported_without_the_token() {
    isolated(WEB_IDENTITY, async {
        write("token", "hidden-token");
        let (provider, script) = scripted(Cloud::Aws);
        let error = "<Error><Code>AccessDenied</Code><Message>Bad hidden-token</Message></Error>";
        script.reply(403, format!("<ErrorResponse>{error}</ErrorResponse>"));
        assert_eq!(
            failure(&provider).await,
            "cannot get AWS credentials: AWS_WEB_IDENTITY_TOKEN_FILE failed: 127.0.0.1 answered 403: Bad [redacted]"
        );
    });
}

#[test]
fn container_credentials_follow_their_rotated_token() {
    isolated(CONTAINER, async {
        let (provider, script) = scripted(Cloud::Aws);
        for round in ["first", "second"] {
            write("token", round);
            script.reply(200, keys(round, EXPIRY));
            assert_eq!(provider.fetch().await.unwrap().secrets(), ["key", "session", round]);
            assert_eq!(script.request().headers()["authorization"], round);
        }
        script.reply(200, keys("old", "2020-01-01T00:00:00Z"));
        assert!(failure(&provider).await.contains("have expired"));
    });
}

#[test]
fn the_instance_role_comes_from_imds() {
    isolated(&[], async {
        let (provider, script) = scripted(Cloud::Aws);
        script.reply(200, "imds-token");
        script.reply(200, "role");
        script.reply(200, keys("id", EXPIRY));
        assert_eq!(provider.fetch().await.unwrap().secrets(), ["key", "session", "id"]);
        assert_eq!(script.request().uri(), "http://127.0.0.1:1/latest/api/token");
        assert_eq!(script.request().headers()["x-aws-ec2-metadata-token"], "imds-token");
    });
}

#[test]
fn with_no_source_the_error_lists_them_and_comes_soon() {
    isolated(&[], async {
        tokio::time::pause();
        let (provider, script) = scripted(Cloud::Aws);
        for _ in 0..10 {
            script.hang();
        }
        let start = tokio::time::Instant::now();
        let error = failure(&provider).await;
        assert!(
            error.ends_with("or the instance metadata service (127.0.0.1 did not answer)"),
            "{error}"
        );
        assert!(start.elapsed() < FETCH_TIMEOUT);
    });
}

#[test]
fn imds_can_be_disabled() {
    isolated(&[("AWS_EC2_METADATA_DISABLED", "true")], async {
        let (provider, script) = scripted(Cloud::Aws);
        assert!(failure(&provider).await.ends_with("(it is disabled)"));
        assert!(script.is_idle());
    });
}

#[test]
fn a_silent_token_service_times_out() {
    isolated(WEB_IDENTITY, async {
        tokio::time::pause();
        write("token", "token");
        let (provider, script) = scripted(Cloud::Aws);
        for _ in 0..10 {
            script.hang();
        }
        assert!(
            failure(&provider)
                .await
                .ends_with("timed out after 30 seconds (127.0.0.1 did not answer)")
        );
    });
}

#[test]
fn a_broken_source_is_named_and_ends_the_chain() {
    isolated(WEB_IDENTITY, async {
        let (provider, script) = scripted(Cloud::Aws);
        let error = failure(&provider).await;
        assert!(error.contains("AWS_WEB_IDENTITY_TOKEN_FILE failed: No such file"), "{error}");

        write(".aws/credentials", "[default]\naws_secret_access_key hidden\n");
        let error = failure(&provider).await;
        assert!(error.contains("the profile failed") && !error.contains("hidden"), "{error}");
        assert!(script.is_idle());
    });
}
