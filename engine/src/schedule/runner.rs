//! The thread that runs one step after another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use super::{Scheduler, Sequence};
use crate::model::Forward;
use crate::text::GRAMMAR_STACK_BYTES;

/// The thread ends once this is dropped. What is sent to it is bounded by the places that sequences hold.
pub(crate) struct Runner(Sender<Vec<Sequence>>);

impl Runner {
    pub fn start(scheduler: Scheduler, model: Box<dyn Forward>) -> std::io::Result<Runner> {
        let (sender, arrivals) = channel();
        std::thread::Builder::new()
            .name("engine".into())
            .stack_size(GRAMMAR_STACK_BYTES)
            .spawn(move || run(scheduler, model, arrivals))?;
        Ok(Runner(sender))
    }

    /// If the thread has gone, their events end at once, which their reader reports.
    pub fn submit(&self, sequences: Vec<Sequence>) {
        let _ = self.0.send(sequences);
    }
}

fn run(mut scheduler: Scheduler, mut model: Box<dyn Forward>, arrivals: Receiver<Vec<Sequence>>) {
    let mut patience = Duration::MAX;
    loop {
        match arrivals.recv_timeout(patience) {
            Ok(sequences) => {
                [sequences].into_iter().chain(arrivals.try_iter()).for_each(|it| scheduler.add(it))
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        patience = match scheduler.step(&mut *model, Instant::now()) {
            Ok(()) => Duration::ZERO,
            Err(next) => {
                next.map_or(Duration::MAX, |next| next.saturating_duration_since(Instant::now()))
            }
        };
    }
}

impl Scheduler {
    /// The error is that of [`Scheduler::plan`]. A step that fails ends its own sequences, not the engine.
    pub fn step(
        &mut self,
        model: &mut dyn Forward,
        started: Instant,
    ) -> Result<(), Option<Instant>> {
        let batch = self.plan(started)?;
        let compute = || {
            let logits = model.step(&batch).map_err(|error| error.to_string())?;
            self.complete(logits, started, Instant::now().max(started));
            Ok::<_, String>(())
        };
        if let Err(cause) = catch_unwind(AssertUnwindSafe(compute))
            .unwrap_or_else(|_| Err("a step panicked".into()))
        {
            log::error!("the engine failed: {cause}");
            self.abandon_running(&cause, started);
        }
        Ok(())
    }
}
