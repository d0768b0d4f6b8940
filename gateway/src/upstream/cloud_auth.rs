//! An upstream's `auth`: a cloud's standard credentials, fetched ahead of their expiry and put on each call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use tacho_cloud::{
    Cloud, Credential, FETCH_TIMEOUT, Provider, Signing, Transport, body_sha256,
    is_metadata_service,
};
use tacho_core::api::error::{ApiError, Code};
use tokio::sync::watch;

use super::Upstream;
use super::redact::Redactor;
use crate::clock;
use crate::net::{Client, ProxyChoice};

const TICK: Duration = Duration::from_millis(250);

/// A metadata service gives out new credentials about this long before the old ones expire.
const REFRESH_BEFORE_EXPIRY: Duration = Duration::from_secs(240);

/// Keys with no expiry may be rotated in their file.
const REFRESH_WITHOUT_EXPIRY: Duration = Duration::from_secs(900);

/// The least time between two fetches, with and without credentials that can still be used.
const PAUSE: Duration = Duration::from_secs(30);
const PAUSE_WITHOUT_CREDENTIALS: Duration = Duration::from_secs(2);

const MAX_REPLY_BYTES: usize = 1 << 20;

/// It outlives reloads, so that one does not lose credentials while their source is away.
pub(super) struct CloudAuth {
    cloud: Cloud,
    state: watch::Sender<State>,
    /// Set when the upstream has refused a call, which new credentials may mend.
    was_refused: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The latest first. Calls that were made with the one before may still be answered, so it is redacted too.
    credentials: Vec<Arc<Credential>>,
    is_fetching: bool,
    /// When the latest fetch ended.
    fetched_at: Option<Instant>,
    /// Why it failed, if it did.
    problem: Option<String>,
}

struct TokenServices;

impl CloudAuth {
    pub fn new(cloud: Cloud) -> Arc<CloudAuth> {
        Arc::new(CloudAuth {
            cloud,
            state: watch::Sender::default(),
            was_refused: AtomicBool::new(false),
        })
    }

    fn fetch_if_due(self: &Arc<Self>, upstream: &Arc<str>) {
        let was_refused = self.was_refused.load(Ordering::Relaxed);
        let begin = |state: &mut State| {
            let is_due = state.is_due(was_refused);
            state.is_fetching |= is_due;
            is_due
        };
        if !self.state.send_if_modified(begin) {
            return;
        }
        self.was_refused.store(false, Ordering::Relaxed);
        let (auth, name) = (self.clone(), upstream.clone());
        // The SDKs read files and run programs with blocking calls, which a serving thread must not wait for.
        let fetch = move || {
            let provider = Provider::new(auth.cloud, Arc::new(TokenServices));
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let fetched = runtime.map_err(|error| error.to_string()).and_then(|runtime| {
                runtime.block_on(provider.fetch()).map_err(|error| error.to_string())
            });
            auth.end_fetch(&name, fetched);
        };
        if let Err(error) = std::thread::Builder::new().name("credentials".into()).spawn(fetch) {
            self.end_fetch(upstream, Err(error.to_string()));
        }
    }

    fn end_fetch(&self, upstream: &str, fetched: Result<Credential, String>) {
        self.state.send_modify(|state| {
            state.is_fetching = false;
            state.fetched_at = Some(clock::now());
            match (&fetched, &state.problem) {
                (Err(problem), None) => tracing::warn!("upstream '{upstream}' {problem}"),
                (Ok(_), Some(_)) => tracing::info!("upstream '{upstream}' has new credentials"),
                _ => {}
            }
            state.problem = fetched.as_ref().err().cloned();
            if let Ok(credential) = fetched {
                state.credentials.insert(0, credential.into());
                state.credentials.truncate(2);
            }
        });
    }
}

impl State {
    fn usable(&self) -> Option<&Arc<Credential>> {
        self.credentials.first().filter(|credential| time_left(credential) != Some(Duration::ZERO))
    }

    fn is_due(&self, was_refused: bool) -> bool {
        let age = self.fetched_at.map_or(Duration::MAX, clock::since);
        let pause = match self.usable().map(|credential| time_left(credential)) {
            None => PAUSE_WITHOUT_CREDENTIALS,
            Some(_) if was_refused => PAUSE_WITHOUT_CREDENTIALS,
            // Credentials that last only seconds are renewed when half of that is left.
            Some(Some(left)) if left < REFRESH_BEFORE_EXPIRY => PAUSE.min(left).max(TICK),
            Some(Some(_)) => return false,
            Some(None) if self.problem.is_some() => PAUSE,
            Some(None) => REFRESH_WITHOUT_EXPIRY,
        };
        !self.is_fetching && age >= pause
    }
}

