//! During an upgrade only one process admits requests, so that budgets hold. From the hand-over on, the old
//! one passes what still reaches it to the new one.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::request::Parts;
use hyper_util::rt::TokioIo;
use tacho_core::api::error::ApiError;
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::Body;
use super::gateway::shutting_down;
use super::response::Response;
use crate::net::RequestBody;

#[derive(Default)]
pub struct Handover {
    /// Spares every request a look at `phase`.
    is_underway: AtomicBool,
    phase: watch::Sender<Phase>,
}

#[derive(Default)]
pub enum Phase {
    #[default]
    Serving,
    /// Requests wait to learn whether the new process takes over.
    Paused,
    /// With the socket on which the new process takes requests.
    HandedOver(Arc<PathBuf>),
}

pub(super) struct Successor(Arc<PathBuf>);

impl Handover {
    pub fn is_underway(&self) -> bool {
        self.is_underway.load(Ordering::SeqCst)
    }

    pub fn enter(&self, phase: Phase) {
        let is_underway = !matches!(phase, Phase::Serving);
        self.phase.send_replace(phase);
        self.is_underway.store(is_underway, Ordering::SeqCst);
    }

    pub(super) async fn successor(&self) -> Option<Successor> {
        if !self.is_underway() {
            return None;
        }
        let mut phase = self.phase.subscribe();
        match &*Box::pin(phase.wait_for(|it| !matches!(it, Phase::Paused))).await.ok()? {
            Phase::HandedOver(socket) => Some(Successor(socket.clone())),
            _ => None,
        }
    }
}

impl Successor {
    pub async fn relay(self, mut head: Parts, body: RequestBody) -> Result<Response, ApiError> {
        head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
        head.version = http::Version::HTTP_11;
        for name in [CONTENT_LENGTH, TRANSFER_ENCODING, EXPECT] {
            head.headers.remove(name);
        }
        let relayed = async {
            let socket = TokioIo::new(UnixStream::connect(&*self.0).await?);
            let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
            tokio::spawn(connection);
            anyhow::Ok(sender.send_request(http::Request::from_parts(head, body)).await?)
        };
        let (mut head, body) = relayed.await.map_err(|_| shutting_down())?.into_parts();
        for name in [CONNECTION, TRANSFER_ENCODING] {
            head.headers.remove(name);
        }
        Ok(Response::from_parts(head, Body::relayed(body)))
    }
}
