//! Rates, holds and what is spent, kept in Valkey for all replicas.
//!
//! What is spent is a cache of the ledger. A request has an entry from its admission until its receipt is in
//! PostgreSQL, so a reload can tell exactly what the ledger lacks, and no request counts twice or not at all.

mod maintenance;
mod reload;
mod scripts;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tacho_core::meter::id::RequestId;
use tacho_core::quota::calendar::Zone;
use tacho_core::quota::{Grant, HoldRecord, Spend, View, WaitersAhead};
use tacho_store::Directory;
use tacho_store::cluster::Membership;
use tacho_store::ledger::Ledger;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use self::scripts::{Kind, Reply, Scripts, Verdict};
pub use self::scripts::{Owner, Query};
use super::valkey::{Valkey, ValkeyUnavailable};

/// How long an admission waits for a new epoch to warm up, or for the lock of a replica that has died to run out.
const TIMEOUT: Duration = Duration::from_secs(6);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

const EVICTED_AT_ONCE: usize = 250;

pub struct Counters {
    valkey: Arc<Valkey>,
    ledger: Arc<Ledger>,
    directory: Directory,
    membership: Arc<Membership>,
    lease: Duration,
    /// A runtime that outlasts every request.
    runtime: Handle,
    running: DashMap<RequestId, Running>,
    /// By tenant, the owners whose counters may differ from the ledger.
    doubtful: Mutex<HashMap<Arc<str>, HashSet<Owner>>>,
    /// Tenants and keys with budgets, of which receipts have been shipped.
    charged: Mutex<HashSet<(Arc<str>, Owner)>>,
    pub reloads: AtomicU64,
}

struct Running {
    tenant: Arc<str>,
    hold_record: HoldRecord,
    expected_tokens: u64,
}

/// A request that Valkey may know of. Dropping it frees whatever it holds there.
pub struct SharedHold {
    counters: Arc<Counters>,
    tenant: Arc<str>,
    kind: Kind,
    /// `None` once there is nothing to settle.
    hold_record: Option<HoldRecord>,
}

/// The accounts, as they stood when a request was refused, or after it was granted.
pub struct CounterReply {
    pub grant: Option<Grant>,
    pub waiters_ahead: WaitersAhead,
    pub views: Vec<View>,
}

/// Why the shared counters cannot be had.
#[derive(Clone, Copy, Debug)]
pub enum Unavailable {
    Valkey,
    /// Valkey lacks them, and they cannot be read.
    Ledger,
}

/// What one call of the admission script found.
enum CallOutcome {
    Answered(CounterReply),
    Unloaded,
    Warming,
}

impl From<ValkeyUnavailable> for Unavailable {
    fn from(_: ValkeyUnavailable) -> Self {
        Unavailable::Valkey
    }
}

impl Counters {
    pub(super) fn new(
        valkey: Arc<Valkey>,
        ledger: Arc<Ledger>,
        directory: Directory,
        membership: Arc<Membership>,
        lease: Duration,
    ) -> Arc<Counters> {
        let (running, doubtful, charged, reloads) = Default::default();
        let runtime = Handle::current();
        Arc::new(Counters {
            valkey,
            ledger,
            directory,
            membership,
            lease,
            runtime,
            running,
            doubtful,
            charged,
            reloads,
        })
    }

    /// Asks Valkey in one round trip, unless the counters must first be read from the ledger. `loading` lets a burst of
    /// first requests share one reading, and one wait.
    pub async fn ask(
        self: &Arc<Self>,
        tenant: &Arc<str>,
        query: &Query<'_>,
        loading: &tokio::sync::Mutex<()>,
    ) -> Result<CounterReply, Unavailable> {
        if let CallOutcome::Answered(answer) = self.ask_once(tenant, query, false).await? {
            return Ok(answer);
        }
        let prepare = async {
            let _loading = loading.lock().await;
            loop {
                match self.ask_once(tenant, query, false).await? {
                    CallOutcome::Answered(answer) => {
                        return Ok::<_, ValkeyUnavailable>(Some(answer));
                    }
                    CallOutcome::Unloaded => {
                        match self.reload(tenant, query.zone, budgeted(query)).await {
                            Ok(false) => sleep(POLL_INTERVAL).await,
                            _ => return Ok(None),
                        }
                    }
                    CallOutcome::Warming => sleep(POLL_INTERVAL).await,
                }
            }
        };
        match timeout(TIMEOUT, prepare).await.unwrap_or(Ok(None))? {
            Some(answer) => Ok(answer),
            None => match self.ask_once(tenant, query, true).await? {
                CallOutcome::Answered(answer) => Ok(answer),
                CallOutcome::Unloaded | CallOutcome::Warming => Err(Unavailable::Ledger),
            },
        }
    }

