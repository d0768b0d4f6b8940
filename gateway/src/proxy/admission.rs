//! What a request asks of its caller's limits.

use http::HeaderMap;
use tacho_core::api::error::ApiError;
use tacho_core::api::request::Request;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::Price;
use tacho_core::quota::QuotaRequest;
use tacho_store::Caller;

use super::gateway::shutting_down;
use super::quotas::{Permit, Wait, terms};
use super::route_plan::{ModelTargets, RoutePlan};
use super::{Gateway, access};
use crate::config::Config;
use crate::upstream::Model;

/// One tenant's waiting requests must leave most of the memory for bodies to everyone else.
const WAITING_ROOM: f64 = 1.0 / 8.0;

pub(super) struct Admission<'a> {
    pub id: RequestId,
    pub started_at: Timestamp,
    pub caller: &'a Caller,
    pub headers: &'a HeaderMap,
    pub request: &'a Request,
    pub route_plan: &'a RoutePlan,
}

impl Admission<'_> {
    /// Takes the request's place under its limits, waiting if need be. `None` if there are none.
    pub async fn obtain(
        self,
        gateway: &Gateway,
        config: &Config,
    ) -> Result<Option<Permit>, ApiError> {
        gateway.admit()?;
        gateway.require_room(&config.limits)?;
        if terms(self.caller).is_unlimited() {
            return Ok(None);
        }
        let ask = QuotaRequest {
            id: self.id,
            started_at: self.started_at,
            estimated_input: self.request.estimated_input_tokens,
            generations: self.request.generations(),
            cap: wanted_cap(self.request, self.route_plan.asked()),
            price: self.dearest_price(),
        };
        let room = config.limits.bodies_in_memory as f64 * WAITING_ROOM;
        let wait = Wait {
            max_wait: config.timeouts.queue,
            share_of_room: self.request.body.len() as f64 / room,
        };
        let current = || gateway.admit().and_then(|()| access::current(gateway, self.headers));
        let check_open =
            || if gateway.handover.is_underway() { Err(shutting_down()) } else { Ok(()) };
        Box::pin(gateway.quotas.admit(self.caller, ask, wait, current, check_open)).await.map(Some)
    }

    /// Any upstream of the route plan may end up serving the request, and any input may be written to the cache.
    fn dearest_price(&self) -> Option<Price> {
        let prices = self.route_plan.all_targets().iter().flat_map(ModelTargets::prices);
        let prices: Vec<Price> = prices.collect::<Option<_>>()?;
        let input = prices
            .iter()
            .flat_map(|price| {
                [price.input, price.cached_input].into_iter().chain(price.cache_write)
            })
            .max()?;
        Some(Price {
            input,
            cached_input: input,
            cache_write: None,
            output: prices.iter().map(|price| price.output).max()?,
        })
    }
}

pub(super) fn wanted_cap(request: &Request, model: &Model) -> u64 {
    request.cap_or(model.config.max_output_tokens.into())
}
