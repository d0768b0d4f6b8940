//! The one board that all requests share, and the waiting that its pure arithmetic leaves out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::protocol::conversation::Marks;
use crate::routing::{
    Ask, Board, Evidence, Home, Homes, LaneId, LaneSettings, LaneView, Place, Reason, Ticket,
    Trigger, Verdict, Wake,
};

/// It outlives reloads.
#[derive(Default)]
pub struct Dispatcher {
    board: Mutex<Board<oneshot::Sender<News>>>,
    homes: Mutex<Homes>,
}

/// A request's place at an upstream. Dropping it gives the place to the next.
pub struct Slot {
    dispatcher: Arc<Dispatcher>,
    pub place: Place,
}

pub enum Entry {
    Go(Slot, Reason),
    Wait(Waiting),
    Unfit(Trigger),
}

/// Dropping it leaves the queue.
pub struct Waiting {
    dispatcher: Arc<Dispatcher>,
    pub ticket: Ticket,
    pub reason: Reason,
    /// How long to wait for its home, if that is all it waits for.
    pub patience: Option<Duration>,
    news: oneshot::Receiver<News>,
}

pub enum News {
    Granted(Slot),
    Replan,
    Evicted,
}

impl Dispatcher {
    pub fn enter(self: &Arc<Self>, ask: &Ask<'_>, ticket: Option<Ticket>) -> Entry {
        let mut news = None;
        let listen = || {
            let (sender, receiver) = oneshot::channel();
            news = Some(receiver);
            sender
        };
        match (self.with(|board, now| board.enter(ask, ticket, now, listen)), news) {
            (Verdict::Go(place, reason), _) => Entry::Go(self.slot(place), reason),
            (Verdict::Wait { ticket, reason, patience }, Some(news)) => {
                Entry::Wait(Waiting { dispatcher: self.clone(), ticket, reason, patience, news })
            }
            (Verdict::Unfit(trigger), _) => Entry::Unfit(trigger),
            (Verdict::Wait { .. }, None) => {
                unreachable!("the board takes a waker from all who wait")
            }
        }
    }

    pub fn home_of(&self, marks: &Marks) -> Option<Home> {
        marks.longest_first().next().and_then(|_| self.homes.lock().find(marks))
    }

    pub fn remember(&self, digests: impl IntoIterator<Item = u64>, lane: LaneId) {
        digests.into_iter().for_each(|digest| self.homes.lock().remember(digest, lane));
    }

    /// For each upstream's name, the conversations that are at home there.
    pub fn homes(&self) -> BTreeMap<Arc<str>, Vec<u64>> {
        let of = |view: LaneView| (view.name.clone(), self.lane(&view.name));
        let lanes = Vec::from_iter(self.views().into_iter().map(of));
        lanes.into_iter().map(|(name, lane)| (name, self.homes.lock().of(lane))).collect()
    }

    pub fn lane(&self, name: &Arc<str>) -> LaneId {
        self.board.lock().lane(name)
    }

    pub fn view(&self, lane: LaneId) -> LaneView {
        self.board.lock().view(lane)
    }

    pub fn views(&self) -> Vec<LaneView> {
        self.board.lock().views().collect()
    }

    pub fn learn(self: &Arc<Self>, lane: LaneId, evidence: Evidence) {
        log_change(self.with(|board, now| board.change(lane, now, |it| it.learn(evidence, now))));
    }

    /// Of a request that ended well: how many tokens of its prompt were computed, and in what time.
    pub fn learn_of_success(self: &Arc<Self>, lane: LaneId, prefill: Option<(u64, Duration)>) {
        self.with(|board, now| {
            board.change(lane, now, |lane| {
                lane.learn(Evidence::Served, now);
                prefill.inspect(|&(tokens, time)| lane.learn_prefill(tokens, time));
            })
        });
    }

    pub fn pay_for_retry(self: &Arc<Self>, lane: LaneId) -> bool {
        let mut is_paid = false;
        self.with(|board, now| board.change(lane, now, |lane| is_paid = lane.pay_for_retry(now)));
        is_paid
    }

    pub fn configure(self: &Arc<Self>, lane: LaneId, settings: LaneSettings) {
        self.with(|board, now| board.change(lane, now, |lane| lane.settings = settings));
    }

    pub fn set_drained(self: &Arc<Self>, lane: LaneId, is_drained: bool) {
        log_change(
            self.with(|board, now| board.change(lane, now, |it| it.is_drained = is_drained)),
        );
    }

    pub fn set_inherited(self: &Arc<Self>, lane: LaneId, requests: u32) {
        self.with(|board, now| board.change(lane, now, |lane| lane.inherited = requests));
    }

    fn slot(self: &Arc<Self>, place: Place) -> Slot {
        Slot { dispatcher: self.clone(), place }
    }

    /// Those who are woken are told once the lock is free, since a slot that finds no taker needs it.
    fn with<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Board<oneshot::Sender<News>>, Instant) -> T,
    ) -> T {
        let mut board = self.board.lock();
        let (result, woken) = (work(&mut board, Instant::now()), std::mem::take(&mut board.woken));
        drop(board);
        for (waiter, wake) in woken {
            let _ = waiter.send(match wake {
                Wake::Granted(place) => News::Granted(self.slot(place)),
                Wake::Replan => News::Replan,
                Wake::Evicted => News::Evicted,
            });
        }
        result
    }
}

impl Slot {
    /// Whether others wait for its upstream.
    pub fn is_wanted(&self) -> bool {
        self.dispatcher.view(self.place.lane).queued > 0
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.dispatcher.with(|board, now| board.release(&self.place, now));
    }
}

impl Waiting {
    /// `None` if there is none by then.
    pub async fn news(mut self, until: Instant) -> Option<News> {
        tokio::time::timeout_at(until.into(), &mut self.news).await.ok()?.ok()
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.dispatcher.board.lock().leave(self.ticket);
    }
}

fn log_change(changed: Option<LaneView>) {
    let Some(LaneView { name, state, cause, .. }) = changed else { return };
    let level = if cause.is_some() { log::Level::Warn } else { log::Level::Info };
    let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
    log::log!(level, "upstream '{name}' is {}{cause}", <&str>::from(state));
}
