//! Rates, holds and what is spent, kept in Valkey for all replicas.
//!
//! What is spent is a cache of the ledger. A request has an entry from its admission until its receipt is in
//! PostgreSQL, so a reload can tell exactly what the ledger lacks, and no request counts twice or not at all.

mod scripts;
mod upkeep;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

pub use self::scripts::{Owner, Query};
use self::scripts::{Reply, Scripts, Verdict};
use super::valkey::{Away, Valkey};
use crate::meter::id::RequestId;
use crate::quota::calendar::Zone;
use crate::quota::{Grant, Holding, Spend, View};
use crate::store::Directory;
use crate::store::cluster::Membership;
use crate::store::ledger::Ledger;

/// For a new epoch to warm up, or for the lock of a replica that has died to run out.
const PATIENCE: Duration = Duration::from_secs(6);
const ASK_AGAIN: Duration = Duration::from_millis(50);

pub struct Counters {
    valkey: Arc<Valkey>,
    ledger: Arc<Ledger>,
    directory: Directory,
    membership: Arc<Membership>,
    lease: Duration,
    /// It outlasts every request.
    runtime: Handle,
    running: DashMap<RequestId, Running>,
    /// By tenant, those whose counters may differ from the ledger.
    doubtful: Mutex<HashMap<Arc<str>, HashSet<Owner>>>,
    /// Tenants and keys with budgets, of which receipts have been shipped.
    charged: Mutex<HashSet<(Arc<str>, Owner)>>,
    pub reloads: AtomicU64,
}

struct Running {
    tenant: Arc<str>,
    holding: Holding,
    estimated_input: u64,
}

/// A request that Valkey may know of. Dropping it frees whatever it holds there.
pub struct Claim {
    counters: Arc<Counters>,
    tenant: Arc<str>,
    has_budgets: bool,
    /// `None` once there is nothing to settle.
    holding: Option<Holding>,
}

/// The accounts, as they stood when a request was refused, or after it was granted.
pub struct Answer {
    pub grant: Option<Grant>,
    pub views: Vec<View>,
}

/// Why the shared counters cannot be had.
#[derive(Clone, Copy, Debug)]
pub enum Unavailable {
    Valkey,
    /// Valkey lacks them, and they cannot be read.
    Ledger,
}

