//! AWS's chain, on aws-config: a Bedrock API key, the environment, profiles, web identity, the container, and IMDS.

use std::error::Error;
use std::time::Duration;

use aws_config::default_provider::use_dual_stack::use_dual_stack_provider;
use aws_config::default_provider::use_fips::use_fips_provider;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::{
    EnvironmentVariableCredentialsProvider, EnvironmentVariableRegionProvider,
};
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;

use super::client::{Client, REQUEST_TIMEOUT};
use super::variable;
use crate::Credential;

pub async fn fetch(client: &Client) -> Result<Credential, String> {
    if let Some(key) = variable("AWS_BEARER_TOKEN_BEDROCK") {
        let credential = Credential::bearer(key.trim(), None, None);
        return credential.map_err(|reason| format!("AWS_BEARER_TOKEN_BEDROCK failed: {reason}"));
    }
    for (name, source) in sources(&configure(client.clone()).await) {
        let credential = match source.provide_credentials().await {
            Ok(keys) => Credential::aws(keys),
            Err(CredentialsError::CredentialsNotLoaded(_)) => continue,
            Err(error) => Err(client.last_failure().unwrap_or_else(|| describe(&error))),
        };
        return credential.map_err(|reason| format!("{name} failed: {reason}"));
    }
    let imds = client.last_failure().unwrap_or_else(|| "it is disabled".into());
    Err(format!(
        "there are none in the environment, the profile files, a web identity token file, the container's credential \
         service or the instance metadata service ({imds})"
    ))
}

/// The sources of the SDK's `DefaultCredentialsChain`, in its order. Its errors do not say which of them failed.
fn sources(config: &ProviderConfig) -> [(&'static str, Box<dyn ProvideCredentials>); 5] {
    [
        ("AWS_ACCESS_KEY_ID", Box::new(EnvironmentVariableCredentialsProvider::new())),
        (
            "the profile",
            Box::new(ProfileFileCredentialsProvider::builder().configure(config).build()),
        ),
        (
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            Box::new(WebIdentityTokenCredentialsProvider::builder().configure(config).build()),
        ),
        (
            "the container's credential service",
            Box::new(EcsCredentialsProvider::builder().configure(config).build()),
        ),
        (
            "the instance metadata service",
            Box::new(ImdsCredentialsProvider::builder().configure(config).build()),
        ),
    ]
}

async fn configure(client: Client) -> ProviderConfig {
    let http_client = http_client_fn(move |settings, _| {
        // The SDK gives IMDS a second for each, so that a machine outside EC2 soon gives up.
        let timeouts = settings.connect_timeout().zip(settings.read_timeout());
        let timeout = timeouts.map_or(REQUEST_TIMEOUT, |(connect, read)| connect + read);
        SharedHttpConnector::new(Connector { client: client.clone(), timeout })
    });
    let config = ProviderConfig::without_region()
        .with_http_client(http_client)
        .with_behavior_version(Some(BehaviorVersion::latest()));
    let fips = use_fips_provider(&config).await;
    let dual_stack = use_dual_stack_provider(&config).await;
    let config = config.with_use_fips(fips).with_use_dual_stack(dual_stack);

    // This region only chooses an endpoint of STS. The SDK's own order would ask IMDS for it, even with static keys.
    let region = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::builder().configure(&config).build())
        .or_else(Region::from_static("us-east-1"));
    config.with_region(region.region().await)
}

fn describe(error: &(dyn Error + 'static)) -> String {
    // A `CredentialsError` only says that loading failed.
    let causes = std::iter::successors(Some(error), |&error| error.source())
        .filter(|cause| !cause.is::<CredentialsError>());
    let text = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    // The SDK quotes what `credential_process` printed, which could be its keys.
    text.split(" Stderr:").next().unwrap_or_default().to_owned()
}

#[derive(Debug)]
struct Connector {
    client: Client,
    timeout: Duration,
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let client = self.client.clone();
        let timeout = self.timeout;
        HttpConnectorFuture::new(async move {
            let request =
                request.try_into_http1x().map_err(|error| ConnectorError::user(error.into()))?;
            // No request for credentials streams its body.
            let request =
                request.map(|body| Bytes::copy_from_slice(body.bytes().unwrap_or_default()));
            let response = client
                .send(request, timeout)
                .await
                .map_err(|error| ConnectorError::io(error.into()))?;
            HttpResponse::try_from(response.map(SdkBody::from))
                .map_err(|error| ConnectorError::other(error.into(), None))
        })
    }
}
