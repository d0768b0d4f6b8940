//! Listening sockets.
//!
//! They are bound here and handed to pingora, which would retry a taken port and then panic, and
//! which cannot tell the port that the system chose.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{IntoRawFd, RawFd};
use std::time::Duration;

use anyhow::Context;
use pingora_core::server::Fds;
use rustix::process::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use crate::config::{Config, Limits};

/// More threads than this add nothing to a gateway, and it often shares its machine with an engine.
const MAX_DEFAULT_THREADS: usize = 8;

/// File descriptors kept free for the store, pools, the admin listener and connections that are refused.
const SPARE_FILES: u64 = 640;

/// Left alone, the kernel would keep megabytes for each client that does not read.
#[cfg(target_os = "linux")]
const MAX_UNSENT_BYTES: u32 = 256 * 1024;

const BACKLOG: i32 = 65_535;

/// macOS refuses a higher limit even when the hard one is unlimited.
const OPEN_FILES_IF_UNLIMITED: u64 = 10_240;

/// Both addresses, bound but not yet served.
pub struct Listeners {
    pub(super) proxy: Listener,
    pub(super) admin: Listener,
}

/// One address, with a socket for each thread that serves it.
pub(super) struct Listener {
    /// Each socket, with the name under which pingora keeps it: the listener's, the address and a number.
    pub sockets: Vec<(String, RawFd)>,
    pub address: SocketAddr,
}

impl Listeners {
    /// Takes from `inherited` the sockets that are bound as it would bind them, and closes the rest.
    pub fn bind(config: &Config, mut inherited: Fds) -> anyhow::Result<Listeners> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads =
            config.threads.map_or(cores.min(MAX_DEFAULT_THREADS), |threads| threads.get().into());
        let bind =
            |name, address, threads, setting| match Listener::among(&inherited, name, address) {
                Some(listener) => Ok(listener),
                None => Listener::bind(name, address, threads, config.timeouts.client)
                    .with_context(|| {
                        format!(
                            "cannot listen on {address} (choose another address with {setting})"
                        )
                    }),
            };
        let proxy = bind("proxy", config.listen, threads, "--listen")?;
        let admin = bind("admin", config.admin_listen, 1, "--admin-listen")?;
        if proxy.sockets.len() != threads {
            tracing::warn!(
                "`threads` stays at {} until a restart: each has a socket",
                proxy.sockets.len()
            );
        }
        let kept = proxy.sockets.iter().chain(&admin.sockets).map(|(name, _)| name.clone());
        inherited.close_unclaimed(&kept.collect());
        Ok(Listeners { proxy, admin })
    }

    /// The proxy's address and the admin API's, with the ports that the system chose for port 0.
    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        (self.proxy.address, self.admin.address)
    }
}

impl Listener {
    fn among(inherited: &Fds, name: &str, wanted: SocketAddr) -> Option<Listener> {
        let address_in = |socket: &str| {
            let address: SocketAddr =
                socket.strip_prefix(name)?.split(['@', '#']).nth(1)?.parse().ok()?;
            (address.ip() == wanted.ip() && [0, address.port()].contains(&wanted.port()))
                .then_some(address)
        };
        let (names, fds) = inherited.serialize();
        let sockets = names
            .into_iter()
            .zip(fds)
            .filter(|(socket, _)| address_in(socket).is_some())
            .collect::<Vec<_>>();
        Some(Listener { address: address_in(&sockets.first()?.0)?, sockets })
    }

    pub fn bind(
        name: &str,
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
        let named = |(number, socket): (usize, Socket)| {
            (format!("{name}@{address}#{number}"), socket.into_raw_fd())
        };
        Ok(Listener { sockets: sockets.into_iter().enumerate().map(named).collect(), address })
    }
}

/// Accepted sockets inherit this. It frees the reply that such a client would hold for ever.
#[cfg(target_os = "linux")]
fn drop_clients_that_stop_reading(socket: &Socket, after: Duration) {
    let longest = Duration::from_millis(i32::MAX as u64);
    // Some sandboxes lack the option. Streams have a time-out of their own, so it is not essential.
    let _ = socket.set_tcp_user_timeout(Some(after.min(longest)));
    let _ = socket.set_tcp_notsent_lowat(MAX_UNSENT_BYTES);
}

#[cfg(not(target_os = "linux"))]
fn drop_clients_that_stop_reading(_: &Socket, _: Duration) {}

/// No more than leave each one a file for its upstream.
pub(super) fn most_connections(limits: &Limits) -> usize {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (files.saturating_sub(SPARE_FILES) / 2).max(files / 4).min(limits.connections.get().into())
        as usize
}

/// A stream takes two sockets, so the usual soft limit of 1,024 files would allow only 500.
pub(super) fn allow_many_open_files() {
    let mut limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(OPEN_FILES_IF_UNLIMITED);
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted);
        if let Err(error) = setrlimit(Resource::Nofile, limit) {
            tracing::warn!("the limit on open files could not be raised to {wanted}: {error}");
        }
    }
}
