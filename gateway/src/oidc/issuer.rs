//! One identity provider: its discovery document and its signing keys.
//!
//! Both are public, and a copy is kept in the data folder, so tokens are checked while the provider is down, even
//! after a restart.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use arc_swap::ArcSwapOption;
use bytes::Bytes;
use http::{Request, Response};
use jsonwebtoken::jwk::Jwk;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::clock;
use crate::config::{IssuerSettings, is_secure, sha256_hex};
use crate::net::Client;

/// A key that the provider has withdrawn is trusted for so long at most.
const REFRESH_INTERVAL: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// Anyone can send a token with an unknown key id, so those cause a fetch no more often than this.
const ON_DEMAND_INTERVAL: Duration = Duration::from_secs(5);

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 1 << 20;

pub struct Issuer {
    pub(super) settings: IssuerSettings,
    file: PathBuf,
    published: ArcSwapOption<Published>,
    /// Held during a fetch, so that many requests share one.
    fetches: tokio::sync::Mutex<Fetches>,
    /// Why the latest fetch failed, if it did.
    failure: Mutex<Option<String>>,
}

#[derive(Default)]
struct Fetches {
    next_regular: Option<Instant>,
    next_on_demand: Option<Instant>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Published {
    pub metadata: Metadata,
    pub keys: Vec<Jwk>,
}

/// An issuer of tokens for machines, such as Kubernetes, has no endpoints for signing in.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Metadata {
    pub issuer: String,
    jwks_uri: String,
    pub authorization_endpoint: Option<String>,
    pub token_endpoint: Option<String>,
    pub userinfo_endpoint: Option<String>,
    pub token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

impl Issuer {
    pub(super) fn new(settings: IssuerSettings, folder: &Path) -> Arc<Issuer> {
        Arc::new(Issuer {
            file: folder.join(format!("{}.json", sha256_hex(&*settings.url))),
            settings,
            published: ArcSwapOption::empty(),
            fetches: Default::default(),
            failure: Mutex::default(),
        })
    }

    /// Asks the provider, for `tacho check --probe`, and tells how many keys it has.
    pub async fn probe(settings: &IssuerSettings) -> anyhow::Result<usize> {
        Ok(Issuer::new(settings.clone(), Path::new("")).download().await?.keys.len())
    }

    /// What the provider has published. It is asked again first if that is not `is_enough`. The error is why nothing is
    /// known of it.
    pub(super) async fn published(
        self: &Arc<Self>,
        is_enough: impl Fn(&Published) -> bool,
    ) -> Result<Arc<Published>, String> {
        if let Some(known) = self.published.load_full().filter(|known| is_enough(known)) {
            return Ok(known);
        }
        let issuer = self.clone();
        // In a task of its own, so that a client which leaves does not use up the fetch.
        let fetch = tokio::spawn(async move {
            let mut fetches = issuer.fetches.lock().await;
            if is_due(fetches.next_on_demand) {
                issuer.fetch(&mut fetches).await;
                fetches.next_on_demand = Some(clock::now() + ON_DEMAND_INTERVAL);
            }
        });
        let _ = fetch.await;
        self.published.load_full().ok_or_else(|| self.failure.lock().clone().unwrap_or_default())
    }

    pub(super) async fn refresh_if_due(self: Arc<Self>) {
        let mut fetches = self.fetches.lock().await;
        if is_due(fetches.next_regular) {
            self.fetch(&mut fetches).await;
        }
    }

    async fn fetch(&self, fetches: &mut Fetches) {
        if self.published.load().is_none() {
            let file = self.file.clone();
            let copy = tokio::task::spawn_blocking(move || {
                serde_json::from_slice(&std::fs::read(file).ok()?).ok()
            });
            self.published.store(copy.await.ok().flatten().map(Arc::new));
        }
        let failure = match self.download().await {
            Ok(published) => {
                self.keep(Arc::new(published)).await;
                None
            }
            Err(error) => Some(format!("{error:#}")),
        };
        fetches.next_regular =
            Some(clock::now() + if failure.is_some() { RETRY_INTERVAL } else { REFRESH_INTERVAL });
        let former = std::mem::replace(&mut *self.failure.lock(), failure.clone());
        if let Some(cause) = failure.filter(|_| former.is_none()) {
            tracing::warn!(
                "the keys of the issuer {} cannot be fetched: {cause}",
                self.settings.url
            );
        }
    }

    async fn download(&self) -> anyhow::Result<Published> {
        let url = &*self.settings.url;
        let metadata: Metadata = self
            .get(&format!("{url}/.well-known/openid-configuration"))
            .await
            .context("its discovery document")?;
        ensure!(
            metadata.issuer.trim_end_matches('/') == url,
            "its discovery document names the issuer {:?}",
            metadata.issuer
        );
        let set: KeySet = self.get(&metadata.jwks_uri).await.context("its key set")?;
        // A set may have keys of kinds that are not known here.
        let keys =
            set.keys.into_iter().filter_map(|key| serde_json::from_value(key).ok()).collect();
        Ok(Published { metadata, keys })
    }

    async fn keep(&self, published: Arc<Published>) {
        if self.published.swap(Some(published.clone())).as_ref() == Some(&published) {
            return;
        }
        let file = self.file.clone();
        let write = move || {
            std::fs::create_dir_all(file.parent().unwrap_or(&file))?;
            let draft = file.with_extension("new");
            std::fs::write(&draft, serde_json::to_vec(&*published)?)?;
            std::fs::rename(draft, file)
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(write).await {
            tracing::warn!("no copy of the issuer's keys can be kept: {error}");
        }
    }

    async fn get<T: DeserializeOwned>(&self, url: &str) -> anyhow::Result<T> {
        self.call_for_json(Request::get(url).body(Bytes::new())?).await
    }

    pub(super) async fn call_for_json<T: DeserializeOwned>(
        &self,
        request: Request<Bytes>,
    ) -> anyhow::Result<T> {
        let reply = self.call(request).await?;
        ensure!(reply.status().is_success(), "it answered {}", reply.status());
        // serde's message may quote the reply.
        serde_json::from_slice(reply.body())
            .map_err(|_| anyhow!("its answer is not what OpenID Connect specifies"))
    }

    pub(super) async fn call(&self, request: Request<Bytes>) -> io::Result<Response<Bytes>> {
        if !is_secure(request.uri()) {
            return Err(io::Error::other("its address does not start with https://"));
        }
        let client = Client::for_url_trusting(request.uri(), self.settings.ca_file.as_deref())
            .map_err(io::Error::other)?;
        client.fetch(request, TIMEOUT, MAX_REPLY_BYTES).await
    }
}

fn is_due(time: Option<Instant>) -> bool {
    time.is_none_or(|time| time <= clock::now())
}
