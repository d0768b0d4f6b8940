//! Azure's chain, on azure_identity: a client secret, workload identity, managed identity, and the Azure CLI.
//!
//! azure_identity has the sources and no `DefaultAzureCredential`, so the order here is that of Azure's other SDKs.

use std::error::Error;
use std::ffi::OsStr;
use std::io;
use std::process::Output;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use azure_core::credentials::TokenCredential;
use azure_core::error::ErrorKind;
use azure_core::http::headers::Headers;
use azure_core::http::{
    AsyncRawResponse, Body, ClientOptions, HttpClient, Request, RetryOptions, Transport,
};
use azure_identity::{
    AzureCliCredential, AzureCliCredentialOptions, ClientAssertionCredentialOptions,
    ClientSecretCredential, ClientSecretCredentialOptions, Executor, ManagedIdentityCredential,
    ManagedIdentityCredentialOptions, UserAssignedId, WorkloadIdentityCredential,
    WorkloadIdentityCredentialOptions,
};
use bytes::Bytes;

use super::client::{Client, REQUEST_TIMEOUT};
use super::{run, variable};
use crate::Credential;

const SCOPE: &str = "https://cognitiveservices.azure.com/.default";

/// The SDK would retry IMDS for over a minute, which leaves no time for the CLI.
const MANAGED_IDENTITY_TIMEOUT: Duration = Duration::from_secs(12);

#[derive(Clone, Copy)]
enum Source {
    ClientSecret,
    WorkloadIdentity,
    ManagedIdentity,
    Cli,
}

pub async fn fetch(client: &Client) -> Result<Credential, String> {
    let sources = allowed_sources()?;
    // A source that the operator set up is the only one tried, so that its failure never changes who the gateway is.
    let configured = sources.iter().find(|source| source.is_configured());
    let sources = match configured {
        Some(source) => vec![*source],
        None if sources.len() == 1 => sources.to_vec(),
        None => sources
            .iter()
            .copied()
            .filter(|source| matches!(source, Source::ManagedIdentity | Source::Cli))
            .collect(),
    };
    let mut failures = Vec::new();
    for source in sources {
        match source.fetch(client).await {
            Ok(credential) => return Ok(credential),
            Err(reason) => {
                failures.push(format!("{} failed: {}", source.name(), reason.trim_end()))
            }
        }
    }
    Err(failures.join("; "))
}

/// `AZURE_TOKEN_CREDENTIALS` narrows the chain, as it does in Azure's other SDKs.
fn allowed_sources() -> Result<&'static [Source], String> {
    use Source::{Cli, ClientSecret, ManagedIdentity, WorkloadIdentity};
    let choice = variable("AZURE_TOKEN_CREDENTIALS").unwrap_or_default();
    match choice.trim().to_ascii_lowercase().as_str() {
        "" => Ok(&[ClientSecret, WorkloadIdentity, ManagedIdentity, Cli]),
        "prod" => Ok(&[ClientSecret, WorkloadIdentity, ManagedIdentity]),
        "environmentcredential" => Ok(&[ClientSecret]),
        "workloadidentitycredential" => Ok(&[WorkloadIdentity]),
        "managedidentitycredential" => Ok(&[ManagedIdentity]),
        "dev" | "azureclicredential" => Ok(&[Cli]),
        _ => Err("AZURE_TOKEN_CREDENTIALS must be prod, dev, EnvironmentCredential, WorkloadIdentityCredential, \
                  ManagedIdentityCredential or AzureCliCredential"
            .into()),
    }
}

