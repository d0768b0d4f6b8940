//! The one balancer that all requests share, and the waiting that its pure arithmetic leaves out.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tacho_core::api::conversation::PrefixHashes;
use tacho_core::meter::time::Timestamp;
use tacho_core::routing::{
    Affinity, AffinityTable, Assignment, BackendId, BackendSettings, BackendView, Balancer,
    HealthEvent, Reason, Replan, RouteRequest, Selection, Ticket, Trigger, Wake,
};
use tacho_store::wall_clock;
use tokio::sync::oneshot;

use crate::clock;

/// The balancer and the affinity table, which outlive reloads.
#[derive(Default)]
pub struct Dispatcher {
    balancer: Mutex<Balancer<oneshot::Sender<QueueEvent>>>,
    affinities: Mutex<AffinityTable>,
    /// When each backend came into its state, by name.
    states_since: Mutex<HashMap<Arc<str>, Timestamp>>,
}

/// A request's share of an upstream's concurrency. Releasing or dropping it lets the next request in.
pub struct Slot {
    dispatcher: Arc<Dispatcher>,
    pub assignment: Assignment,
    is_released: bool,
}

pub enum Acquire {
    Assigned(Slot, Reason),
    Wait(Waiting),
    Blocked(Trigger),
}

/// Dropping it leaves the queue.
pub struct Waiting {
    dispatcher: Arc<Dispatcher>,
    pub ticket: Ticket,
    pub reason: Reason,
    /// How long to wait for the backend that has its conversation cached, if that is all it waits for.
    pub max_wait: Option<Duration>,
    queue_event: oneshot::Receiver<QueueEvent>,
}

pub enum QueueEvent {
    Granted(Slot),
    Replan(Replanning),
    Evicted,
}

/// Keeps the tenant's share of the queues until the request has entered them again, and this is dropped.
pub struct Replanning {
    dispatcher: Arc<Dispatcher>,
    replan: Replan,
}

impl Dispatcher {
    pub fn enter(self: &Arc<Self>, request: &RouteRequest<'_>, ticket: Option<Ticket>) -> Acquire {
        let mut queue_event = None;
        let listen = || {
            let (sender, receiver) = oneshot::channel();
            queue_event = Some(receiver);
            sender
        };
        match (self.with(|balancer, now| balancer.enter(request, ticket, now, listen)), queue_event)
        {
            (Selection::Assigned(assignment, reason), _) => {
                Acquire::Assigned(self.slot(assignment), reason)
            }
            (Selection::Wait { ticket, reason, max_wait }, Some(queue_event)) => {
                Acquire::Wait(Waiting {
                    dispatcher: self.clone(),
                    ticket,
                    reason,
                    max_wait,
                    queue_event,
                })
            }
            (Selection::Blocked(trigger), _) => Acquire::Blocked(trigger),
            (Selection::Wait { .. }, None) => {
                unreachable!("the balancer takes a waker from all who wait")
            }
        }
    }

    pub fn affinity_of(&self, prefix_hashes: &PrefixHashes) -> Option<Affinity> {
        prefix_hashes
            .longest_first()
            .next()
            .and_then(|_| self.affinities.lock().find(prefix_hashes))
    }

    pub fn remember(&self, digests: impl IntoIterator<Item = u64>, backend: BackendId) {
        for digest in digests {
            self.affinities.lock().remember(digest, backend);
        }
    }

    /// For each upstream's name, the conversations that it last served.
    pub fn affinities(&self) -> BTreeMap<Arc<str>, Vec<u64>> {
        let of = |view: BackendView| (view.name.clone(), self.backend(&view.name));
        let backends = self.views().into_iter().map(of).collect::<Vec<_>>();
        backends
            .into_iter()
            .map(|(name, backend)| (name, self.affinities.lock().of(backend)))
            .collect()
    }

    pub fn backend(&self, name: &Arc<str>) -> BackendId {
        self.states_since.lock().entry(name.clone()).or_insert_with(wall_clock::now);
        self.balancer.lock().backend(name)
    }

    pub fn state_since(&self, name: &str) -> Timestamp {
        self.states_since.lock().get(name).copied().unwrap_or_default()
    }

    pub fn view(&self, backend: BackendId) -> BackendView {
        self.balancer.lock().view(backend)
    }

    pub fn views(&self) -> Vec<BackendView> {
        self.balancer.lock().views().collect()
    }

