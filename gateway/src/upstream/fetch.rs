//! The gateway's own small questions to an upstream.

use std::time::Duration;

use http::{HeaderMap, StatusCode, Uri};
use serde_json::Value;

use super::Upstream;
use crate::protocol::api_error::ApiError;

const MAX_BYTES: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Fetched<Body = Value> {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body,
}

impl Upstream {
    /// The JSON at one of the engine's own paths, if it has that path.
    pub(super) async fn fetch_native(&self, path: &str) -> Option<Value> {
        let fetched = self.fetch(self.config.endpoint.native_target(path)).await.ok()??;
        fetched.status.is_success().then_some(fetched.body)
    }

    pub(super) async fn fetch(&self, target: Uri) -> Result<Option<Fetched>, ApiError> {
        Ok(self.fetch_bytes(target).await?.map(|Fetched { status, headers, body }| Fetched {
            status,
            headers,
            body: serde_json::from_slice(&body).unwrap_or_default(),
        }))
    }

    /// `None` if it takes the connection but gives no whole answer.
    pub(super) async fn fetch_bytes(
        &self,
        target: Uri,
    ) -> Result<Option<Fetched<Vec<u8>>>, ApiError> {
        let connection = self.connect().await?;
        let fetch = async {
            let request = self.request_to(target, HeaderMap::new(), Vec::new());
            let mut answer = connection.send(request).await.ok()?;
            let body = answer.body.collect(MAX_BYTES).await.ok()?;
            Some(Fetched { status: answer.status, headers: answer.headers, body })
        };
        let patience = PATIENCE.min(self.config.timeouts.first_token);
        Ok(tokio::time::timeout(patience, fetch).await.ok().flatten())
    }
}
