//! A connection to a model in this process. It is HTTP over a pipe in memory, so the engine is
//! metered, and cancelled, exactly as any other is.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::DuplexStream;

use super::model::BuiltinModel;
use crate::response;

const PIPE_BYTES: usize = 64 << 10;

/// The connection holds the engine only during a request, so one that is pooled keeps no model in memory.
pub(super) fn connect(model: Arc<BuiltinModel>) -> DuplexStream {
    let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
    let service = service_fn(move |request: http::Request<Incoming>| {
        let model = model.clone();
        async move {
            Ok::<_, Infallible>(match model.engine() {
                Some(engine) => engine.handle(request).await.map(Either::Left),
                None => answer_while_unloaded(&model, request.uri().path())
                    .map(|body| Either::Right(Full::new(body))),
            })
        }
    });
    let mut server = http1::Builder::new();
    tokio::spawn(server.max_buf_size(PIPE_BYTES).serve_connection(TokioIo::new(theirs), service));
    ours
}

/// Health checks and discovery must not load a model. Whatever needs the model itself has waited for its load.
fn answer_while_unloaded(model: &BuiltinModel, path: &str) -> Response<Bytes> {
    let (status, body) = match path {
        "/health" => (StatusCode::OK, json!({"status": "ok"})),
        "/v1/models" => (StatusCode::OK, json!({"object": "list", "data": [model.entry()]})),
        _ => (
            StatusCode::SERVICE_UNAVAILABLE,
            json!({"error": {"message": "The model is not loaded."}}),
        ),
    };
    response::json(status, &body)
}

#[cfg(test)]
mod tests {
    /// The table of dialects cannot import the engine, so it repeats the name.
    #[test]
    fn the_dialect_knows_the_engine_by_its_owner() {
        assert_eq!(tacho_core::api::dialect::BUILTIN.owner, Some(tacho_engine::OWNER));
    }
}
