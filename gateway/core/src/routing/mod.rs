//! Where a request goes, and when.
//!
//! One [`Balancer`] has a backend for each upstream: its health, the requests that it is running, and those that
//! wait for it. Nothing here touches a socket or a clock.

mod affinities;
mod backend;
mod choice;
mod health;
mod plan;
mod queue;
pub mod retry;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

pub use self::affinities::{Affinity, AffinityTable};
use self::backend::Backend;
pub use self::backend::{BackendId, BackendSettings, BackendView};
pub use self::choice::{Candidate, Policy, Reason, RouteRequest, Trigger};
use self::choice::{Chosen, choose};
pub use self::health::{HealthEvent, State};
pub use self::plan::{Fallback, ModelTargets, RoutePlan, RoutedModel};
pub use self::queue::{Requester, Ticket};

/// `W` is how a waiting request is told what has become of it.
pub struct Balancer<W> {
    backends: Vec<Backend>,
    waiters: HashMap<Ticket, AdmissionContext<W>>,
    issued: u64,
    /// The requests whose wait has ended, until the caller takes them.
    pub woken: Vec<(W, Wake)>,
}

struct AdmissionContext<W> {
    requester: Requester,
    /// The backends whose queues it is in.
    backends: SmallVec<[BackendId; 4]>,
    /// The backends whose state matters to it.
    candidates: SmallVec<[BackendId; 4]>,
    waker: W,
}

/// Keeps a tenant's shares in the queues that its request has left to plan again. It must be given back.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Replan {
    tenant: Arc<str>,
    backends: SmallVec<[BackendId; 4]>,
}

/// A running request's place in a backend. It must be given back.
#[derive(Debug, PartialEq, Eq)]
pub struct Assignment {
    pub backend: BackendId,
    pub tenant: Arc<str>,
    /// How many others the backend was running.
    pub in_flight: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Selection {
    Assigned(Assignment, Reason),
    /// With `max_wait`, it waits only for the backend that has its conversation, and should ask again without one after that long.
    Wait {
        ticket: Ticket,
        reason: Reason,
        max_wait: Option<Duration>,
    },
    Blocked(Trigger),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Wake {
    Granted(Assignment),
    /// A backend has changed, so it must ask again.
    Replan(Replan),
    /// The queue is full.
    Evicted,
}

impl<W> Default for Balancer<W> {
    fn default() -> Self {
        Balancer { backends: Vec::new(), waiters: HashMap::new(), issued: 0, woken: Vec::new() }
    }
}

impl<W> Balancer<W> {
    /// A name keeps its backend through a reload.
    pub fn backend(&mut self, name: &Arc<str>) -> BackendId {
        BackendId(self.backends.iter().position(|backend| backend.name == *name).unwrap_or_else(
            || {
                self.backends.push(Backend::new(name.clone()));
                self.backends.len() - 1
            },
        ))
    }

    pub fn view(&self, backend: BackendId) -> BackendView {
        self.backends[backend.0].view()
    }

    pub fn views(&self) -> impl Iterator<Item = BackendView> {
        self.backends.iter().map(Backend::view)
    }

    /// Assigns a request to a backend, or queues it. One that has waited before gives its `ticket`, and keeps its
    /// position.
    pub fn enter(
        &mut self,
        request: &RouteRequest<'_>,
        ticket: Option<Ticket>,
        now: Instant,
        waker: impl FnOnce() -> W,
    ) -> Selection {
        match choose(&self.backends, request) {
            Chosen::Blocked(trigger) => Selection::Blocked(trigger),
            Chosen::Free(backend, reason) => Selection::Assigned(
                self.backends[backend.0].start(backend, request.requester, now),
                reason,
            ),
            Chosen::Busy { backends, reason, max_wait } => {
                self.issued += 1;
                let ticket = ticket.unwrap_or(Ticket::new(request.requester, self.issued));
                for backend in &backends {
                    self.backends[backend.0].queue.add(request.requester, ticket, now);
                }
                let requester = request.requester.clone();
                let waker = waker();
                let candidates =
                    request.candidates.iter().map(|candidate| candidate.backend).collect();
                self.waiters.insert(
                    ticket,
                    AdmissionContext { requester, backends: backends.clone(), candidates, waker },
                );
                for backend in backends {
                    while let Some(surplus) = self.backends[backend.0].surplus() {
                        self.wake(surplus, Wake::Evicted);
                    }
                }
                Selection::Wait { ticket, reason, max_wait }
            }
        }
    }

    /// Nothing happens if its wait has already ended.
    pub fn leave(&mut self, ticket: Ticket) -> Option<W> {
        let AdmissionContext { requester, backends, waker, .. } = self.waiters.remove(&ticket)?;
        for backend in backends.iter() {
            self.backends[backend.0].queue.remove(&requester, ticket);
        }
        Some(waker)
    }

    pub fn release(&mut self, assignment: &Assignment, now: Instant) {
        self.backends[assignment.backend.0].finish(&assignment.tenant, now);
        self.fill(assignment.backend, now);
    }

    /// Changes a backend, and gives its new state if that is another.
    pub fn change(
        &mut self,
        id: BackendId,
        now: Instant,
        change: impl FnOnce(&mut Backend),
    ) -> Option<BackendView> {
        let backend = &mut self.backends[id.0];
        let before = backend.state();
        change(backend);
        let changed = (backend.state() != before).then(|| backend.view());
        if changed.is_some() {
            self.replan_waiters_of(id);
        }
        self.fill(id, now);
        changed
    }

    /// Call it once the request has asked again, or has given up.
    pub fn end_replan(&mut self, replan: &Replan) {
        for backend in &replan.backends {
            self.backends[backend.0].queue.end_replan(&replan.tenant);
        }
    }

    fn replan_waiters_of(&mut self, changed: BackendId) {
        let concerned =
            self.waiters.iter().filter(|(_, waiter)| waiter.candidates.contains(&changed));
        let mut tickets = concerned.map(|(ticket, _)| *ticket).collect::<Vec<_>>();
        tickets.sort_unstable();
        for ticket in tickets {
            let AdmissionContext { requester, backends, .. } = &self.waiters[&ticket];
            let replan = Replan { tenant: requester.tenant.clone(), backends: backends.clone() };
            for backend in &replan.backends {
                self.backends[backend.0].queue.begin_replan(&replan.tenant);
            }
            self.wake(ticket, Wake::Replan(replan));
        }
    }

    fn fill(&mut self, id: BackendId, now: Instant) {
        while self.backends[id.0].has_room()
            && let Some(ticket) = self.backends[id.0].queue.next(now)
        {
            let assignment = self.backends[id.0].start(id, &self.waiters[&ticket].requester, now);
            self.wake(ticket, Wake::Granted(assignment));
        }
    }

    fn wake(&mut self, ticket: Ticket, wake: Wake) {
        let waker = self.leave(ticket);
        self.woken.extend(waker.map(|waker| (waker, wake)));
    }
}

#[cfg(test)]
mod tests;
