//! The books of all tenants, and the waiting that their pure arithmetic leaves out.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use dashmap::DashMap;
use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::meter::id::RequestId;
use crate::meter::receipt::Receipt;
use crate::meter::totals::Totals;
use crate::protocol::api_error::{ApiError, Code};
use crate::quota::limits::Share;
use crate::quota::{
    Ask, Book, Denial, Grant, Holding, Now, OwnTerms, Owner, Passed, Spend, Standing, Terms,
};
use crate::store::ledger::usage::Scope;
use crate::store::ledger::{Correction, Ledger};
use crate::store::{Caller, Holder, Tenant};

/// For each tenant. A request takes one, or as many as its body is a share of the tenant's room.
const SEATS: u32 = 4_096;

/// A waiting request looks again this often, since a new day or a new limit wakes nobody.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// For requests, then for tokens: the limit, what remains, and the time until it is full again.
pub const RATE_HEADERS: [[&str; 3]; 2] = [
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
];

/// A tenant has an entry from its first request that meets a limit.
#[derive(Default)]
pub struct Quotas(DashMap<Arc<str>, Arc<Desk>>);

struct Desk {
    book: Mutex<Book>,
    released: Notify,
    seats: Semaphore,
    /// Lets a burst of first requests share one reading of the ledger.
    loading: tokio::sync::Mutex<()>,
}

/// The terms on which a request may wait for holds to end.
pub(super) struct Wait {
    pub patience: Duration,
    /// Of the memory that its tenant's waiting requests may take, how much its body does.
    pub share_of_room: f64,
}

/// What an admitted request holds. Dropping it frees whatever its receipt has not.
pub(super) struct Permit {
    desk: Arc<Desk>,
    id: RequestId,
    key_id: Arc<str>,
    pub grant: Grant,
    pub waited: Duration,
}

impl Quotas {
    /// `current` gives the caller as it is by now, after a wait. `check_open` is called under the book's
    /// lock, so once it fails, [`Quotas::holds`] misses none.
    pub(super) async fn admit(
        &self,
        ledger: &Arc<Ledger>,
        caller: &Caller,
        ask: Ask,
        Wait { patience, share_of_room }: Wait,
        current: impl Fn() -> Result<Caller, ApiError>,
        check_open: impl Fn() -> Result<(), ApiError>,
    ) -> Result<Permit, ApiError> {
        let (desk, mut caller) = (self.desk(&caller.tenant.name), caller.clone());
        let (mut seat, mut waiting_since) = (None, None::<Instant>);
        loop {
            let mut released = pin!(desk.released.notified());
            released.as_mut().enable();
            let admit = |book: &mut Book, now| match check_open() {
                Ok(()) => book.admit(terms(&caller), &ask, now).map(Ok),
                Err(closed) => Ok(Err(closed)),
            };
            let message =
                match desk.consult(ledger, &caller.tenant, Some(&caller.key.id), admit).await? {
                    Ok(Err(closed)) => return Err(closed),
                    Ok(Ok(grant)) => {
                        let waited = waiting_since.map(|since| since.elapsed()).unwrap_or_default();
                        return Ok(Permit {
                            desk: desk.clone(),
                            id: ask.id,
                            key_id: caller.key.id.clone(),
                            grant,
                            waited,
                        });
                    }
                    Err(Denial::Held(message)) => message,
                    Err(denial) => return Err(refusal(denial)),
                };
            seat = seat.or_else(|| {
                let seats = (share_of_room * f64::from(SEATS)).ceil() as u32;
                desk.seats.try_acquire_many(seats.clamp(1, SEATS)).ok()
            });
            let left =
                patience.saturating_sub(waiting_since.get_or_insert_with(Instant::now).elapsed());
            if seat.is_none() || left.is_zero() {
                return Err(refusal(Denial::Held(message)));
            }
            let _ = tokio::time::timeout(left.min(LOOK_AGAIN), released).await;
            caller = current()?;
        }
    }

    pub async fn standing(
        &self,
        ledger: &Arc<Ledger>,
        holder: &Holder,
    ) -> Result<Standing, ApiError> {
        self.ask_of(ledger, holder, Book::standing).await
    }

    pub(super) async fn passed(
        &self,
        ledger: &Arc<Ledger>,
        holder: &Holder,
        share: Share,
    ) -> Result<Vec<Passed>, ApiError> {
        self.ask_of(ledger, holder, |book, terms, now| book.passed(terms, share, now)).await
    }

    /// It must be called as the ledger takes the receipt, so that a load counts it exactly once.
    pub(super) fn settle(&self, receipt: &Receipt) {
        if let Some(desk) = self.0.get(&receipt.tenant) {
            let used = Totals::of(receipt).into();
            desk.book.lock().settle(receipt.id, &receipt.key_id, receipt.started_at, used);
        }
    }

    /// It must be called as the ledger takes the adjustment, for the same reason.
    pub fn adjust(&self, correction: &Correction) {
        let (desk, key_id) =
            (self.desk(&correction.tenant), correction.key_id.as_deref().map(Arc::from));
        let mut book = desk.book.lock();
        book.charge(key_id.as_ref(), correction.at, correction.totals().into());
        book.to_review.extend([None, key_id]);
        desk.released.notify_waiters();
    }

    /// What every running request holds, with its tenant.
    pub fn holds(&self) -> Vec<(Arc<str>, Holding)> {
        let mut all = Vec::new();
        for desk in &self.0 {
            all.extend(desk.book.lock().holdings().map(|it| (desk.key().clone(), it)));
        }
        all
    }

