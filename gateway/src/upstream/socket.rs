//! Opening a socket to an upstream, with or without TLS.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustls::pki_types::ServerName;
use tacho_engine::Engine;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::tcp::Tcp;
use crate::config::Endpoint;
use crate::transport::Stamped;
use crate::trust::{self, SystemRoots};

/// How long one address is given before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

/// Keeps a silent connection, as during a long prefill, known to the NAT gateways on its way.
const KEEP_ALIVE_AFTER: Duration = Duration::from_secs(30);

pub enum Dialler {
    Network { host: String, port: u16, tls: Option<(TlsConnector, ServerName<'static>)> },
    InProcess(Arc<Engine>),
}

impl Dialler {
    /// `protocol` is what TLS offers to speak.
    pub fn to(
        endpoint: &Endpoint,
        ca_file: Option<&Path>,
        protocol: &str,
        roots: &SystemRoots,
    ) -> Result<Dialler, String> {
        let host = endpoint.host().to_owned();
        let secure = || {
            let name = ServerName::try_from(host.clone())
                .map_err(|_| "its host is not a valid name for TLS")?;
            let config = trust::client_config(ca_file, Some(protocol), roots)?;
            Ok::<_, String>((Arc::new(config).into(), name))
        };
        let tls = endpoint.tls.then(secure).transpose()?;
        Ok(Dialler::Network { host, port: endpoint.port, tls })
    }

    pub async fn dial(&self) -> io::Result<Box<dyn Stamped>> {
        let (address, tls) = match self {
            Dialler::Network { host, port, tls } => ((host.as_str(), *port), tls),
            Dialler::InProcess(engine) => {
                return Ok(Box::new(super::builtin::connect(engine.clone())));
            }
        };
        let stream = first_to_accept(tokio::net::lookup_host(address).await?).await?;
        stream.set_nodelay(true)?;
        socket2::SockRef::from(&stream)
            .set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEP_ALIVE_AFTER))?;
        let stream = Tcp::new(stream);
        Ok(match tls {
            Some((connector, name)) => {
                Box::new(Box::pin(connector.connect(name.clone(), stream)).await?)
            }
            None => Box::new(stream),
        })
    }
}

async fn first_to_accept(mut addresses: impl Iterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut trying = FuturesUnordered::new();
    let mut failure = io::Error::other("its host name has no address");
    loop {
        trying.extend(addresses.next().map(TcpStream::connect));
        match tokio::time::timeout(HEAD_START, trying.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_still_trying) => {}
        }
    }
}
