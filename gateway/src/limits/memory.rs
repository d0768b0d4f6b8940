//! The one cap that all bodies held in memory share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use tacho_core::api::error::{ApiError, Code};

pub struct Memory {
    used: AtomicUsize,
    limit: AtomicUsize,
}

/// A share of the cap, given back when dropped.
pub struct Reservation {
    memory: Arc<Memory>,
    bytes: usize,
}

struct Counted<T> {
    contents: T,
    _reservation: Reservation,
}

impl Memory {
    pub fn new(limit: usize) -> Arc<Memory> {
        Arc::new(Memory { used: AtomicUsize::new(0), limit: limit.into() })
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Ordering::Relaxed)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Ordering::Relaxed);
    }

    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { memory: self.clone(), bytes: 0 }
    }
}

impl Reservation {
    pub fn resize(&mut self, bytes: usize) -> Result<(), ApiError> {
        if bytes == self.bytes {
            return Ok(());
        }
        let used = &self.memory.used;
        let limit = &self.memory.limit.load(Ordering::Relaxed);
        let resized = |used: usize| {
            Some(used - self.bytes + bytes).filter(|total| total <= limit || bytes < self.bytes)
        };
        used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, resized).map_err(|_| {
            let message = "The gateway holds as many bodies as its memory limit (limits.bodies_in_memory) allows.";
            ApiError::new(Code::Overloaded, message)
        })?;
        self.bytes = bytes;
        Ok(())
    }

    /// Counts bytes that are already in memory, even past the limit. Other reservations then fail to grow.
    pub fn grow_to(&mut self, bytes: usize) {
        let more = bytes.saturating_sub(self.bytes);
        self.memory.used.fetch_add(more, Ordering::Relaxed);
        self.bytes += more;
    }

    /// Moves its share to a reservation of its own.
    pub fn take(&mut self) -> Reservation {
        std::mem::replace(self, self.memory.reservation())
    }

    /// `contents` as bytes that hold this reservation until the last slice of them is dropped.
    pub fn attach(self, contents: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        Bytes::from_owner(Counted { contents, _reservation: self })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.memory.used.fetch_sub(self.bytes, Ordering::Relaxed);
        }
    }
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Counted<T> {
    fn as_ref(&self) -> &[u8] {
        self.contents.as_ref()
    }
}