    /// Counts what a request of another process holds.
    pub fn adopt(&self, tenant: &str, holding: &Holding) {
        self.desk(tenant).book.lock().adopt(holding);
    }

    /// Its receipt must be in the ledger's present edition by now.
    pub fn release_adopted(&self, tenant: &str, Holding { id, key_id, counted_at, .. }: &Holding) {
        let desk = self.desk(tenant);
        desk.book.lock().settle(*id, key_id, *counted_at, Spend::default());
        desk.released.notify_waiters();
    }

    /// Has the budgets of a tenant, or of a key, looked at for warnings.
    pub fn review(&self, tenant: &str, key_id: Option<Arc<str>>) {
        self.desk(tenant).book.lock().to_review.insert(key_id);
    }

    /// Each tenant and key that is due for review.
    pub(super) fn take_reviews(&self) -> Vec<(Arc<str>, Option<Arc<str>>)> {
        let mut due = Vec::new();
        for desk in &self.0 {
            due.extend(
                desk.book.lock().to_review.drain().map(|key_id| (desk.key().clone(), key_id)),
            );
        }
        due
    }

    pub(super) fn add_rate_headers(&self, caller: &Caller, headers: &mut HeaderMap) {
        let Some(desk) = self.0.get(&caller.tenant.name).filter(|_| !terms(caller).is_unlimited())
        else {
            return;
        };
        let rates = desk.book.lock().tightest_rates(&caller.key.id);
        for (rate, names) in rates.into_iter().zip(RATE_HEADERS) {
            let Some(rate) = rate else { continue };
            let reset =
                HeaderValue::try_from(format!("{}s", rate.reset.as_millis() as f64 / 1000.0));
            let values = [rate.limit.into(), rate.remaining.into()].into_iter().chain(reset);
            headers.extend(names.map(HeaderName::from_static).into_iter().zip(values));
        }
    }

    async fn ask_of<T>(
        &self,
        ledger: &Arc<Ledger>,
        holder: &Holder,
        ask: impl Fn(&mut Book, OwnTerms<'_>, Now) -> Result<T, Denial>,
    ) -> Result<T, ApiError> {
        let (tenant, key_id) = (&holder.tenant, holder.key_id());
        let terms = OwnTerms { limits: holder.limits(), key_id, zone: &tenant.settings.timezone };
        let desk = self.desk(&tenant.name);
        desk.consult(ledger, tenant, key_id, |book, now| ask(book, terms, now))
            .await?
            .map_err(refusal)
    }

    fn desk(&self, tenant: &str) -> Arc<Desk> {
        if let Some(desk) = self.0.get(tenant) {
            return desk.clone();
        }
        let new = || {
            let (book, released, loading) = Default::default();
            Arc::new(Desk { book, released, seats: Semaphore::new(SEATS as usize), loading })
        };
        self.0.entry(tenant.into()).or_insert_with(new).clone()
    }
}

impl Desk {
    /// Asks the book, first reading from the ledger whatever it lacks.
    async fn consult<T>(
        self: &Arc<Self>,
        ledger: &Arc<Ledger>,
        tenant: &Tenant,
        key_id: Option<&Arc<str>>,
        ask: impl Fn(&mut Book, Now) -> Result<T, Denial>,
    ) -> Result<Result<T, Denial>, ApiError> {
        let mut loading = None;
        loop {
            let now = Now { wall: SystemTime::now().into(), tick: Instant::now() };
            let answer = {
                let mut book = self.book.lock();
                book.keep_to_edition(ledger.edition());
                ask(&mut book, now)
            };
            let Err(Denial::Unloaded(owner)) = answer else { return Ok(answer) };
            if loading.is_none() {
                loading = Some(self.loading.lock().await);
                continue;
            }
            let (desk, key_id) = (self.clone(), key_id.filter(|_| owner == Owner::Key).cloned());
            let scope = Scope {
                tenant: Some(tenant.name.to_string()),
                key_id: key_id.as_deref().map(Into::into),
                ..Scope::default()
            };
            let load = move |windows, spent: [Totals; 4]| {
                desk.book.lock().load(key_id.as_ref(), windows, spent.map(Spend::from))
            };
            ledger.read_spend(scope, tenant.settings.timezone.clone(), load).await?;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.desk.book.lock().settle(
            self.id,
            &self.key_id,
            self.grant.counted_at,
            Spend::default(),
        );
        self.desk.released.notify_waiters();
    }
}

pub(super) fn terms(caller: &Caller) -> Terms<'_> {
    let (tenant, key) = (&caller.tenant.settings, &caller.key);
    Terms {
        tenant: &tenant.limits,
        key: &key.settings.limits,
        key_id: &key.id,
        zone: &tenant.timezone,
    }
}

fn refusal(denial: Denial) -> ApiError {
    let limited = |message, wait| ApiError {
        retry_after: Some(wait),
        ..ApiError::new(Code::RateLimitExceeded, message)
    };
    match denial {
        Denial::Rate { message, retry_after } => limited(message, retry_after),
        Denial::Held(message) => limited(message, LOOK_AGAIN),
        Denial::Spent(message) => ApiError::new(Code::InsufficientQuota, message),
        Denial::Unpriced(owner) => ApiError::new(
            Code::ModelNotPriced,
            format!("The {owner} has a cost budget, and this model has no price."),
        ),
        Denial::Unloaded(_) => ApiError::new(Code::InternalError, "The budget could not be read."),
    }
}
