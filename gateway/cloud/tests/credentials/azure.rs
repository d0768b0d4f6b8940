//! Azure's chain.

use serde_json::{Value, json};
use tacho_cloud::{Cloud, is_metadata_service};

use crate::harness::{
    assert_lasts_an_hour, failure, field, headers, isolated, program, scripted, write,
};

const SCOPE: &str = "https://cognitiveservices.azure.com/.default";
const TENANT: (&str, &str) = ("AZURE_TENANT_ID", "tenant");
const CLIENT: (&str, &str) = ("AZURE_CLIENT_ID", "client");
const SECRET: (&str, &str) = ("AZURE_CLIENT_SECRET", "hidden+secret");
const CLI: &str =
    r#"echo "{\"accessToken\": \"$*\", \"expires_on\": 4102444800, \"tokenType\": \"Bearer\"}""#;

fn token(value: &str) -> Value {
    json!({"access_token": value, "expires_in": 3600, "token_type": "Bearer"})
}

fn managed_token() -> Value {
    json!({"access_token": "managed", "expires_on": "4102444800", "token_type": "Bearer", "resource": "resource"})
}

#[test]
fn a_client_secret_gets_a_new_token_at_each_fetch() {
    isolated(&[TENANT, CLIENT, SECRET], async {
        let (provider, script) = scripted(Cloud::Azure);
        for round in ["first", "second"] {
            script.reply(200, token(round));
            let credential = provider.fetch().await.unwrap();
            assert_eq!(headers(&credential)["authorization"], format!("Bearer {round}"));
            assert_lasts_an_hour(&credential);
            let request = script.request();
            assert_eq!(request.uri(), "https://login.microsoftonline.com/tenant/oauth2/v2.0/token");
            assert_eq!(field(&request, "client_secret"), SECRET.1);
            assert_eq!(field(&request, "scope"), SCOPE);
        }
    });
}

#[test]
fn a_refused_secret_ends_the_chain_and_is_not_shown() {
    isolated(&[TENANT, CLIENT, SECRET], async {
        program("az", CLI);
        let (provider, script) = scripted(Cloud::Azure);
        script.reply(
            401,
            json!({"error_description": "AADSTS7000215: hidden+secret\r\nhidden%2Bsecret"}),
        );
        assert_eq!(
            failure(&provider).await,
            "cannot get Azure credentials: the service principal in the environment failed: \
             login.microsoftonline.com answered 401: AADSTS7000215: [redacted] [redacted]"
        );
        script.reply(200, r#"{"access_token": "hidden"#);
        assert!(failure(&provider).await.ends_with("the reply holds no token"));
    });
}

#[test]
fn an_absurd_lifetime_is_an_error() {
    isolated(&[TENANT, CLIENT, SECRET], async {
        let (provider, script) = scripted(Cloud::Azure);
        script.reply(200, json!({"access_token": "token", "expires_in": i64::MAX}));
        assert!(failure(&provider).await.contains("could not handle"));
    });
}

#[test]
fn an_incomplete_service_principal_names_what_is_missing() {
    isolated(&[CLIENT, SECRET], async {
        assert!(failure(&scripted(Cloud::Azure).0).await.ends_with("AZURE_TENANT_ID is not set"));
    });
}

#[test]
fn workload_identity_follows_its_rotated_token() {
    let authority = ("AZURE_AUTHORITY_HOST", "https://127.0.0.1:2");
    isolated(&[TENANT, CLIENT, ("AZURE_FEDERATED_TOKEN_FILE", "~/token"), authority], async {
        let (provider, script) = scripted(Cloud::Azure);
        for round in ["first", "second"] {
            write("token", round);
            script.reply(200, token(round));
            assert_eq!(provider.fetch().await.unwrap().secrets(), [round]);
            let request = script.request();
            assert_eq!(request.uri(), "https://127.0.0.1:2/tenant/oauth2/v2.0/token");
            assert_eq!(field(&request, "client_assertion"), round);
        }
    });
}

#[test]
fn managed_identity_uses_app_services_endpoint() {
    isolated(
        &[("IDENTITY_ENDPOINT", "http://127.0.0.1:2/token"), ("IDENTITY_HEADER", "proof")],
        async {
            let (provider, script) = scripted(Cloud::Azure);
            script.reply(200, managed_token());
            assert_eq!(provider.fetch().await.unwrap().secrets(), ["managed"]);
            let request = script.request();
            assert_eq!(request.uri().host(), Some("127.0.0.1"));
            assert_eq!(request.headers()["x-identity-header"], "proof");
        },
    );
}

#[test]
fn managed_identity_asks_imds_for_the_assigned_identity() {
    isolated(&[CLIENT], async {
        let (provider, script) = scripted(Cloud::Azure);
        script.reply(200, managed_token());
        assert_eq!(provider.fetch().await.unwrap().secrets(), ["managed"]);
        let request = script.request();
        assert!(is_metadata_service(request.uri()));
        assert!(
            request
                .uri()
                .query()
                .unwrap()
                .ends_with("cognitiveservices.azure.com&client_id=client")
        );
    });
}

#[test]
fn the_cli_comes_last() {
    isolated(&[], async {
        let (provider, _) = scripted(Cloud::Azure);
        let error = failure(&provider).await;
        assert!(
            error.ends_with("connection refused; the Azure CLI failed: az not found on PATH"),
            "{error}"
        );

        program("az", CLI);
        let arguments = format!("account get-access-token -o json --scope {SCOPE}");
        assert_eq!(provider.fetch().await.unwrap().secrets(), [arguments]);
    });
}

#[test]
fn the_chain_can_be_narrowed_to_the_cli() {
    isolated(&[("AZURE_TOKEN_CREDENTIALS", "dev"), TENANT, CLIENT, SECRET], async {
        let (provider, script) = scripted(Cloud::Azure);
        program("az", r#"echo '{"accessToken": "hidden"'"#);
        let error = failure(&provider).await;
        assert!(error.contains("the Azure CLI failed") && !error.contains("hidden"), "{error}");
        assert!(script.is_idle());
    });
}
