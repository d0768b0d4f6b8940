//! What all requests share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use bytes::Bytes;
use dashmap::DashMap;
use http::{Method, StatusCode};
use serde_json::json;

use super::link::Stopper;
use super::memory::Memory;
use super::quotas::Quotas;
use super::response;
use crate::config::{Attribution, Config, Limits, Timeouts};
use crate::meter::id::RequestId;
use crate::meter::receipt::Receipt;
use crate::meter::time::Timestamp;
use crate::protocol::api_error::{ApiError, Code};
use crate::quota::Standing;
use crate::store::{Holder, Store, StoreError};
use crate::telemetry::Telemetry;
use crate::upstream::Catalog;

pub struct Gateway {
    pub store: Store,
    pub catalog: Catalog,
    pub telemetry: Telemetry,
    pub quotas: Quotas,
    pub currency: String,
    pub timeouts: Timeouts,
    pub(super) limits: Limits,
    pub(super) attribution: Attribution,
    pub(super) memory: Arc<Memory>,
    pub(super) started_at: Timestamp,
    pub(super) running: DashMap<RequestId, Stopper>,
    draining: AtomicBool,
    stopped: AtomicBool,
}

impl Gateway {
    pub fn new(config: &Config, store: Store, catalog: Catalog) -> Gateway {
        Gateway {
            store,
            catalog,
            telemetry: Telemetry::new(&config.currency, config.log.requests),
            currency: config.currency.clone(),
            timeouts: config.timeouts,
            limits: config.limits,
            attribution: config.attribution.clone(),
            quotas: Quotas::default(),
            memory: Memory::new(config.limits.bodies_in_memory),
            started_at: SystemTime::now().into(),
            running: DashMap::new(),
            draining: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        }
    }

    pub fn requests_in_flight(&self) -> usize {
        self.running.len()
    }

    /// Fails readiness. A request that is already on its way in is still served.
    pub fn begin_drain(&self) {
        self.draining.store(true, Ordering::SeqCst);
    }

    /// Cancels a request, and tells whether it was running.
    pub fn stop(&self, id: RequestId) -> bool {
        self.running.get(&id).map(|request| request.stop(Code::StoppedByOperator)).is_some()
    }

    /// Ends every running request, with its receipt, and admits no more.
    pub fn stop_all(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.running.iter().for_each(|request| request.stop(Code::ShuttingDown));
    }

    /// Answers `/healthz` and `/readyz`, which both listeners have.
    pub fn health(&self, method: &Method, path: &str) -> Option<http::Response<Bytes>> {
        let ready = match path {
            _ if method != Method::GET && method != Method::HEAD => return None,
            "/healthz" => Ok(()),
            "/readyz" if self.draining.load(Ordering::SeqCst) => Err(shutting_down()),
            "/readyz" => self.admit().and_then(|()| {
                self.catalog.upstreams.iter().try_for_each(|it| it.require_device())
            }),
            _ => return None,
        };
        Some(match ready {
            Ok(()) => response::json(StatusCode::OK, &json!({"status": "ok"})),
            Err(error) => response::error(&error),
        })
    }

    pub async fn receipt(&self, id: &str) -> Result<Option<Arc<Receipt>>, ApiError> {
        match id.parse() {
            Ok(id) => Ok(self.store.ledger.get(id).await?),
            Err(_) => Ok(None),
        }
    }

    pub async fn standing(&self, holder: &Holder) -> Result<Standing, ApiError> {
        self.quotas.standing(&self.store.ledger, holder).await
    }

    pub(super) fn admit(&self) -> Result<(), ApiError> {
        if self.stopped.load(Ordering::SeqCst) {
            Err(shutting_down())
        } else if !self.store.ledger.is_available() {
            Err(ledger_unavailable())
        } else {
            Ok(())
        }
    }
}

impl From<StoreError> for ApiError {
    /// The cause goes to the log, since it may name paths that a client has no business with.
    fn from(error: StoreError) -> ApiError {
        log::error!("the store failed: {error}");
        ApiError::new(Code::LedgerUnavailable, "The gateway's store failed. Its log has the cause.")
    }
}

pub(super) fn shutting_down() -> ApiError {
    ApiError::new(Code::ShuttingDown, "The gateway is shutting down.")
}

pub(super) fn ledger_unavailable() -> ApiError {
    ApiError::new(
        Code::LedgerUnavailable,
        "The gateway cannot write to its ledger, so it cannot serve this request.",
    )
}
