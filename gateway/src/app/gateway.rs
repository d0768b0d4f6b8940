//! What all requests share.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde_json::json;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::responses::kept::KeptResponses;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::time::Timestamp;
use tacho_store::Store;
use tacho_store::wall_clock;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::task::{AbortHandle, JoinSet};

use super::Reload;
use super::catalog::PriceChanges;
use super::handover::Handover;
use super::running::{RequestSlot, RunningRequests};
use super::turns::Turns;
use super::workers::Workers;
use crate::cluster::Cluster;
use crate::config::{Config, Limits};
use crate::limits::{Limiter, Memory};
use crate::oidc::{Issuers, VerifiedTokens};
use crate::response;
use crate::telemetry::Telemetry;
use crate::upstream::{ModelRegistry, Upstream};

/// Upstreams are asked to count no more prompts at once, since those wait in no queue. Any others are estimated.
const COUNTS_AT_ONCE: usize = 16;

/// Deletions of sessions are bounded, since any key may ask for one, and each is a call to every built-in engine and replica.
const SESSION_DELETIONS_AT_ONCE: usize = 16;

/// Any key may ask for one, and the store has other work.
const OWN_REPORTS_AT_ONCE: usize = 1;

const ISSUERS_INTERVAL: Duration = Duration::from_secs(1);
const REFUSALS_INTERVAL: Duration = Duration::from_secs(1);
const REFUSALS_TIMEOUT: Duration = Duration::from_secs(2);
const FORGET_METRICS_INTERVAL: Duration = Duration::from_secs(1);
const FORGET_COUNTERS_INTERVAL: Duration = Duration::from_secs(10);

pub struct Gateway {
    pub store: Store,
    pub cluster: Option<Arc<Cluster>>,
    pub telemetry: Telemetry,
    pub limiter: Limiter,
    pub issuers: Issuers,
    pub handover: Handover,
    pub currency: String,
    /// Asks for the configuration to be read again.
    pub reloads: mpsc::Sender<Reload>,
    /// Held while a benchmark runs.
    pub benchmarking: tokio::sync::Mutex<()>,
    pub price_changes: tokio::sync::Mutex<PriceChanges>,
    setup: ArcSwap<Setup>,
    pub memory: Arc<Memory>,
    pub workers: Workers,
    pub(super) kept_responses: Mutex<KeptResponses>,
    /// A permit for each prompt that an upstream is being asked to count.
    pub token_counts: Semaphore,
    /// A permit for each session that is being deleted.
    pub(super) session_deletions: Semaphore,
    /// A permit for each report that a key's holder has asked for.
    pub own_reports: Arc<Semaphore>,
    pub started_at: Timestamp,
    pub running: RunningRequests,
    pub turns: Turns,
    draining: AtomicBool,
    stopped: AtomicBool,
}

/// All that a reload replaces.
pub struct Setup {
    pub config: Arc<Config>,
    pub registry: ModelRegistry,
    pub verified_tokens: VerifiedTokens,
    replaced: Notify,
}

impl Setup {
    pub fn new(config: impl Into<Arc<Config>>, registry: ModelRegistry) -> Arc<Setup> {
        Arc::new(Setup {
            config: config.into(),
            registry,
            verified_tokens: VerifiedTokens::default(),
            replaced: Notify::new(),
        })
    }
}

