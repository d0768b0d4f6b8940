//! A connection to an engine in this process. It is HTTP over a pipe in memory, so the engine is
//! metered, and cancelled, exactly as any other is.

use std::convert::Infallible;
use std::sync::Arc;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tacho_engine::Engine;
use tokio::io::DuplexStream;

const PIPE_BYTES: usize = 64 << 10;

pub(super) fn connect(engine: Arc<Engine>) -> DuplexStream {
    let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
    let service = service_fn(move |request| {
        let answer = engine.clone().handle(request);
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut server = http1::Builder::new();
    tokio::spawn(server.max_buf_size(PIPE_BYTES).serve_connection(TokioIo::new(theirs), service));
    ours
}

#[cfg(test)]
mod tests {
    /// The table of dialects cannot import the engine, so it repeats the name.
    #[test]
    fn the_dialect_knows_the_engine_by_its_owner() {
        assert_eq!(tacho_core::api::dialect::BUILTIN.owner, Some(tacho_engine::OWNER));
    }
}
