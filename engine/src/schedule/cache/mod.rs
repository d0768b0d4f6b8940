//! What sequences keep on the device, and what of it later ones can reuse.
//!
//! Every sequence has pages for all its tokens. Where layers have a sliding window, it has a second page
//! table, whose pages it frees as the window passes them. Where layers are recurrent, it has a slot for
//! its state. A prefix is a hit only if each of the three can go on from its end.

mod checkpoints;
mod pages;

use std::time::{Duration, Instant};

use tacho_kernels::{PAGE_TOKENS, Run, StateCopy, StateUse, WindowPages};

use self::checkpoints::Checkpoints;
pub(crate) use self::pages::{Digest, extended, scope};
use self::pages::{PageAllocator, Retention};
use crate::model::{Capacity, WindowCapacity};

pub(super) struct Caches {
    pub pages: PageAllocator,
    windows: Option<Windows>,
    states: Option<PageAllocator>,
    most_snapshots: usize,
    /// For the start of the next step. They run in order, so a slot may be given away once its copy is here.
    pub state_copies: Vec<StateCopy>,
    is_on: bool,
}

struct Windows {
    capacity: WindowCapacity,
    allocator: PageAllocator,
    /// The pages that running sequences may reserve. The rest are for a step's new tokens.
    budget: usize,
}

/// What one running sequence holds.
#[derive(Default)]
pub(super) struct Holding {
    pub pages: Vec<u32>,
    window: WindowPages,
    state: Option<u32>,
    /// How many drafts of its last step were right, which its recurrent state has yet to take in.
    pub accepted: usize,
    /// How many of its pages others may use.
    published: usize,
    checkpoints: Checkpoints,
}

impl Caches {
    pub fn new(capacity: Capacity, expiry: Duration) -> Caches {
        let windows = capacity.window.map(|window| Windows {
            capacity: window,
            allocator: PageAllocator::new(window.pages, expiry),
            budget: window.pages - capacity.step_tokens / PAGE_TOKENS,
        });
        Caches {
            pages: PageAllocator::new(capacity.pages, expiry),
            windows,
            states: (capacity.state_slots > 0)
                .then(|| PageAllocator::new(capacity.state_slots, expiry)),
            most_snapshots: capacity.snapshots,
            state_copies: Vec::new(),
            is_on: !expiry.is_zero(),
        }
    }

