//! Idle connections to one upstream.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Connection;

const MAX_IDLE: usize = 1024;

pub(super) struct Pool {
    /// Oldest first. The newest is used next, so that the surplus after a burst ages out.
    idle: Mutex<VecDeque<(Instant, Connection)>>,
    max_age: Duration,
}

impl Pool {
    pub fn new(max_age: Duration) -> Pool {
        Pool { idle: Mutex::default(), max_age }
    }

    pub fn take(&self) -> Option<Connection> {
        loop {
            let (since, mut connection) = self.idle.lock().pop_back()?;
            if since.elapsed() < self.max_age && connection.is_idle() {
                return Some(connection);
            }
        }
    }

    pub fn put(&self, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.push_back((Instant::now(), connection));
        }
    }

    pub fn close_expired(&self) {
        let mut idle = self.idle.lock();
        let count = idle.partition_point(|(since, _)| since.elapsed() >= self.max_age);
        let expired: Vec<_> = idle.drain(..count).collect();
        // Closing sockets takes system calls, which others should not wait behind.
        drop(idle);
        drop(expired);
    }
}
