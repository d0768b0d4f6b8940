//! A connection of any kind: TCP, TLS, or a pipe in memory.

use std::time::{Duration, SystemTime};

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio_rustls::{client, server};

pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub type Socket = Box<dyn Transport>;

/// A transport with the kernel's receive timestamps. A serving thread may wait some milliseconds for its core or
/// for its other streams, and the timestamps keep that wait out of what is measured.
pub trait Stamped: Transport {
    /// When the last of the bytes that have been read came, if that is known.
    fn arrival(&self) -> Option<SystemTime>;

    /// How long ago that was, or zero. It is by the wall clock, which may be set at any time.
    fn age_of_input(&self) -> Duration {
        self.arrival().and_then(|arrival| arrival.elapsed().ok()).unwrap_or_default()
    }
}

impl<T: Stamped> Stamped for client::TlsStream<T> {
    fn arrival(&self) -> Option<SystemTime> {
        self.get_ref().0.arrival()
    }
}

impl<T: Stamped> Stamped for server::TlsStream<T> {
    fn arrival(&self) -> Option<SystemTime> {
        self.get_ref().0.arrival()
    }
}

impl Stamped for Box<dyn Stamped> {
    fn arrival(&self) -> Option<SystemTime> {
        (**self).arrival()
    }
}

impl Stamped for DuplexStream {
    fn arrival(&self) -> Option<SystemTime> {
        None
    }
}
