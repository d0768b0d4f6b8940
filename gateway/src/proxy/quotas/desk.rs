//! One tenant's book, and its reading from the ledger.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::meter::totals::Totals;
use crate::quota::{Book, Denial, Now, Owner, Spend};
use crate::store::ledger::Ledger;
use crate::store::{StoreError, Tenant};

/// A waiting request takes one, or as many as its body is a share of the tenant's room.
pub(super) const SEATS: u32 = 4_096;

pub(super) struct Desk {
    pub book: Mutex<Book>,
    pub released: Notify,
    pub seats: Semaphore,
    /// Lets a burst of first requests share one reading of the ledger.
    pub loading: tokio::sync::Mutex<()>,
    pub retrying: tokio::sync::Mutex<()>,
}

impl Desk {
    pub fn new() -> Arc<Desk> {
        let (book, released, loading, retrying) = Default::default();
        Arc::new(Desk { book, released, seats: Semaphore::new(SEATS as usize), loading, retrying })
    }

    /// Asks the book, first reading from the ledger whatever it lacks.
    pub async fn consult<T>(
        self: &Arc<Self>,
        ledger: &Arc<Ledger>,
        tenant: &Tenant,
        key_id: Option<&Arc<str>>,
        ask: impl Fn(&mut Book, Now) -> Result<T, Denial>,
    ) -> Result<Result<T, Denial>, StoreError> {
        let mut loading = None;
        loop {
            let answer = {
                let mut book = self.book.lock();
                book.keep_to_edition(ledger.edition());
                ask(&mut book, now())
            };
            let Err(Denial::Unloaded(owner)) = answer else { return Ok(answer) };
            if loading.is_none() {
                loading = Some(self.loading.lock().await);
                continue;
            }
            let (desk, key_id) = (self.clone(), key_id.filter(|_| owner == Owner::Key).cloned());
            let owner = (tenant.name.clone(), key_id.clone());
            let load = move |windows, spent: [Totals; 4]| {
                desk.book.lock().load(key_id.as_ref(), windows, spent.map(Spend::from))
            };
            match ledger.read_spend(owner.clone(), tenant.settings.timezone.clone(), load).await {
                Err(StoreError::Unreachable(_)) if self.book.lock().make_do(owner.1.as_ref()) => {}
                other => other?,
            }
        }
    }
}

pub(super) fn now() -> Now {
    Now { wall: SystemTime::now().into(), tick: Instant::now() }
}