impl Gateway {
    pub fn new(
        setup: Arc<Setup>,
        data_dir: &Path,
        store: Store,
        cluster: Option<Arc<Cluster>>,
        telemetry: Telemetry,
        reloads: mpsc::Sender<Reload>,
    ) -> Gateway {
        if cluster.is_some() {
            setup.registry.dispatcher.join_cluster();
        }
        let gateway = Gateway {
            limiter: Limiter::new(store.ledger.clone(), cluster.clone()),
            issuers: Issuers::new(data_dir),
            turns: Turns::new(cluster.clone()),
            store,
            cluster,
            reloads,
            telemetry,
            benchmarking: Default::default(),
            price_changes: Default::default(),
            currency: setup.config.currency.clone(),
            handover: Handover::default(),
            memory: Memory::new(setup.config.limits.bodies_in_memory),
            workers: Workers::default(),
            kept_responses: Mutex::default(),
            token_counts: Semaphore::new(COUNTS_AT_ONCE),
            session_deletions: Semaphore::new(SESSION_DELETIONS_AT_ONCE),
            own_reports: Arc::new(Semaphore::new(OWN_REPORTS_AT_ONCE)),
            started_at: wall_clock::now(),
            running: RunningRequests::default(),
            draining: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            setup: setup.into(),
        };
        gateway.apply_setup();
        gateway
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.setup.load_full()
    }

    /// Requests that have begun keep the setup that they began with.
    pub fn replace_setup(&self, setup: Arc<Setup>) {
        let former = self.setup.swap(setup.clone());
        former.replaced.notify_one();
        setup.registry.take_over_from(&former.registry);
        self.apply_setup();
    }

    fn apply_setup(&self) {
        let Setup { config, registry, .. } = &*self.setup();
        self.apply_drains();
        registry.install();
        self.memory.set_limit(config.limits.bodies_in_memory);
        crate::telemetry::log::set_levels(&config.log.level);
        self.telemetry.set_log_requests(config.log.requests);
        self.telemetry.set_objectives(config.objectives());
    }

    /// Brings routing in line with what the store says is drained.
    pub fn apply_drains(&self) {
        let Setup { registry, .. } = &*self.setup();
        self.store.directory.with_drained(|drained| {
            for upstream in &registry.upstreams {
                let names = [upstream.name(), upstream.config.entry_name()];
                let is_drained = names.iter().any(|name| drained.contains(&***name));
                registry.dispatcher.set_drained(upstream.backend.id, is_drained);
            }
        });
    }

    /// Takes in what the other process of an upgrade has changed. If the store fails, the next call does.
    pub async fn follow_directory(&self) {
        let _ = self.store.catch_up().await;
        self.apply_drains();
    }

    /// Drops the metrics of deleted tenants and departed upstreams, responses that have expired, and the counters that no limit needs any more. It never returns.
    pub async fn forget_unused(&self) {
        let directory = &self.store.directory;
        let metrics = async {
            loop {
                tokio::time::sleep(FORGET_METRICS_INTERVAL).await;
                self.telemetry.forget_tenants(&|tenant| directory.is_deleted(tenant));
                for upstream in self.setup().registry.dispatcher.remove_unused() {
                    self.telemetry.forget_upstream(&upstream);
                }
                self.expire_responses();
            }
        };
        let counters = async {
            loop {
                tokio::time::sleep(FORGET_COUNTERS_INTERVAL).await;
                self.limiter.forget_idle(directory).await;
            }
        };
        tokio::join!(metrics, counters);
    }

    /// Stores the counts of refusals as they come. It never returns.
    pub async fn keep_storing_refusals(&self) {
        loop {
            tokio::time::sleep(REFUSALS_INTERVAL).await;
            let _ = self.store.queue_refusals.store().await;
            let _ = self.store.refusal_counts.store().await;
        }
    }

    /// Waits, though not for long, until the refusals that this process has counted are stored.
    pub async fn store_refusals(&self) {
        let counts = tokio::time::timeout(REFUSALS_TIMEOUT, self.store.refusal_counts.store());
        let of_queues = tokio::time::timeout(REFUSALS_TIMEOUT, self.store.queue_refusals.store());
        let _ = tokio::join!(counts, of_queues);
    }

    /// Keeps the identity providers' keys fresh. It never returns.
    pub async fn maintain_issuers(&self) {
        loop {
            self.issuers.maintain(&self.setup().config).await;
            tokio::time::sleep(ISSUERS_INTERVAL).await;
        }
    }

