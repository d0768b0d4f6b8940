//! The open connections to one server.

use std::collections::VecDeque;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Connection;
use super::tcp::this_thread;
use crate::clock;

const MAX_CONNECTIONS: usize = 1024;

pub(super) struct Pool {
    /// HTTP/1.1 connections, oldest first. The newest is used next, so that the surplus after a burst ages out.
    idle: Mutex<VecDeque<Entry>>,
    /// HTTP/2 connections, whether or not requests are using them.
    shared: Mutex<Vec<Entry>>,
    max_idle: Duration,
}

struct Entry {
    last_used: Instant,
    /// Another thread can take an HTTP/1.1 connection, at the cost of moving its socket.
    thread: ThreadId,
    connection: Connection,
}

impl Pool {
    pub fn new(max_idle: Duration) -> Pool {
        Pool { idle: Mutex::default(), shared: Mutex::default(), max_idle }
    }

    pub fn take(&self) -> Option<Connection> {
        self.take_idle().or_else(|| self.take_shared())
    }

    fn take_idle(&self) -> Option<Connection> {
        let thread = this_thread();
        loop {
            let mut entry = {
                let mut idle = self.idle.lock();
                let on_this_thread = idle.iter().rposition(|entry| entry.thread == thread);
                let position = on_this_thread.or(idle.len().checked_sub(1))?;
                idle.remove(position)?
            };
            if !self.has_expired(&entry) && entry.connection.is_ready() {
                return Some(entry.connection.reused());
            }
        }
    }

    fn take_shared(&self) -> Option<Connection> {
        let thread = this_thread();
        for entry in self.shared.lock().iter_mut().filter(|entry| entry.thread == thread) {
            if !self.has_expired(entry) && entry.connection.is_ready() {
                entry.last_used = clock::now();
                return entry.connection.share();
            }
        }
        None
    }

    /// Keeps an HTTP/1.1 connection that has finished a request, or a handle on a new HTTP/2 connection.
    pub fn put(&self, connection: Connection) {
        let entry = Entry { last_used: clock::now(), thread: this_thread(), connection };
        if entry.connection.is_http2() {
            let mut shared = self.shared.lock();
            shared.retain(|entry| !self.has_expired(entry));
            if shared.len() < MAX_CONNECTIONS {
                shared.push(entry);
            }
        } else {
            let mut idle = self.idle.lock();
            if idle.len() < MAX_CONNECTIONS {
                idle.push_back(entry);
            }
        }
    }

    pub fn close_expired(&self) {
        self.shared.lock().retain_mut(|entry| {
            if entry.connection.other_streams() > 0 {
                entry.last_used = clock::now();
            }
            !self.has_expired(entry)
        });
        let mut idle = self.idle.lock();
        let count = idle.partition_point(|entry| self.has_expired(entry));
        let expired: Vec<_> = idle.drain(..count).collect();
        // Closing sockets takes system calls, which others should not wait behind.
        drop(idle);
        drop(expired);
    }

    fn has_expired(&self, entry: &Entry) -> bool {
        entry.connection.other_streams() == 0 && clock::since(entry.last_used) >= self.max_idle
    }
}
