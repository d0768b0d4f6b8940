//! Fetches a credential from a cloud's standard chain of sources.

mod aws;
mod azure;
mod client;
mod google;
mod redact;

use std::ffi::OsStr;
use std::panic::AssertUnwindSafe;
use std::process::{Output, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};

use self::client::Client;
use crate::{Credential, Transport};

/// The longest that [`Provider::fetch`] takes.
pub const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cloud {
    Aws,
    Google,
    Azure,
}

/// One cloud's chain of credential sources.
#[derive(Clone)]
pub struct Provider {
    cloud: Cloud,
    transport: Arc<dyn Transport>,
}

/// Says in one line what was tried and why it failed. It holds no secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot get {cloud} credentials: {reason}")]
pub struct FetchError {
    cloud: Cloud,
    reason: String,
}

impl Provider {
    pub fn new(cloud: Cloud, transport: Arc<dyn Transport>) -> Self {
        Self { cloud, transport }
    }

    /// Gets a credential that has not expired, on a Tokio runtime with I/O and timers.
    ///
    /// Each call builds the chain anew, so no SDK cache answers it, and profiles, keys and token files are read again.
    /// A metadata service or a CLI has a cache of its own, and may repeat a credential until minutes before it expires.
    /// AWS's and Azure's SDKs read their small files with blocking calls.
    pub async fn fetch(&self) -> Result<Credential, FetchError> {
        let client = Client::new(self.transport.clone());
        // The SDKs' futures are large, and boxing keeps them out of the caller's.
        let chain = Box::pin(async {
            match self.cloud {
                Cloud::Aws => aws::fetch(&client).await,
                Cloud::Google => google::fetch(&client).await,
                Cloud::Azure => azure::fetch(&client).await,
            }
        });
        // The SDKs panic on some replies, such as a lifetime that overflows, and that must not end a refresh loop.
        let chain = AssertUnwindSafe(chain).catch_unwind().map(|result| {
            result
                .unwrap_or_else(|_| Err("the SDK could not handle what its source gave it".into()))
        });
        let reason = match tokio::time::timeout(FETCH_TIMEOUT, chain).await {
            Ok(Ok(credential)) if credential.has_expired(SystemTime::now()) => {
                "those that were found have expired, or this machine's clock is wrong".into()
            }
            Ok(Ok(credential)) => return Ok(credential),
            Ok(Err(reason)) => reason,
            Err(_) => {
                let cause = client
                    .last_failure()
                    .unwrap_or_else(|| "a credential program did not finish".into());
                format!("timed out after {} seconds ({cause})", FETCH_TIMEOUT.as_secs())
            }
        };
        Err(FetchError { cloud: self.cloud, reason: client.redact(&reason) })
    }
}

impl fmt::Display for Cloud {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Aws => "AWS",
            Self::Google => "Google Cloud",
            Self::Azure => "Azure",
        })
    }
}

/// An environment variable. An empty one counts as unset, since deployment templates often leave them so.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Runs a credential program. It gets no input, and is killed if the fetch times out.
async fn run(program: impl AsRef<OsStr>, arguments: &[impl AsRef<OsStr>]) -> io::Result<Output> {
    tokio::process::Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await
}
