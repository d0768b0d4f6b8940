//! Listening sockets.
//!
//! They are bound here and handed to pingora, which would retry a taken port and then panic, and
//! which cannot tell the port that the system chose.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

const BACKLOG: i32 = 65_535;

/// macOS refuses a higher limit even when the hard one is unlimited.
const OPEN_FILES_IF_UNLIMITED: u64 = 10_240;

pub(super) struct Listener {
    pub socket: Socket,
    pub address: SocketAddr,
}

impl Listener {
    pub fn bind(address: SocketAddr, client_timeout: Duration) -> io::Result<Listener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        drop_clients_that_stop_reading(&socket, client_timeout);
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let address = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(Listener { socket, address })
    }
}

/// Accepted sockets inherit this. It frees the reply that such a client would hold for ever.
#[cfg(target_os = "linux")]
fn drop_clients_that_stop_reading(socket: &Socket, after: Duration) {
    let longest = Duration::from_millis(i32::MAX as u64);
    // Some sandboxes lack the option. Streams have a time-out of their own, so it is not essential.
    let _ = socket.set_tcp_user_timeout(Some(after.min(longest)));
}

#[cfg(not(target_os = "linux"))]
fn drop_clients_that_stop_reading(_: &Socket, _: Duration) {}

/// A stream takes two sockets, so the usual soft limit of 1,024 files would allow only 500.
pub(super) fn allow_many_open_files() {
    let mut limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(OPEN_FILES_IF_UNLIMITED);
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted);
        if let Err(error) = setrlimit(Resource::Nofile, limit) {
            log::warn!("the limit on open files could not be raised to {wanted}: {error}");
        }
    }
}
