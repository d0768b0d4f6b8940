//! The thread that runs one step after another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tacho_kernels::{Batch, Error, Run};

use super::{Scheduler, Sequence};
use crate::model::Forward;
use crate::text::GRAMMAR_STACK_BYTES;

/// The thread ends once this is dropped. What is sent to it is bounded by the places that sequences hold.
pub(crate) struct Runner {
    arrivals: Sender<Vec<Sequence>>,
    failure: Arc<OnceLock<EngineFailure>>,
}

/// Why the engine can serve no more.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum EngineFailure {
    /// The device is of no more use to this process.
    Device(String),
    /// A bug has ended the scheduler's thread, or makes every step fail.
    Internal(String),
}

impl EngineFailure {
    pub fn cause(&self) -> &str {
        let (EngineFailure::Device(cause) | EngineFailure::Internal(cause)) = self;
        cause
    }
}

impl Runner {
    pub fn start(mut scheduler: Scheduler, mut model: Box<dyn Forward>) -> std::io::Result<Runner> {
        let (sender, arrivals) = channel();
        let failure = scheduler.failure.clone();
        // The scheduler outlives a panic, so that the failure is known before any request ends by it.
        let run_to_the_end = move || {
            let run = AssertUnwindSafe(|| run(&mut scheduler, &mut *model, &arrivals));
            if catch_unwind(run).is_err() {
                tracing::error!("the engine's scheduler panicked, and it must be restarted");
                scheduler.fail(EngineFailure::Internal("its scheduler panicked".into()));
                scheduler.meters.load(0, 0, 0.0);
            }
        };
        std::thread::Builder::new()
            .name("engine".into())
            .stack_size(GRAMMAR_STACK_BYTES)
            .spawn(run_to_the_end)?;
        Ok(Runner { arrivals: sender, failure })
    }

    pub fn failure(&self) -> Option<&EngineFailure> {
        self.failure.get()
    }

    /// If the thread has gone, their events end at once, which their reader reports.
    pub fn submit(&self, sequences: Vec<Sequence>) {
        let _ = self.arrivals.send(sequences);
    }
}

fn run(scheduler: &mut Scheduler, model: &mut dyn Forward, arrivals: &Receiver<Vec<Sequence>>) {
    let mut patience = Duration::MAX;
    loop {
        match arrivals.recv_timeout(patience) {
            Ok(sequences) => {
                for sequence in [sequences].into_iter().chain(arrivals.try_iter()) {
                    scheduler.add(sequence);
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        patience = match scheduler.step(model, Instant::now()) {
            Ok(()) => Duration::ZERO,
            Err(next) => {
                next.map_or(Duration::MAX, |next| next.saturating_duration_since(Instant::now()))
            }
        };
    }
}

impl Scheduler {
    /// The error is that of [`Scheduler::plan`]. A step that fails ends its own sequences. Once the
    /// device has failed every step does, so those that wait end at once too.
    pub fn step(
        &mut self,
        model: &mut dyn Forward,
        started: Instant,
    ) -> Result<(), Option<Instant>> {
        let batch = self.plan(started)?;
        let compute = || {
            let outputs = model.step(&batch).map_err(|error| match error {
                Error::Device(cause) => self.fail(EngineFailure::Device(cause)).cause().into(),
                error => error.to_string(),
            })?;
            self.complete(outputs, started, Instant::now().max(started));
            Ok::<_, String>(())
        };
        if let Err(cause) = catch_unwind(AssertUnwindSafe(compute))
            .unwrap_or_else(|_| Err("a step panicked".into()))
        {
            tracing::error!("the engine failed: {cause}");
            if self.failure.get().is_none() && !can_step(model) {
                self.fail(EngineFailure::Internal(format!("no step succeeds ({cause})")));
            }
            self.abandon_running(&cause, started);
        }
        Ok(())
    }

    /// The first failure is the one that is kept.
    fn fail(&self, failure: EngineFailure) -> &EngineFailure {
        self.failure.get_or_init(|| failure)
    }
}

/// Tells a broken model from a step that only its own batch made fail. It overwrites a page, so it is
/// only for when every page is about to be forgotten.
fn can_step(model: &mut dyn Forward) -> bool {
    let batch = Batch {
        tokens: vec![0],
        runs: vec![Run { tokens: 1, position: 0, pages: vec![0] }],
        outputs: vec![0],
        samples: Vec::new(),
    };
    catch_unwind(AssertUnwindSafe(|| model.step(&batch).is_ok())).unwrap_or(false)
}
