//! Threads that share the tasks of one operation after another, hundreds of times for each token.
//!
//! An operation waits for its tasks, not for its threads. A thread that is asleep, or that has had
//! to give its core to the gateway, holds nobody up: the others take its share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Long enough to last from one token to the next, and short enough to leave an idle machine idle.
const SPIN: Duration = Duration::from_micros(300);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

pub(super) struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

struct Shared {
    /// For each thread, its next task in the low half and the end of its share in the high half.
    /// A share is consecutive, so that a thread reads memory in one stream.
    shares: Vec<CachePadded<AtomicU64>>,
    work: CachePadded<AtomicPtr<Work<'static>>>,
    unfinished: CachePadded<AtomicUsize>,
    sleepers: AtomicUsize,
    has_panicked: AtomicBool,
    is_closed: AtomicBool,
}

/// Keeps a value out of its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

impl Pool {
    /// The caller of [`Pool::run`] is one of the threads.
    pub fn new(threads: usize) -> std::io::Result<Pool> {
        let shared = Arc::new(Shared {
            shares: (0..threads.max(1)).map(|_| CachePadded::default()).collect(),
            work: CachePadded::default(),
            unfinished: CachePadded::default(),
            sleepers: AtomicUsize::new(0),
            has_panicked: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        });
        let mut pool = Pool { shared, helpers: Vec::new() };
        for number in 1..threads {
            let shared = pool.shared.clone();
            let thread = std::thread::Builder::new();
            pool.helpers
                .push(thread.name(format!("kernels-{number}")).spawn(move || shared.help(number))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `work` once with each number below `tasks`.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(work);
        }
        assert!(u32::try_from(tasks).is_ok());
        let (shared, work): (_, Work<'_>) = (&*self.shared, &work);
        shared.work.0.store(std::ptr::from_ref(&work).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        for (number, share) in shared.shares.iter().enumerate().rev() {
            let [start, end] =
                [number, number + 1].map(|thread| (tasks * thread).div_ceil(self.threads()) as u64);
            share.0.store(end << 32 | start, SeqCst);
        }
        if shared.sleepers.load(SeqCst) > 0 {
            for helper in self.helpers.iter() {
                helper.thread().unpark();
            }
        }
        shared.take_tasks(0);
        let is_done = || shared.unfinished.0.load(Acquire) == 0;
        while !spin_until(is_done, Duration::from_micros(50)) {
            std::thread::yield_now();
        }
        assert!(!shared.has_panicked.swap(false, Relaxed), "a kernel panicked");
    }
}

impl Shared {
    fn help(&self, own: usize) {
        let has_tasks = || self.shares.iter().any(|share| !is_empty(share.0.load(SeqCst)));
        while !self.is_closed.load(SeqCst) {
            if spin_until(has_tasks, SPIN) {
                self.take_tasks(own);
                continue;
            }
            self.sleepers.fetch_add(1, SeqCst);
            if !has_tasks() {
                std::thread::park();
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
    }

    fn take_tasks(&self, own: usize) {
        let mut done = 0;
        for CachePadded(share) in self.shares[own..].iter().chain(&self.shares[..own]) {
            while let Ok(taken) =
                share.fetch_update(AcqRel, Relaxed, |range| (!is_empty(range)).then_some(range + 1))
            {
                // SAFETY: `run` set the pointer before it dealt this task, and neither returns nor
                // sets it again until the task has been reported below.
                let work = unsafe { *self.work.0.load(Relaxed) };
                if catch_unwind(AssertUnwindSafe(|| work(taken as u32 as usize))).is_err() {
                    self.has_panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.unfinished.0.fetch_sub(done, Release);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

fn is_empty(share: u64) -> bool {
    share as u32 >= (share >> 32) as u32
}

fn spin_until(is_so: impl Fn() -> bool, timeout: Duration) -> bool {
    let mut since = None;
    loop {
        for _ in 0..64 {
            if is_so() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > timeout {
            return false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_helpers_spin_sleep_or_panic() {
        let mut pool = Pool::new(3).unwrap();
        for round in 0..3_000 {
            let counts = (0..round % 11).map(|_| AtomicUsize::new(0)).collect::<Vec<_>>();
            pool.run(counts.len(), |task| _ = counts[task].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            if round % 1_000 == 0 {
                assert!(
                    catch_unwind(AssertUnwindSafe(|| pool.run(4, |task| assert_ne!(task, 3))))
                        .is_err()
                );
                std::thread::sleep(SPIN * 3);
            }
        }
    }
}
