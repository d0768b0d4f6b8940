//! Idle connections to one upstream.

use std::collections::VecDeque;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Connection;
use super::tcp::this_thread;

const MAX_IDLE: usize = 1024;

pub(super) struct Pool {
    /// Oldest first. The newest is used next, so that the surplus after a burst ages out.
    idle: Mutex<VecDeque<Idle>>,
    max_age: Duration,
}

struct Idle {
    since: Instant,
    /// Another thread can take it, at the cost of moving its socket.
    affinity: ThreadId,
    connection: Connection,
}

impl Pool {
    pub fn new(max_age: Duration) -> Pool {
        Pool { idle: Mutex::default(), max_age }
    }

    pub fn take(&self) -> Option<Connection> {
        let here = this_thread();
        loop {
            let Idle { since, mut connection, .. } = {
                let mut idle = self.idle.lock();
                let position = idle
                    .iter()
                    .rposition(|idle| idle.affinity == here)
                    .or(idle.len().checked_sub(1))?;
                idle.remove(position)?
            };
            if since.elapsed() < self.max_age && connection.is_idle() {
                return Some(connection);
            }
        }
    }

    pub fn put(&self, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.push_back(Idle { since: Instant::now(), affinity: this_thread(), connection });
        }
    }

    pub fn close_expired(&self) {
        let mut idle = self.idle.lock();
        let count = idle.partition_point(|idle| idle.since.elapsed() >= self.max_age);
        let expired: Vec<_> = idle.drain(..count).collect();
        // Closing sockets takes system calls, which others should not wait behind.
        drop(idle);
        drop(expired);
    }
}