impl Source {
    fn name(self) -> &'static str {
        match self {
            Self::ClientSecret => "the service principal in the environment",
            Self::WorkloadIdentity => "workload identity",
            Self::ManagedIdentity => "managed identity",
            Self::Cli => "the Azure CLI",
        }
    }

    fn is_configured(self) -> bool {
        let names: &[&str] = match self {
            Self::ClientSecret => &["AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH"],
            Self::WorkloadIdentity => &["AZURE_FEDERATED_TOKEN_FILE"],
            Self::ManagedIdentity => &["IDENTITY_ENDPOINT"],
            Self::Cli => &[],
        };
        names.iter().any(|name| variable(name).is_some())
    }

    async fn fetch(self, client: &Client) -> Result<Credential, String> {
        let credential = self.build(client)?;
        let token = credential.get_token(&[SCOPE], None);
        let token = match self {
            Self::ClientSecret | Self::WorkloadIdentity => token.await,
            Self::ManagedIdentity => tokio::time::timeout(MANAGED_IDENTITY_TIMEOUT, token)
                .await
                .unwrap_or_else(|_| Err(ErrorKind::Io.into_error())),
            Self::Cli => Ok(token.await.map_err(|error| root_cause(&error))?),
        };
        let token = token.map_err(|_| {
            client.last_failure().unwrap_or_else(|| "the reply holds no token".into())
        })?;
        Credential::bearer(token.token.secret(), Some(token.expires_on.into()), None)
    }

    fn build(self, client: &Client) -> Result<Arc<dyn TokenCredential>, String> {
        let required = |name| variable(name).ok_or_else(|| format!("{name} is not set"));
        // The caller's refresh loop retries, with its own backoff.
        let client_options = ClientOptions {
            transport: Some(Transport::new(Arc::new(client.clone()))),
            retry: RetryOptions::none(),
            ..ClientOptions::default()
        };
        let describe = |error: azure_core::Error| error.to_string();
        Ok(match self {
            Self::ClientSecret => {
                let secret = required("AZURE_CLIENT_SECRET").map_err(|reason| {
                    format!("{reason}, and client certificates are not supported")
                })?;
                let options = Some(ClientSecretCredentialOptions { client_options });
                let tenant = required("AZURE_TENANT_ID")?;
                ClientSecretCredential::new(
                    &tenant,
                    required("AZURE_CLIENT_ID")?,
                    secret.into(),
                    options,
                )
                .map_err(describe)?
            }
            Self::WorkloadIdentity => {
                WorkloadIdentityCredential::new(Some(WorkloadIdentityCredentialOptions {
                    credential_options: ClientAssertionCredentialOptions { client_options },
                    token_file_path: Some(required("AZURE_FEDERATED_TOKEN_FILE")?.into()),
                    tenant_id: Some(required("AZURE_TENANT_ID")?),
                    client_id: Some(required("AZURE_CLIENT_ID")?),
                }))
                .map_err(describe)?
            }
            Self::ManagedIdentity => {
                ManagedIdentityCredential::new(Some(ManagedIdentityCredentialOptions {
                    user_assigned_id: variable("AZURE_CLIENT_ID").map(UserAssignedId::ClientId),
                    client_options,
                }))
                .map_err(describe)?
            }
            Self::Cli => AzureCliCredential::new(Some(AzureCliCredentialOptions {
                tenant_id: variable("AZURE_TENANT_ID"),
                subscription: None,
                executor: Some(Arc::new(Programs)),
            }))
            .map_err(describe)?,
        })
    }
}

/// The innermost error's words. The outer ones only name an SDK's layers.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

#[async_trait]
impl HttpClient for Client {
    async fn execute_request(&self, request: &Request) -> azure_core::Result<AsyncRawResponse> {
        // The SDK does not retry this kind of error, so a machine with no IMDS moves on to the CLI at once.
        let failure = |reason: String| azure_core::Error::with_message(ErrorKind::Other, reason);
        let mut builder =
            http::Request::builder().method(request.method().as_str()).uri(request.url().as_str());
        for (name, value) in request.headers().iter() {
            builder = builder.header(name.as_str(), value.as_str());
        }
        let body = match request.body() {
            Body::Bytes(bytes) => Bytes::clone(bytes),
            Body::SeekableStream(_) => {
                return Err(failure("a token request cannot stream its body".into()));
            }
        };
        let request = builder.body(body).map_err(|error| failure(error.to_string()))?;
        let (head, body) = self.send(request, REQUEST_TIMEOUT).await.map_err(failure)?.into_parts();
        let mut headers = Headers::new();
        for (name, value) in &head.headers {
            headers.insert(name.to_string(), value.to_str().unwrap_or_default().to_owned());
        }
        Ok(AsyncRawResponse::from_bytes(head.status.as_u16().into(), headers, body))
    }
}

/// The SDK's own executor would leave the CLI running after a timeout.
#[derive(Debug)]
struct Programs;

#[async_trait]
impl Executor for Programs {
    async fn run(&self, program: &OsStr, arguments: &[&OsStr]) -> io::Result<Output> {
        run(program, arguments).await
    }
}
