//! The story of a request: authenticate, inspect, admit, route, relay, settle.

mod attribution;
mod downstream;
mod exchange;
mod gateway;
mod guard;
mod intake;
mod link;
mod lookups;
mod memory;
mod relay;
pub mod response;
mod trouble;
mod watch;

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use http::Method;
use http::request::Parts;
use hyper::body::Incoming;

use self::attribution::Attribution;
use self::exchange::{Exchange, Opening};
pub use self::gateway::Gateway;
use self::intake::Intake;
use self::lookups::Lookup;
use self::response::{Body, Response};
use crate::meter::id::RequestId;
use crate::meter::time::Timestamp;
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::headers::presented_key;
use crate::protocol::request::Request;
use crate::protocol::route::Route;
use crate::store::Key;
use crate::telemetry::Refusal;

/// Answers one request to the proxy listener.
pub async fn serve(gateway: Arc<Gateway>, request: http::Request<Incoming>) -> Response {
    let (head, body) = request.into_parts();
    let mut intake = Intake::new(body, &head.headers);
    if let Some(health) = gateway.health(&head.method, head.uri.path()) {
        return health.map(Body::from);
    }
    let key =
        presented_key(&head.headers).and_then(|key| gateway.store.directory.authenticate(key));
    let route = Route::from_path(head.uri.path());
    let answer = match (route, Lookup::from_path(head.uri.path())) {
        (Some(route), _) => forward(&gateway, route, key.as_ref(), head, &mut intake).await,
        (None, Some(lookup)) => {
            let asked =
                async { lookup.answer(&gateway, permit(&head, &Method::GET, key.as_ref())?).await };
            Box::pin(asked).await
        }
        (None, None) => Err(response::no_such_route(&head.method, head.uri.path())),
    };
    answer.unwrap_or_else(|error| {
        intake.discard_rest();
        let id = RequestId::new(SystemTime::now().into(), rand::random());
        gateway.telemetry.refuse(&Refusal {
            id,
            route: route.map(Route::path),
            key: key.as_deref(),
            error: &error,
        });
        let mut response = response::error(&error).map(Body::from);
        response::identify(response.headers_mut(), id);
        response
    })
}

/// An error from here is a refusal, and has no receipt. Once the exchange is open, it has one.
async fn forward(
    gateway: &Arc<Gateway>,
    route: Route,
    key: Option<&Arc<Key>>,
    head: Parts,
    intake: &mut Intake,
) -> Result<Response, ApiError> {
    let key = permit(&head, &Method::POST, key)?.clone();
    let body = intake.read(gateway).await?;
    let (started, started_at) = (Instant::now(), Timestamp::from(SystemTime::now()));

    let mut request = Box::new(Request::inspect(route, body, gateway.limits.json_depth)?);
    let model = gateway.catalog.find(&request.model).await?;
    gateway.admit()?;

    let attribution = Attribution::read(&head.headers, request.user.take(), &gateway.attribution);
    let opening = Opening { started, started_at, key, model, attribution };
    let (exchange, reply) = Exchange::open(gateway.clone(), opening, &request)?;
    // A task of its own reads the upstream on time whatever the client does, and always settles.
    tokio::spawn(exchange.run(request, head.headers));
    Ok(reply.await)
}

fn permit<'a>(
    head: &Parts,
    method: &Method,
    key: Option<&'a Arc<Key>>,
) -> Result<&'a Arc<Key>, ApiError> {
    if head.method != method {
        return Err(ApiError::new(
            Code::MethodNotAllowed,
            format!("This route takes {method} only."),
        ));
    }
    key.ok_or_else(|| {
        let message = match presented_key(&head.headers) {
            Some(_) => "The API key is not valid.",
            None => "No API key was given. Send it as 'Authorization: Bearer KEY', 'x-api-key' or 'api-key'.",
        };
        ApiError::new(Code::InvalidApiKey, message)
    })
}
