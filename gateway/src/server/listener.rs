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

/// One address, with a socket for each thread that serves it.
pub(super) struct Listener {
    pub sockets: Vec<Socket>,
    pub address: SocketAddr,
}

impl Listener {
    pub fn bind(
        address: SocketAddr,
        threads: usize,
        client_timeout: Duration,
    ) -> io::Result<Listener> {
        let open = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.set_nonblocking(true)?;
            drop_clients_that_stop_reading(&socket, client_timeout);
            io::Result::Ok(socket)
        };
        // Bound before it is made shareable, so that a port which another process has is an error.
        let first = open()?;
        first.bind(&address.into())?;
        let address = first.local_addr()?.as_socket().unwrap_or(address);
        let may_share =
            cfg!(target_os = "linux") && threads > 1 && first.set_reuse_port(true).is_ok();
        first.listen(BACKLOG)?;

        // Linux spreads connections evenly over sockets that share a port. Elsewhere, threads take
        // turns on one socket.
        let sharing = || {
            let socket = open()?;
            socket.set_reuse_port(true)?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            io::Result::Ok(socket)
        };
        let another =
            |_| may_share.then(sharing).and_then(Result::ok).map_or_else(|| first.try_clone(), Ok);
        let mut sockets = (1..threads).map(another).collect::<io::Result<Vec<_>>>()?;
        sockets.push(first);
        Ok(Listener { sockets, address })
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
