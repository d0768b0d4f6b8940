//! Where a request goes, and when.
//!
//! One [`Board`] has a lane for each upstream: its health, the requests that it is running, and those that
//! wait for it. Nothing here touches a socket or a clock.

mod choice;
mod health;
mod homes;
mod lane;
mod queue;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

pub use self::choice::{Ask, Candidate, Policy, Reason, Trigger};
use self::choice::{Chosen, choose};
pub use self::health::{Evidence, State};
pub use self::homes::{Home, Homes};
use self::lane::Lane;
pub use self::lane::{LaneId, LaneSettings, LaneView};
pub use self::queue::{Customer, Ticket};

/// `W` is how a waiting request is told what has become of it.
pub struct Board<W> {
    lanes: Vec<Lane>,
    waiters: HashMap<Ticket, Waiter<W>>,
    issued: u64,
    /// Those whose wait has ended, until the caller takes them.
    pub woken: Vec<(W, Wake)>,
}

struct Waiter<W> {
    customer: Customer,
    lanes: SmallVec<[LaneId; 4]>,
    waker: W,
}

/// A running request's place in a lane. It must be given back.
#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    pub lane: LaneId,
    pub tenant: Arc<str>,
    /// How many others the lane was running.
    pub in_flight: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Go(Place, Reason),
    /// With `patience`, it waits for its home alone, and should ask again without one after that long.
    Wait {
        ticket: Ticket,
        reason: Reason,
        patience: Option<Duration>,
    },
    Unfit(Trigger),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Wake {
    Granted(Place),
    /// A lane has changed, so it must ask again.
    Replan,
    /// The queue is full.
    Evicted,
}

impl<W> Default for Board<W> {
    fn default() -> Self {
        Board { lanes: Vec::new(), waiters: HashMap::new(), issued: 0, woken: Vec::new() }
    }
}

impl<W> Board<W> {
    /// A name keeps its lane through a reload.
    pub fn lane(&mut self, name: &Arc<str>) -> LaneId {
        LaneId(self.lanes.iter().position(|lane| lane.name == *name).unwrap_or_else(|| {
            self.lanes.push(Lane::new(name.clone()));
            self.lanes.len() - 1
        }))
    }

    pub fn view(&self, lane: LaneId) -> LaneView {
        self.lanes[lane.0].view()
    }

    pub fn views(&self) -> impl Iterator<Item = LaneView> {
        self.lanes.iter().map(Lane::view)
    }

    /// One that has waited before gives its `ticket`, and keeps its place in line.
    pub fn enter(
        &mut self,
        ask: &Ask<'_>,
        ticket: Option<Ticket>,
        now: Instant,
        waker: impl FnOnce() -> W,
    ) -> Verdict {
        match choose(&self.lanes, ask) {
            Chosen::Unfit(trigger) => Verdict::Unfit(trigger),
            Chosen::Free(lane, reason) => {
                Verdict::Go(self.lanes[lane.0].start(lane, ask.customer, now), reason)
            }
            Chosen::Busy { lanes, reason, patience } => {
                self.issued += 1;
                let ticket = ticket.unwrap_or(Ticket::new(ask.customer, self.issued));
                for lane in &lanes {
                    self.lanes[lane.0].queue.add(ask.customer, ticket, now);
                }
                let (customer, waker) = (ask.customer.clone(), waker());
                self.waiters.insert(ticket, Waiter { customer, lanes: lanes.clone(), waker });
                for lane in lanes {
                    while let Some(surplus) = self.lanes[lane.0].surplus() {
                        self.wake(surplus, Wake::Evicted);
                    }
                }
                Verdict::Wait { ticket, reason, patience }
            }
        }
    }

    /// Nothing happens if its wait has already ended.
    pub fn leave(&mut self, ticket: Ticket) -> Option<W> {
        let Waiter { customer, lanes, waker } = self.waiters.remove(&ticket)?;
        lanes.iter().for_each(|lane| self.lanes[lane.0].queue.remove(&customer, ticket));
        Some(waker)
    }

    pub fn release(&mut self, place: &Place, now: Instant) {
        self.lanes[place.lane.0].finish(&place.tenant, now);
        self.fill(place.lane, now);
    }

    /// Changes a lane, and gives its new state if that is another.
    pub fn change(
        &mut self,
        id: LaneId,
        now: Instant,
        change: impl FnOnce(&mut Lane),
    ) -> Option<LaneView> {
        let lane = &mut self.lanes[id.0];
        let before = lane.state();
        change(lane);
        let changed = (lane.state() != before).then(|| lane.view());
        if changed.is_some() {
            let mut tickets = Vec::from_iter(self.waiters.keys().copied());
            tickets.sort_unstable();
            tickets.into_iter().for_each(|ticket| self.wake(ticket, Wake::Replan));
        }
        self.fill(id, now);
        changed
    }

    fn fill(&mut self, id: LaneId, now: Instant) {
        while self.lanes[id.0].has_room()
            && let Some(ticket) = self.lanes[id.0].queue.next(now)
        {
            let place = self.lanes[id.0].start(id, &self.waiters[&ticket].customer, now);
            self.wake(ticket, Wake::Granted(place));
        }
    }

    fn wake(&mut self, ticket: Ticket, wake: Wake) {
        let waker = self.leave(ticket);
        self.woken.extend(waker.map(|waker| (waker, wake)));
    }
}

#[cfg(test)]
mod tests;