    async fn ask_once(
        &self,
        tenant: &Arc<str>,
        query: &Query<'_>,
        accepts_stale: bool,
    ) -> Result<CallOutcome, ValkeyUnavailable> {
        // Valkey may lack what this very replica has spent.
        if self.valkey.is_joining()
            && query.owners.iter().any(|(_, limits)| limits.enforced().next().is_some())
        {
            return self.valkey.link().map(|_| CallOutcome::Warming);
        }
        let accepts_stale = accepts_stale || self.membership.outage().is_some();
        let Reply { verdict, is_reload_due, waiters_ahead, views } =
            self.scripts(tenant).admit(query, accepts_stale).await?;
        if is_reload_due {
            self.mark_uncertain(tenant, budgeted(query));
        }
        Ok(match verdict {
            Verdict::Granted(grant) => {
                CallOutcome::Answered(CounterReply { grant: Some(grant), waiters_ahead, views })
            }
            Verdict::Denied => {
                CallOutcome::Answered(CounterReply { grant: None, waiters_ahead, views })
            }
            Verdict::Unloaded => CallOutcome::Unloaded,
            Verdict::Warming => CallOutcome::Warming,
        })
    }

    /// Made before the request is asked for, since its caller may leave while Valkey is entering it.
    pub fn claim(
        self: &Arc<Self>,
        tenant: &Arc<str>,
        hold_record: HoldRecord,
        has_budgets: bool,
    ) -> SharedHold {
        SharedHold {
            counters: self.clone(),
            tenant: tenant.clone(),
            kind: if has_budgets { Kind::Budgeted } else { Kind::Unbudgeted },
            hold_record: Some(hold_record),
        }
    }

    /// Reads the ledger again now, or else as soon as that can be done.
    pub async fn recount(self: &Arc<Self>, tenant: &Arc<str>, zone: &Zone, owners: Vec<Owner>) {
        let reload = async {
            while !self.reload(tenant, zone, owners.clone()).await? {
                sleep(POLL_INTERVAL).await;
            }
            Ok::<_, Unavailable>(())
        };
        if !matches!(timeout(TIMEOUT, reload).await, Ok(Ok(()))) {
            self.mark_uncertain(tenant, owners);
        }
    }

    /// Deletes those of the accounts that are idle. Each owner comes with whether it can never be used again.
    pub async fn evict(&self, tenant: &str, owners: &[(Owner, bool)]) {
        for some in owners.chunks(EVICTED_AT_ONCE) {
            let _ = self.scripts(tenant).evict(some).await;
        }
    }

    /// The owners whose budgets may have passed a share since the last call.
    pub fn take_charged(&self) -> HashSet<(Arc<str>, Owner)> {
        std::mem::take(&mut self.charged.lock())
    }

    fn scripts<'a>(&'a self, tenant: &'a str) -> Scripts<'a> {
        Scripts { valkey: &self.valkey, tenant, lease: self.lease }
    }

    async fn settle(
        &self,
        tenant: &Arc<str>,
        used: &[HoldRecord],
        kind: Kind,
    ) -> Result<(), ValkeyUnavailable> {
        if self.scripts(tenant).settle(used, kind).await? {
            self.mark_uncertain(
                tenant,
                used.iter().map(|hold_record| Some(hold_record.key_id.clone())).chain([None]),
            );
        }
        Ok(())
    }

    fn mark_uncertain(&self, tenant: &Arc<str>, owners: impl IntoIterator<Item = Owner>) {
        self.doubtful.lock().entry(tenant.clone()).or_default().extend(owners);
    }
}

fn budgeted(query: &Query<'_>) -> Vec<Owner> {
    let owners = query.owners.iter().filter(|(_, limits)| limits.has_budgets());
    owners.map(|(owner, _)| owner.clone()).collect()
}

impl SharedHold {
    /// Has the request's hold renewed from now on, whoever admitted it.
    pub fn keep(&mut self, hold_record: HoldRecord, expected_tokens: u64) {
        self.hold_record = Some(hold_record.clone());
        let running = Running { tenant: self.tenant.clone(), hold_record, expected_tokens };
        self.counters.running.insert(running.hold_record.id, running);
    }

    /// Valkey has refused it, and keeps nothing of it.
    pub fn dismiss(&mut self) {
        self.hold_record = None;
    }

    /// The task ends once the other replicas can see it, or Valkey has failed.
    pub fn settle(&mut self, used: Spend) -> Option<JoinHandle<()>> {
        let used = HoldRecord { amount: used, ..self.hold_record.take()? };
        let counters = self.counters.clone();
        let tenant = self.tenant.clone();
        let kind = self.kind;
        counters.running.remove(&used.id);
        // A settlement that is lost here is made when the replica joins again, or noticed when its receipt is shipped.
        counters.valkey.link().ok()?;
        Some(self.counters.runtime.spawn(async move {
            let _ = counters.settle(&tenant, &[used], kind).await;
        }))
    }
}

impl Drop for SharedHold {
    fn drop(&mut self) {
        self.settle(Spend::default());
    }
}

#[cfg(test)]
mod tests;
