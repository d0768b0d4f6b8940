//! Moves long work on a request's body off the thread that serves streams.

use std::sync::Arc;

use tacho_core::api::error::{ApiError, Code};
use tokio::sync::Semaphore;

/// Scanning this many bytes takes a few milliseconds at worst. Less is not worth another thread.
const MAX_INLINE_BYTES: usize = 1 << 20;

/// A translation costs about as much as this many scans.
const SCANS_PER_TRANSLATION: usize = 8;

/// Work on more than this goes one piece at a time, apart from the rest, so that it never holds up an ordinary prompt.
const HUGE_BYTES: usize = 32 << 20;

pub struct Workers {
    ordinary: Arc<Semaphore>,
    huge: Arc<Semaphore>,
}

/// What is done to a body of so many bytes.
#[derive(Clone, Copy)]
pub enum Work {
    Scan(usize),
    Translation(usize),
    /// Decompressing, or reading a sound. A few bytes can take long.
    Decoding,
}

impl Default for Workers {
    fn default() -> Workers {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Workers { ordinary: Arc::new(Semaphore::new(cores)), huge: Arc::new(Semaphore::new(1)) }
    }
}

impl Workers {
    /// Once `job` has begun, it runs to its end even if the caller stops waiting.
    pub async fn run<T: Send + 'static>(
        &self,
        work: Work,
        job: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let bytes = match work {
            Work::Scan(bytes) => bytes,
            Work::Decoding => MAX_INLINE_BYTES + 1,
            Work::Translation(bytes) => bytes.saturating_mul(SCANS_PER_TRANSLATION),
        };
        if bytes <= MAX_INLINE_BYTES {
            return job();
        }
        let semaphore = if bytes > HUGE_BYTES { &self.huge } else { &self.ordinary };
        let permit = Box::pin(semaphore.clone().acquire_owned()).await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            job()
        });
        task.await
            .map_err(|_| ApiError::new(Code::InternalError, "The request could not be read."))?
    }
}
