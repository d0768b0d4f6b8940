//! The thread that runs one step after another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tacho_kernels::Error;

use super::{Scheduler, Sequence};
use crate::model::Forward;
use crate::text::GRAMMAR_STACK_BYTES;

/// The thread ends once this is dropped. What is sent to it is bounded by the places that sequences hold.
pub(crate) struct Runner {
    arrivals: Sender<Vec<Sequence>>,
    device_failure: Arc<OnceLock<String>>,
}

impl Runner {
    pub fn start(scheduler: Scheduler, model: Box<dyn Forward>) -> std::io::Result<Runner> {
        let (sender, arrivals) = channel();
        let device_failure = scheduler.device_failure.clone();
        std::thread::Builder::new()
            .name("engine".into())
            .stack_size(GRAMMAR_STACK_BYTES)
            .spawn(move || run(scheduler, model, arrivals))?;
        Ok(Runner { arrivals: sender, device_failure })
    }

    pub fn device_failure(&self) -> Option<&str> {
        self.device_failure.get().map(String::as_str)
    }

    /// If the thread has gone, their events end at once, which their reader reports.
    pub fn submit(&self, sequences: Vec<Sequence>) {
        let _ = self.arrivals.send(sequences);
    }
}

fn run(mut scheduler: Scheduler, mut model: Box<dyn Forward>, arrivals: Receiver<Vec<Sequence>>) {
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
        patience = match scheduler.step(&mut *model, Instant::now()) {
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
                Error::Device(cause) => self.device_failure.get_or_init(|| cause).clone(),
                error => error.to_string(),
            })?;
            self.complete(outputs, started, Instant::now().max(started));
            Ok::<_, String>(())
        };
        if let Err(cause) = catch_unwind(AssertUnwindSafe(compute))
            .unwrap_or_else(|_| Err("a step panicked".into()))
        {
            tracing::error!("the engine failed: {cause}");
            self.abandon_running(&cause, started);
        }
        Ok(())
    }
}