    pub fn learn(self: &Arc<Self>, backend: BackendId, event: HealthEvent) {
        self.note_change(
            self.with(|balancer, now| {
                balancer.change(backend, now, |state| state.learn(event, now))
            }),
        );
    }

    /// Notes a request that ended well, with how many tokens of its prompt were computed, and in what time.
    pub fn learn_of_success(
        self: &Arc<Self>,
        backend: BackendId,
        prefill: Option<(u64, Duration)>,
    ) {
        self.with(|balancer, now| {
            balancer.change(backend, now, |backend| {
                backend.learn(HealthEvent::Served, now);
                if let Some((tokens, time)) = prefill {
                    backend.learn_prefill(tokens, time);
                }
            })
        });
    }

    pub fn try_spend_retry_budget(self: &Arc<Self>, backend: BackendId) -> bool {
        let mut is_paid = false;
        self.with(|balancer, now| {
            balancer.change(backend, now, |backend| is_paid = backend.try_spend_retry_budget(now))
        });
        is_paid
    }

    /// `are_outdated` is read under the balancer's lock, so that old settings never follow those of a reload.
    pub fn configure(
        self: &Arc<Self>,
        backend: BackendId,
        settings: BackendSettings,
        are_outdated: &AtomicBool,
    ) {
        self.with(|balancer, now| {
            if !are_outdated.load(Ordering::Relaxed) {
                balancer.change(backend, now, |backend| backend.settings = settings);
            }
        });
    }

    pub fn forget_server(self: &Arc<Self>, backend: BackendId) {
        self.note_change(self.with(|balancer, now| {
            balancer.change(backend, now, |backend| backend.forget_server())
        }));
    }

    pub fn set_drained(self: &Arc<Self>, backend: BackendId, is_drained: bool) {
        self.note_change(self.with(|balancer, now| {
            balancer.change(backend, now, |state| state.is_drained = is_drained)
        }));
    }

    pub fn set_inherited(self: &Arc<Self>, backend: BackendId, requests: u32) {
        self.with(|balancer, now| {
            balancer.change(backend, now, |backend| backend.inherited = requests)
        });
    }

    fn note_change(&self, changed: Option<BackendView>) {
        let Some(BackendView { name, state, cause, .. }) = changed else { return };
        let state = <&str>::from(state);
        match cause {
            Some(cause) => tracing::warn!("upstream '{name}' is {state}: {cause}"),
            None => tracing::info!("upstream '{name}' is {state}"),
        }
        self.states_since.lock().insert(name, wall_clock::now());
    }

    fn slot(self: &Arc<Self>, assignment: Assignment) -> Slot {
        Slot { dispatcher: self.clone(), assignment, is_released: false }
    }

    /// Runs `work` on the balancer. Requests that it wakes are told once the lock is free, since a slot that finds no
    /// taker needs the lock.
    fn with<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Balancer<oneshot::Sender<QueueEvent>>, Instant) -> T,
    ) -> T {
        let mut balancer = self.balancer.lock();
        let result = work(&mut balancer, clock::now());
        let woken = std::mem::take(&mut balancer.woken);
        drop(balancer);
        for (waiter, wake) in woken {
            let _ = waiter.send(match wake {
                Wake::Granted(assignment) => QueueEvent::Granted(self.slot(assignment)),
                Wake::Replan(replan) => {
                    QueueEvent::Replan(Replanning { dispatcher: self.clone(), replan })
                }
                Wake::Evicted => QueueEvent::Evicted,
            });
        }
        result
    }
}

impl Slot {
    /// Only the first call has any effect.
    pub fn release(&mut self) {
        if !std::mem::replace(&mut self.is_released, true) {
            self.dispatcher.with(|balancer, now| balancer.release(&self.assignment, now));
        }
    }

    /// Whether others wait for its upstream.
    pub fn has_waiters(&self) -> bool {
        self.dispatcher.view(self.assignment.backend).queued > 0
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.release();
    }
}

impl Waiting {
    /// `None` if there is none by then.
    pub async fn queue_event(mut self, until: Instant) -> Option<QueueEvent> {
        tokio::time::timeout_at(until.into(), &mut self.queue_event).await.ok()?.ok()
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.dispatcher.balancer.lock().leave(self.ticket);
    }
}

impl Drop for Replanning {
    fn drop(&mut self) {
        self.dispatcher.balancer.lock().end_replan(&self.replan);
    }
}