    /// Looks after the upstreams of whichever configuration is in force. It never returns.
    pub async fn maintain(&self) {
        let mut tasks = JoinSet::new();
        // An upstream that stays through a change of addresses keeps its task, or frequent changes would put off its checks for ever.
        let mut maintained = Vec::<(Arc<Upstream>, AbortHandle)>::new();
        loop {
            let setup = self.setup();
            let upstreams = &setup.registry.upstreams;
            let is_gone = |(upstream, _): &mut (_, _)| {
                !upstreams.iter().any(|other| Arc::ptr_eq(other, upstream))
            };
            for (_, task) in maintained.extract_if(.., is_gone) {
                task.abort();
            }
            while tasks.try_join_next().is_some() {}
            for upstream in upstreams {
                if !maintained.iter().any(|(other, _)| Arc::ptr_eq(other, upstream)) {
                    let task = upstream.clone().maintain(setup.config.telemetry.scrape_interval);
                    maintained.push((upstream.clone(), tasks.spawn(task)));
                }
            }
            tokio::select! {
                () = setup.registry.maintain() => {}
                () = setup.replaced.notified() => {}
            }
        }
    }

    pub fn requests_in_flight(&self) -> usize {
        self.running.count()
    }

    /// Fails readiness. A request that is already on its way in is still served.
    pub fn begin_drain(&self) {
        self.draining.store(true, Ordering::SeqCst);
    }

    /// Cancels a request, and tells whether it was running.
    pub(super) fn stop(&self, id: RequestId) -> bool {
        self.running.cancel(id, Code::StoppedByOperator)
    }

    /// Ends every running request, with its receipt, and admits no more.
    pub fn stop_all(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.running.cancel_all(Code::ShuttingDown);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::SeqCst)
    }

    /// Answers `/healthz` and `/readyz`, which both listeners have.
    pub fn health(&self, method: &Method, path: &str) -> Option<http::Response<Bytes>> {
        let ready = match path {
            _ if method != Method::GET && method != Method::HEAD => return None,
            "/healthz" => Ok(()),
            "/readyz" if self.draining.load(Ordering::SeqCst) => Err(shutting_down()),
            "/readyz" => self.require_ready(),
            _ => return None,
        };
        Some(match ready {
            Ok(()) => response::json(StatusCode::OK, &json!({"status": "ok"})),
            Err(error) => response::error(&error),
        })
    }

    /// Counts a request against `limits.requests`, for as long as it waits or runs.
    pub fn take_request_slot(&self, limits: &Limits) -> Result<RequestSlot, ApiError> {
        self.running.take_slot(limits.requests.get() as usize).ok_or_else(|| {
            let message = "The gateway has as many requests as its limit (limits.requests) allows.";
            ApiError::new(Code::Overloaded, message)
        })
    }

    fn require_ready(&self) -> Result<(), ApiError> {
        self.require_serving()?;
        if let Some(error) =
            self.store.membership.as_ref().and_then(|membership| membership.clock_error())
        {
            return Err(ApiError::new(Code::ClockSkew, format!("This machine's {error}.")));
        }
        self.setup()
            .registry
            .upstreams
            .iter()
            .try_for_each(|upstream| upstream.require_working_engine())
    }

    /// Fails once the gateway has stopped, and while receipts cannot be recorded.
    pub fn require_serving(&self) -> Result<(), ApiError> {
        if self.is_stopped() {
            Err(shutting_down())
        } else if !self.store.ledger.is_available() {
            Err(ledger_unavailable())
        } else if self
            .store
            .membership
            .as_ref()
            .is_some_and(|membership| membership.has_lost_database())
        {
            let message =
                "The cluster's database has been emptied or replaced, so nothing can be recorded.";
            Err(ApiError::new(Code::LedgerUnavailable, message))
        } else {
            Ok(())
        }
    }
}

pub fn shutting_down() -> ApiError {
    ApiError::new(Code::ShuttingDown, "The gateway is shutting down.")
}

pub fn ledger_unavailable() -> ApiError {
    ApiError::new(
        Code::LedgerUnavailable,
        "The gateway cannot write to its ledger, so it cannot serve this request.",
    )
}
