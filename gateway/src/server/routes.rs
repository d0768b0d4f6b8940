//! The entry of the proxy listener: health checks, the handover during an upgrade, and then `proxy`.

use std::path::Path;
use std::sync::Arc;

use http::Method;
use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tacho_core::api::error::{ApiError, Code};
use tokio::net::UnixStream;

use super::limiters::bare_proxy_app;
use crate::app::{Gateway, shutting_down};
use crate::proxy::{self, Body, ClientRequest, Response};
use crate::{admin, response};

pub(super) async fn serve(gateway: Arc<Gateway>, request: http::Request<Incoming>) -> Response {
    let mut request = ClientRequest::new(request);
    loop {
        if let Some(socket) = gateway.handover.new_process_socket().await {
            return Box::pin(pass_to_new_process(&socket, request)).await;
        }
        if let Some(health) = gateway.health(&request.head.method, request.head.uri.path()) {
            return health.map(Body::from);
        }
        let error = match dispatch(&gateway, &mut request).await {
            Ok(response) => return response,
            Err(error) => error,
        };
        // A handover that began meanwhile stops admission. The request then goes to the new process, or is
        // served here after all if the upgrade is given up.
        let is_for_handover = gateway.handover.is_underway()
            || (error.code == Code::ShuttingDown && !gateway.is_stopped());
        if !is_for_handover || !request.is_replayable() {
            return proxy::refuse(&gateway, request, &error);
        }
    }
}

async fn dispatch(
    gateway: &Arc<Gateway>,
    request: &mut ClientRequest,
) -> Result<Response, ApiError> {
    // A base URL may leave out `/v1`.
    if !matches!(request.head.uri.path(), "/v1/usage" | "/usage") {
        return proxy::serve(gateway, request).await;
    }
    let caller = proxy::authenticate(gateway, Method::GET, request).await?;
    Ok(Box::pin(admin::own_usage(gateway, &caller, &request.head.uri)).await?.map(Body::from))
}

async fn pass_to_new_process(socket: &Path, request: ClientRequest) -> Response {
    let refusal = response::error_for(&request.head, &shutting_down(), "");
    let mut request = request.into_http();
    *request.uri_mut() =
        request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
    *request.version_mut() = http::Version::HTTP_11;
    for name in [CONTENT_LENGTH, TRANSFER_ENCODING, EXPECT] {
        request.headers_mut().remove(name);
    }
    let passed = async {
        let socket = TokioIo::new(UnixStream::connect(socket).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(connection);
        anyhow::Ok(sender.send_request(request).await?)
    };
    let Ok(mut response) = passed.await else {
        return refusal.map(Body::from);
    };
    for name in [CONNECTION, TRANSFER_ENCODING] {
        response.headers_mut().remove(name);
    }
    response.map(Body::relayed)
}

/// Serves a connection from the process that this one replaced, which has applied its own limits to the client.
pub(super) fn serve_old_process(gateway: Arc<Gateway>, stream: UnixStream) {
    let service = TowerToHyperService::new(bare_proxy_app(gateway));
    tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
}