fn time_left(credential: &Credential) -> Option<Duration> {
    Some(credential.expires_at()?.duration_since(SystemTime::now()).unwrap_or_default())
}

impl Upstream {
    /// Keeps its credentials fresh. It returns at once if it has no `auth`, and else never.
    pub(super) async fn keep_authorized(&self) {
        let Some(auth) = &self.cloud_auth else { return };
        loop {
            auth.fetch_if_due(self.name());
            tokio::time::sleep(TICK).await;
        }
    }

    /// Waits for a first fetch, or one that is under way, if it has no usable credentials. The error is for the operator.
    pub async fn wait_for_credentials(&self, max_wait: Duration) -> Result<(), String> {
        let Some(auth) = &self.cloud_auth else { return Ok(()) };
        auth.fetch_if_due(self.name());
        let mut states = auth.state.subscribe();
        // Where the last fetch has failed, the next is likely to, and the request is better off elsewhere at once.
        let is_settled = |state: &State| {
            state.usable().is_some() || !state.is_fetching || state.problem.is_some()
        };
        let _ = tokio::time::timeout(max_wait, states.wait_for(is_settled)).await;
        let state = auth.state.borrow();
        let problem = || {
            state
                .problem
                .clone()
                .unwrap_or("has no credentials: they have expired, or have not come yet".into())
        };
        state.usable().map(drop).ok_or_else(problem)
    }

    /// The same for a call of the gateway's own, whose errors only the operator reads.
    pub async fn require_credentials(&self) -> Result<(), ApiError> {
        let waited = self.wait_for_credentials(FETCH_TIMEOUT + TICK).await;
        waited.map_err(|problem| self.error(Code::UpstreamAccountError, problem))
    }

    /// The error that a client gets for missing credentials. It omits the cause, which may name the operator's files.
    pub fn redacted_credentials_error(&self) -> ApiError {
        let problem = "has no usable credentials. Its operator can see why";
        self.error(Code::UpstreamAccountError, problem)
    }

    pub fn note_refused_credentials(&self) {
        if let Some(auth) = &self.cloud_auth {
            auth.was_refused.store(true, Ordering::Relaxed);
        }
    }

    /// What takes the cloud's secrets out of an upstream's words, and `others` too.
    pub(super) fn cloud_redactor<'a>(
        &self,
        others: impl Iterator<Item = &'a str>,
    ) -> Option<Redactor> {
        let credentials = self.cloud_auth.as_ref()?.state.borrow().credentials.clone();
        let others: Vec<String> = others.map(str::to_owned).collect();
        let secrets = credentials.iter().flat_map(|credential| credential.secrets()).chain(&others);
        Some(Redactor::new(secrets.map(String::as_str)))
    }

    pub(super) fn authorize(
        &self,
        method: &Method,
        target: &Uri,
        headers: &mut HeaderMap,
        body: &[Bytes],
    ) -> Result<(), ApiError> {
        let Some(auth) = &self.cloud_auth else { return Ok(()) };
        let failure = |why: &dyn std::fmt::Display| {
            self.error(Code::UpstreamAccountError, format_args!("cannot be called: {why}"))
        };
        let credential = auth
            .state
            .borrow()
            .usable()
            .cloned()
            .ok_or_else(|| failure(&"it has no credentials"))?;
        let endpoint = &self.config.endpoint;
        let mut url = endpoint.origin().into_parts();
        url.path_and_query = target.path_and_query().cloned();
        let url = Uri::from_parts(url).map_err(|error| failure(&error))?;
        let region = self.config.region.as_deref().filter(|_| credential.signs_requests());
        let signing = region.map(|region| Signing { region, body_sha256: body_sha256(body) });
        credential
            .authorize(method, &url, headers, signing, SystemTime::now())
            .map_err(|error| failure(&error))
    }
}

#[async_trait]
impl Transport for TokenServices {
    async fn send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>, String> {
        let proxy = if is_metadata_service(request.uri()) {
            ProxyChoice::Direct
        } else {
            ProxyChoice::FromEnvironment
        };
        let client = Client::occasional(request.uri(), None, &proxy)?;
        client
            .fetch(request, FETCH_TIMEOUT, MAX_REPLY_BYTES)
            .await
            .map_err(|error| error.to_string())
    }
}