impl From<Away> for Unavailable {
    fn from(_: Away) -> Self {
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

    /// One round trip, unless the counters must first be read from the ledger. `turn` lets a burst of first
    /// requests share one reading, and one wait.
    pub async fn ask(
        &self,
        tenant: &Arc<str>,
        query: &Query<'_>,
        turn: &tokio::sync::Mutex<()>,
    ) -> Result<Answer, Unavailable> {
        let (deadline, mut own_turn) = (Instant::now() + PATIENCE, None);
        let budgeted = || {
            let owners = query.owners.iter().filter(|(_, limits)| !limits.budgets.is_empty());
            Vec::from_iter(owners.map(|(owner, _)| owner.clone()))
        };
        loop {
            let Reply { verdict, is_reload_due, views } = self.scripts(tenant).admit(query).await?;
            if is_reload_due {
                self.doubt(tenant, budgeted());
            }
            let is_ready = match verdict {
                Verdict::Granted(grant) => return Ok(Answer { grant: Some(grant), views }),
                Verdict::Denied => return Ok(Answer { grant: None, views }),
                _ if Instant::now() > deadline => return Err(Unavailable::Ledger),
                _ if own_turn.is_none() => own_turn.replace(turn.lock().await).is_none(),
                Verdict::Unloaded => self.reload(tenant, query.zone, budgeted()).await?,
                Verdict::Warming => false,
            };
            if !is_ready {
                tokio::time::sleep(ASK_AGAIN).await;
            }
        }
    }

    /// Made before the request is asked for, since its caller may leave while Valkey is entering it.
    pub fn claim(
        self: &Arc<Self>,
        tenant: &Arc<str>,
        holding: Holding,
        has_budgets: bool,
    ) -> Claim {
        Claim {
            counters: self.clone(),
            tenant: tenant.clone(),
            has_budgets,
            holding: Some(holding),
        }
    }

    /// Reads the ledger again now, or else as soon as that can be done.
    pub async fn recount(&self, tenant: &Arc<str>, zone: &Zone, owners: Vec<Owner>) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.reload(tenant, zone, owners.clone()).await {
                Ok(true) => return,
                Ok(false) if Instant::now() < deadline => tokio::time::sleep(ASK_AGAIN).await,
                _ => return self.doubt(tenant, owners),
            }
        }
    }

    /// Those whose budgets may have passed a share since the last call.
    pub fn take_charged(&self) -> HashSet<(Arc<str>, Owner)> {
        std::mem::take(&mut self.charged.lock())
    }

    fn scripts<'a>(&'a self, tenant: &'a str) -> Scripts<'a> {
        Scripts { valkey: &self.valkey, tenant, lease: self.lease }
    }

    fn doubt(&self, tenant: &Arc<str>, owners: impl IntoIterator<Item = Owner>) {
        self.doubtful.lock().entry(tenant.clone()).or_default().extend(owners);
    }

    /// Tells whether it was done. If not, another reload was in the way.
    async fn reload(
        &self,
        tenant: &Arc<str>,
        zone: &Zone,
        owners: Vec<Owner>,
    ) -> Result<bool, Unavailable> {
        if self.membership.outage().is_some() {
            return Err(Unavailable::Ledger);
        }
        let Some(lock) = self.scripts(tenant).lock().await? else { return Ok(false) };
        let windows = zone.windows_at(SystemTime::now().into());
        let (valkey, name, lease) = (self.valkey.clone(), tenant.clone(), self.lease);
        let entries =
            async move { Scripts { valkey: &valkey, tenant: &name, lease }.entries().await.ok() };
        let statement =
            self.ledger.statement(tenant.clone(), owners.clone(), windows.clone(), entries);
        let statement = statement.await.map_err(|error| {
            log::warn!("a budget cannot be read from the ledger: {error}");
            Unavailable::Ledger
        })?;
        let statement = statement.ok_or(Away)?;
        let spent = statement.spent.into_iter().map(|totals| totals.map(Spend::from));
        let spent = Vec::from_iter(owners.into_iter().zip(spent));
        let is_done =
            self.scripts(tenant).reload(&lock, &windows, &spent, &statement.counted).await?;
        self.reloads.fetch_add(is_done.into(), Ordering::Relaxed);
        Ok(is_done)
    }
}

impl Claim {
    /// From now on its hold is renewed, whoever admitted it.
    pub fn keep(&mut self, holding: Holding, estimated_input: u64) {
        self.holding = Some(holding.clone());
        let running = Running { tenant: self.tenant.clone(), holding, estimated_input };
        self.counters.running.insert(running.holding.id, running);
    }

    /// Valkey has refused it.
    pub fn dismiss(mut self) {
        self.holding = None;
    }

    /// The task ends once the other replicas can see it, or Valkey has failed.
    pub fn settle(&mut self, used: Spend) -> Option<JoinHandle<()>> {
        let used = Holding { amount: used, ..self.holding.take()? };
        let (counters, tenant, has_budgets) =
            (self.counters.clone(), self.tenant.clone(), self.has_budgets);
        counters.running.remove(&used.id);
        // A settlement that is lost here is noticed when its receipt is shipped.
        counters.valkey.link().ok()?;
        Some(self.counters.runtime.spawn(async move {
            if let Ok(true) = counters.scripts(&tenant).settle(&used, has_budgets).await {
                counters.doubt(&tenant, [None, Some(used.key_id)]);
            }
        }))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.settle(Spend::default());
    }
}

#[cfg(test)]
mod tests;
