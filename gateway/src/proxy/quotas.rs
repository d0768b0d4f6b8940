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
use crate::protocol::api_error::{ApiError, Code};
use crate::quota::{Ask, Book, Denial, Grant, Now, Owner, Spend, Standing, Terms};
use crate::store::Caller;
use crate::store::ledger::{Ledger, Spender};

const MAX_WAITING_PER_TENANT: usize = 4_096;

/// A waiting request looks again this often, since a new day or a new limit wakes nobody.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// For requests, then for tokens: the limit, what remains, and the time until it is full again.
pub const RATE_HEADERS: [[&str; 3]; 2] = [
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
];

/// A tenant has an entry from its first request that meets a limit.
#[derive(Default)]
pub(super) struct Quotas(DashMap<Arc<str>, Arc<Desk>>);

struct Desk {
    book: Mutex<Book>,
    released: Notify,
    seats: Semaphore,
    /// Lets a burst of first requests share one reading of the ledger.
    loading: tokio::sync::Mutex<()>,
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
    /// `current` gives the caller as it is by now, after a wait.
    pub async fn admit(
        &self,
        ledger: &Arc<Ledger>,
        caller: &Caller,
        ask: Ask,
        patience: Duration,
        current: impl Fn() -> Result<Caller, ApiError>,
    ) -> Result<Permit, ApiError> {
        let (desk, mut caller) = (self.desk(caller), caller.clone());
        let (mut seat, mut waiting_since) = (None, None::<Instant>);
        loop {
            let mut released = pin!(desk.released.notified());
            released.as_mut().enable();
            let message = match desk
                .consult(ledger, &caller, |book, terms, now| book.admit(terms, &ask, now))
                .await?
            {
                Ok(grant) => {
                    grant.warnings.iter().for_each(|warning| {
                        log::warn!("tenant '{}': {warning}", caller.tenant.name)
                    });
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
            seat = seat.or_else(|| desk.seats.try_acquire().ok());
            let left =
                patience.saturating_sub(waiting_since.get_or_insert_with(Instant::now).elapsed());
            if seat.is_none() || left.is_zero() {
                return Err(refusal(Denial::Held(message)));
            }
            let _ = tokio::time::timeout(left.min(LOOK_AGAIN), released).await;
            caller = current()?;
        }
    }

    /// The tenant's standing and the key's.
    pub async fn standing(
        &self,
        ledger: &Arc<Ledger>,
        caller: &Caller,
    ) -> Result<[Standing; 2], ApiError> {
        self.desk(caller)
            .consult(ledger, caller, |book, terms, now| book.standing(terms, now))
            .await?
            .map_err(refusal)
    }

    /// It must be called as the ledger takes the receipt, so that a load counts it exactly once.
    pub fn settle(&self, receipt: &Receipt) {
        if let Some(desk) = self.0.get(&receipt.tenant) {
            desk.book.lock().settle(
                receipt.id,
                &receipt.key_id,
                receipt.started_at,
                Spend::of(receipt),
            );
        }
    }

    pub fn add_rate_headers(&self, caller: &Caller, headers: &mut HeaderMap) {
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

    fn desk(&self, caller: &Caller) -> Arc<Desk> {
        let new = || {
            let (book, released, loading) = Default::default();
            Arc::new(Desk {
                book,
                released,
                seats: Semaphore::new(MAX_WAITING_PER_TENANT),
                loading,
            })
        };
        self.0.entry(caller.tenant.name.clone()).or_insert_with(new).clone()
    }
}

impl Desk {
    /// Asks the book, first reading from the ledger whatever it lacks.
    async fn consult<T>(
        self: &Arc<Self>,
        ledger: &Arc<Ledger>,
        caller: &Caller,
        ask: impl Fn(&mut Book, Terms<'_>, Now) -> Result<T, Denial>,
    ) -> Result<Result<T, Denial>, ApiError> {
        let mut loading = None;
        loop {
            let now = Now { wall: SystemTime::now().into(), tick: Instant::now() };
            let answer = ask(&mut self.book.lock(), terms(caller), now);
            let Err(Denial::Unloaded(owner)) = answer else { return Ok(answer) };
            if loading.is_none() {
                loading = Some(self.loading.lock().await);
                continue;
            }
            let (desk, key_id, zone) =
                (self.clone(), caller.key.id.clone(), caller.tenant.settings.timezone.clone());
            let spender = Spender {
                tenant: caller.tenant.name.clone(),
                key_id: (owner == Owner::Key).then(|| key_id.clone()),
            };
            ledger
                .read_spend(spender, zone, move |windows, spent| {
                    desk.book.lock().load(owner, &key_id, windows, spent)
                })
                .await?;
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
