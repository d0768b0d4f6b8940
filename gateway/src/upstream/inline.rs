//! Polls futures that wake each other within one task, without a trip through the scheduler.
//!
//! hyper's connection and the body that it feeds wake each other on every event, which would send
//! their task to the back of the queue twice.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

const PARKED: u8 = 0;
const POLLING: u8 = 1;
const WOKEN_WHILE_POLLING: u8 = 2;

pub(super) struct Inline {
    shared: Arc<Shared>,
    waker: Waker,
}

#[derive(Default)]
struct Shared {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Inline {
    pub fn new() -> Inline {
        let shared = Arc::<Shared>::default();
        Inline { waker: shared.clone().into(), shared }
    }

    /// Calls `poll` until it is ready, or is pending without having woken itself.
    pub fn poll<T>(
        &self,
        task: &Waker,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let state = &self.shared.state;
        self.shared.task.register(task);
        loop {
            state.store(POLLING, Ordering::SeqCst);
            let polled = poll(&mut Context::from_waker(&self.waker));
            if state.swap(PARKED, Ordering::SeqCst) == POLLING || polled.is_ready() {
                return polled;
            }
        }
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.compare_exchange(
            POLLING,
            WOKEN_WHILE_POLLING,
            Ordering::SeqCst,
            Ordering::SeqCst,
        ) == Err(PARKED)
        {
            self.task.wake();
        }
    }
}