    /// The prefixes, of these, that a sequence can start after.
    pub fn hit<'a>(&self, prefixes: &'a [Digest]) -> &'a [Digest] {
        let mut hit = 0;
        // The first page from which the windowed layers have every one up to here.
        let mut unbroken_from = 0;
        for (page, prefix) in
            prefixes.iter().enumerate().take_while(|(_, prefix)| self.pages.is_known(prefix))
        {
            let has_window = self.windows.as_ref().is_none_or(|windows| {
                if !windows.allocator.is_known(prefix) {
                    unbroken_from = page + 1;
                }
                unbroken_from <= windows.first_page((page + 1) * PAGE_TOKENS)
            });
            if has_window && self.states.as_ref().is_none_or(|states| states.is_known(prefix)) {
                hit = page + 1;
            }
        }
        &prefixes[..hit]
    }

    /// The window pages that a sequence of so many pages reserves. It gets no credit for those that it
    /// shares, since the other sequence's window may pass them first.
    pub fn window_reservation(&self, pages: usize) -> usize {
        self.windows.as_ref().map_or(0, |windows| windows.capacity.pages_per_sequence().min(pages))
    }

    pub fn window_budget(&self) -> usize {
        self.windows.as_ref().map_or(0, |windows| windows.budget)
    }

    /// Takes the hit among the prefixes, and a slot for a recurrent state, of which one must be available.
    pub fn start(
        &mut self,
        prefixes: &[Digest],
        (prompt, end_tokens): (&[u32], &[u32]),
        now: Instant,
    ) -> Holding {
        let hit = self.hit(prefixes);
        let position = hit.len() * PAGE_TOKENS;
        let mut holding = Holding::default();
        if self.is_on {
            let branch = prefixes.iter().take_while(|prefix| self.pages.is_known(prefix)).count()
                * PAGE_TOKENS;
            holding.checkpoints = Checkpoints::new(prompt, end_tokens, position, branch);
        }
        holding.pages = hit.iter().filter_map(|prefix| self.pages.share(prefix)).collect();
        if let Some(windows) = &mut self.windows {
            let freed = windows.first_page(position);
            let pages =
                hit[freed..].iter().filter_map(|prefix| windows.allocator.share(prefix)).collect();
            holding.window = WindowPages { freed, pages };
        }
        if let Some(states) = &mut self.states {
            // Releasing the snapshot again makes it the last to be evicted.
            let snapshot = hit.last().and_then(|prefix| states.share(prefix));
            states.release(snapshot.into_iter(), Retention::Kept, now);
            let slot = states.take().expect("no more sequences run than there are slots");
            self.state_copies.extend(snapshot.map(|from| StateCopy { from, to: slot }));
            holding.state = Some(slot);
        }
        holding
    }

    /// The position at which a run from this one must end, so that the state there can be kept.
    pub fn next_snapshot(&self, holding: &Holding, position: usize) -> Option<usize> {
        holding.state?;
        holding.checkpoints.after(position).map(|(checkpoint, _)| checkpoint)
    }

    /// Gives the windowed layers pages for the sequence's first `tokens`.
    pub fn extend_window(&mut self, Holding { window, .. }: &mut Holding, tokens: usize) {
        let Some(Windows { allocator, .. }) = &mut self.windows else { return };
        for _ in window.freed + window.pages.len()..tokens.div_ceil(PAGE_TOKENS) {
            window.pages.push(allocator.take().expect("the sequence has reserved it"));
        }
    }

    /// Lets others use the pages that end these prefixes.
    pub fn publish(&mut self, holding: &mut Holding, prefixes: &[Digest]) {
        for (page, prefix) in prefixes.iter().enumerate().skip(holding.published) {
            self.pages.publish(holding.pages[page], *prefix);
            if let (Some(windows), Some(own)) =
                (&mut self.windows, page.checked_sub(holding.window.freed))
            {
                windows.allocator.publish(holding.window.pages[own], *prefix);
            }
            holding.published = page + 1;
        }
    }

    /// After a step has taken a sequence from position `from` to `to`: keeps its state if that is a
    /// checkpoint, and frees the pages that its window has passed. `prefixes` end within `to`.
    pub fn advance(
        &mut self,
        holding: &mut Holding,
        (from, to): (usize, usize),
        prefixes: &[Digest],
        now: Instant,
    ) {
        self.publish(holding, prefixes);
        if let (Some(states), Some(own), Some(prefix)) =
            (&mut self.states, holding.state, prefixes.last())
            && let Some((_, retention)) =
                holding.checkpoints.after(from).filter(|(position, _)| *position == to)
            && !states.is_known(prefix)
            && let Some(slot) = states.take_within(self.most_snapshots)
        {
            self.state_copies.push(StateCopy { from: own, to: slot });
            states.publish(slot, *prefix);
            states.release([slot].into_iter(), retention, now);
        }
        if let Some(windows) = &mut self.windows {
            let passed = holding.window.freed..windows.first_page(to);
            holding.window.freed = passed.end;
            for (number, page) in passed.clone().zip(holding.window.pages.drain(..passed.len())) {
                let retention = holding.checkpoints.retention(number, windows.capacity.tokens);
                windows.allocator.release([page].into_iter(), retention, now);
            }
        }
    }

    pub fn release(&mut self, Holding { pages, window, state, .. }: Holding, now: Instant) {
        self.pages.release(pages.into_iter(), Retention::Kept, now);
        if let Some(windows) = &mut self.windows {
            windows.allocator.release(window.pages.into_iter(), Retention::Kept, now);
        }
        if let Some(states) = &mut self.states {
            states.release(state.into_iter(), Retention::Kept, now);
        }
    }

    /// Tells when the next prefix will expire.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.allocators().filter_map(|allocator| allocator.expire(now)).min()
    }

    pub fn forget_all(&mut self) {
        self.state_copies.clear();
        for allocator in self.allocators() {
            allocator.forget_all();
        }
    }

    pub fn allocators(&mut self) -> impl Iterator<Item = &mut PageAllocator> {
        let windows = self.windows.as_mut().map(|windows| &mut windows.allocator);
        [&mut self.pages].into_iter().chain(windows).chain(&mut self.states)
    }
}

impl Windows {
    /// The first page that the token at this position reads.
    fn first_page(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.capacity.tokens) / PAGE_TOKENS
    }
}

impl Holding {
    /// `tokens` from `position` on, of which the last are `drafts`.
    pub fn run(&self, position: usize, tokens: usize, drafts: usize) -> Run {
        Run {
            tokens,
            position,
            pages: self.pages.clone(),
            window: self.window.clone(),
            state: StateUse { slot: self.state.unwrap_or(0), accepted: self.accepted, drafts },
            second_segment: None,
        }
    }
}
