//! The requests that wait for one backend, taken fairly between tenants.
//!
//! A tenant is charged for the time that its requests hold places, over its weight, and the one charged
//! least goes next. So long requests buy no larger share than short ones. A tenant that has had nothing here
//! comes back no lower than the one that went last, so it cannot save up.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone, Debug)]
pub struct Requester {
    pub tenant: Arc<str>,
    pub weight: u32,
    pub is_batch: bool,
    /// How much of a queue's bound its request takes.
    pub queue_units: u32,
}

/// Within a tenant, the lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    is_batch: bool,
    number: u64,
}

#[derive(Default)]
pub(super) struct Queue {
    shares: HashMap<Arc<str>, Share>,
    /// What the tenant that went last had been charged by then.
    level: f64,
    length: usize,
    queue_units: u64,
}

struct Share {
    weight: f64,
    running: u32,
    charged: f64,
    /// What it was charged when it last had nothing here.
    came_at: f64,
    charged_until: Instant,
    waiting: BTreeSet<Ticket>,
    queue_units: u64,
}

impl Ticket {
    pub(super) fn new(requester: &Requester, number: u64) -> Ticket {
        Ticket { is_batch: requester.is_batch, number }
    }
}

impl Queue {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn add(&mut self, requester: &Requester, ticket: Ticket, now: Instant) {
        self.level_before_waiting(requester, now);
        let share = self.share(requester, now);
        share.waiting.insert(ticket);
        share.queue_units += u64::from(requester.queue_units);
        self.length += 1;
        self.queue_units += u64::from(requester.queue_units);
    }

    pub fn remove(&mut self, requester: &Requester, ticket: Ticket) {
        self.length -= 1;
        self.queue_units -= u64::from(requester.queue_units);
        self.edit(&requester.tenant, |share| {
            share.waiting.remove(&ticket);
            share.queue_units -= u64::from(requester.queue_units);
        });
        if self.length == 0 {
            self.shares.retain(|_, share| !share.is_idle());
        }
    }

    pub fn start(&mut self, requester: &Requester, now: Instant) {
        let share = self.share(requester, now);
        share.running += 1;
        self.level = share.charged.max(self.level);
    }

    pub fn finish(&mut self, tenant: &str, now: Instant) {
        self.edit(tenant, |share| {
            share.charge(now);
            // It may have begun before there was a limit.
            share.running = share.running.saturating_sub(1);
        });
    }

    /// Of equals, the one with the fewest places for its weight, and then the one that came first.
    pub fn next(&self, now: Instant) -> Option<Ticket> {
        let rank = |share: &Share| {
            let places = f64::from(share.running) / share.weight;
            Some((
                (share.charged_at(now), places, share.waiting.first()?.number),
                *share.waiting.first()?,
            ))
        };
        let ranked = self.shares.values().filter(|_| self.length > 0).filter_map(rank);
        ranked
            .reduce(|best, other| if other.0 < best.0 { other } else { best })
            .map(|(_, ticket)| ticket)
    }

    /// The last in line of the tenant that has the most waiting for its weight, so a flood loses its own.
    pub fn surplus(&self, bound: u32) -> Option<Ticket> {
        let rank = |share: &Share| {
            let last = *share.waiting.last()?;
            Some(((share.queue_units as f64 / share.weight, last.number), last))
        };
        let ranked =
            self.shares.values().filter(|_| self.queue_units > bound.into()).filter_map(rank);
        ranked
            .reduce(|most, other| if other.0 > most.0 { other } else { most })
            .map(|(_, ticket)| ticket)
    }

    fn share(&mut self, requester: &Requester, now: Instant) -> &mut Share {
        let level = self.level;
        if !self.shares.contains_key(&requester.tenant) {
            self.shares.retain(|_, share| !share.is_idle() || share.charged > level);
        }
        let share = self.shares.entry(requester.tenant.clone()).or_insert_with(|| Share {
            weight: 1.0,
            running: 0,
            charged: level,
            came_at: level,
            charged_until: now,
            waiting: BTreeSet::new(),
            queue_units: 0,
        });
        share.charge(now);
        share.weight = requester.weight.into();
        share
    }

    /// While a tenant asked for no more than it had, it saved up nothing. And while nobody waited, what
    /// anyone took was at nobody's cost.
    fn level_before_waiting(&mut self, requester: &Requester, now: Instant) {
        if self.length == 0 {
            for share in self.shares.values_mut() {
                share.charge(now);
                self.level = self.level.max(share.charged);
            }
        }
        let is_concerned = |tenant: &Arc<str>| self.length == 0 || *tenant == requester.tenant;
        for (_, share) in self.shares.iter_mut().filter(|(tenant, _)| is_concerned(tenant)) {
            share.charge(now);
            share.charged = share.charged.max(self.level);
            if share.is_idle() || self.length == 0 {
                share.came_at = share.charged;
            }
        }
    }

    fn edit(&mut self, tenant: &str, edit: impl FnOnce(&mut Share)) {
        let Some(share) = self.shares.get_mut(tenant) else { return };
        edit(share);
        if share.is_idle() && self.length == 0 {
            self.shares.remove(tenant);
        } else if share.is_idle() {
            // Half is let off, so that one who asks for little goes before a flood. Were it all, several
            // such could keep the rest waiting for ever.
            share.charged = f64::midpoint(share.came_at, share.charged);
            share.came_at = share.charged;
        }
    }
}

impl Share {
    fn is_idle(&self) -> bool {
        self.running == 0 && self.waiting.is_empty()
    }

    fn charged_at(&self, now: Instant) -> f64 {
        let time = now.saturating_duration_since(self.charged_until).as_secs_f64();
        self.charged + f64::from(self.running) * time / self.weight
    }

    fn charge(&mut self, now: Instant) {
        self.charged = self.charged_at(now);
        self.charged_until = now.max(self.charged_until);
    }
}
