//! The story of a request: authenticate, inspect, admit, route, relay, settle.

mod access;
mod admission;
mod affinity;
mod attribution;
mod body;
mod body_reader;
mod counting;
mod deadlines;
mod downstream;
mod exchange;
mod following;
mod gateway;
mod guard;
mod handover;
mod link;
mod lookups;
mod memory;
mod peers;
mod planning;
mod proxy_error;
mod quotas;
mod relay;
pub mod response;
mod route_plan;
pub mod warnings;

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::join;
use http::Method;
use http::request::Parts;
use hyper::body::Incoming;
use tacho_core::api::error::ApiError;
use tacho_core::api::request::Request;
use tacho_core::api::route::Route;
use tacho_core::meter::id::RequestId;
use tacho_store::Caller;

use self::admission::Admission;
use self::attribution::Attribution;
pub use self::body::Body;
pub use self::body_reader::Arrivals;
use self::body_reader::{BodyReader, ReplayableRequest};
use self::exchange::{Exchange, Opening};
pub use self::gateway::{Gateway, Reload, Setup, shutting_down};
pub use self::handover::Phase;
pub use self::link::{Sent, Shortcut, WantsShortcut};
use self::lookups::Lookup;
pub use self::peers::Load;
use self::response::Response;
use crate::telemetry::Refusal;

/// Answers one request to the proxy listener.
pub async fn serve(gateway: Arc<Gateway>, request: http::Request<Incoming>) -> Response {
    let (head, body) = request.into_parts();
    let protocol = response::protocol_of(&head);
    if let Some(successor) = gateway.handover.successor().await {
        let relayed = Box::pin(successor.relay(head, crate::net::RequestBody::stream(body))).await;
        return relayed
            .unwrap_or_else(|error| response::error_in(protocol, &error, "").map(Body::from));
    }
    let mut body_reader = BodyReader::new(body, &head.headers);
    if let Some(health) = gateway.health(&head.method, head.uri.path()) {
        return health.map(Body::from);
    }
    let caller = match access::identify(&gateway, &head.headers) {
        None => Box::pin(access::identify_if_new(&gateway, &head.headers)).await,
        known => known,
    };
    let route = Route::from_path(head.uri.path());
    let answer = if route == Some(Route::CountTokens) {
        Box::pin(counting::answer(&gateway, caller.as_ref(), &head, &mut body_reader)).await
    } else if let Some(route) = route {
        forward(&gateway, route, caller.as_ref(), head, &mut body_reader).await
    } else if let Some(lookup) = Lookup::from_path(head.uri.path()) {
        let asked = async {
            lookup
                .answer(&gateway, access::permit(&head, &Method::GET, caller.as_ref())?, protocol)
                .await
        };
        Box::pin(asked).await
    } else {
        Err(response::no_such_route(&head.method, head.uri.path()))
    };
    let mut response = answer.unwrap_or_else(|error| {
        body_reader.discard_rest();
        let id = RequestId::new(SystemTime::now().into(), rand::random());
        gateway.telemetry.refuse(&Refusal {
            id,
            route: route.map(Route::path),
            key: caller.as_ref().map(|caller| &*caller.key),
            error: &error,
        });
        let mut response = response::error_in(protocol, &error, id.as_str()).map(Body::from);
        response::identify(response.headers_mut(), id, protocol);
        response
    });
    if let Some(caller) = caller.filter(|_| route.is_some() && !response.body().is_relayed()) {
        gateway.quotas.add_rate_headers(&caller, response.headers_mut());
    }
    response
}

/// An error from here is a refusal, and has no receipt. Once the exchange is open, it has one.
async fn forward(
    gateway: &Arc<Gateway>,
    route: Route,
    caller: Option<&Caller>,
    head: Parts,
    body_reader: &mut BodyReader,
) -> Result<Response, ApiError> {
    access::permit(&head, &Method::POST, caller)?;
    let body = body_reader.read(gateway, &gateway.setup().config).await?;
    let setup = gateway.setup();
    let (opening, request) = loop {
        if let Some(successor) = gateway.handover.successor().await {
            return Box::pin(successor.relay(head, body.into())).await;
        }
        match admit(gateway, &setup, route, &head, body.clone()).await {
            Err(_) if gateway.handover.is_underway() => {}
            other => break other?,
        }
    };
    drop(body);

    let lowered_cap = opening.lowered_cap;
    let (exchange, reply) = Exchange::open(gateway.clone(), setup, opening, &request);
    // A task of its own reads the upstream on time whatever the client does, and always settles.
    tokio::spawn(
        exchange.run(Box::new(ReplayableRequest { request: *request, headers: head.headers })),
    );
    let mut response = reply.await;
    response.headers_mut().extend(lowered_cap.map(|cap| (response::MAX_TOKENS, cap.into())));
    Ok(response)
}

async fn admit(
    gateway: &Gateway,
    Setup { config, catalog, .. }: &Setup,
    route: Route,
    head: &Parts,
    body: Bytes,
) -> Result<(Opening, Box<Request>), ApiError> {
    let (headers, waited) = (&head.headers, body_reader::wait_to_be_read(head));
    let (started, started_at) = (Instant::now() - waited, (SystemTime::now() - waited).into());
    // A body may take any time to come.
    let mut caller = access::current(gateway, headers)?;

    let mut request = Box::new(Request::inspect(route, body, config.limits.json_depth)?);
    let model = access::model(catalog, &caller, &request.model).await?;
    let mut route_plan = planning::route_plan(catalog, &caller, model, &request)?;
    planning::leave_untranslatable(&mut route_plan, &request, config)?;
    let id = RequestId::new(started_at, rand::random());
    let admission = Admission {
        id,
        started_at,
        caller: &caller,
        headers,
        request: &request,
        route_plan: &route_plan,
    };
    let mut permit = match gateway.cluster {
        None => admission.obtain(gateway, config).await?,
        // Both go to Valkey, and share the wait.
        Some(_) => {
            let prefix_hashes = affinity::prefix_hashes(
                config,
                route_plan.model_targets(),
                &caller.key.tenant,
                &request,
            );
            let recall = affinity::recall(gateway, route_plan.model_targets(), &prefix_hashes);
            Box::pin(join(admission.obtain(gateway, config), recall)).await.0?
        }
    };
    if permit.as_ref().is_some_and(|permit| !permit.waited.is_zero()) {
        let now_is = access::current(gateway, headers)
            .and_then(|caller| access::narrow(&mut route_plan, &caller).map(|()| caller));
        // So that the client's next request finds the hold gone.
        if let Some(settlement) = permit.take_if(|_| now_is.is_err()).and_then(|it| it.settle(None))
        {
            let _ = settlement.await;
        }
        caller = now_is?;
    }
    let lowered_cap = permit
        .as_ref()
        .and_then(|permit| permit.grant.cap)
        .filter(|&cap| cap < admission::wanted_cap(&request, route_plan.asked()));
    let attribution = Attribution::read(headers, request.user.take(), &config.attribution);
    let trace = gateway.telemetry.otlp.as_ref().map(|it| it.begin(headers, started));
    let opening = Opening {
        id,
        started,
        started_at,
        caller,
        route_plan,
        permit,
        lowered_cap,
        attribution,
        trace,
    };
    Ok((opening, request))
}
