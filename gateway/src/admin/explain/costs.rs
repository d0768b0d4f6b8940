//! `GET /admin/v1/costs`.

use std::ops::Range;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::explain::costs::{Alternative, CostBuilder, UpstreamCost};
use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::time::Timestamp;
use tacho_store::ledger::{Grouping, Running};

use super::period::{self, microseconds};
use super::traffic::gather;
use crate::admin::error::AdminError;
use crate::admin::extract::Query;
use crate::admin::fields::Time;
use crate::admin::openapi::{Describe, Operation};
use crate::app::Gateway;
use crate::upstream::{Model, ModelRegistry, Upstream};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::admin) struct CostSearch {
    #[serde(default)]
    group_by: Grouping,
    /// Inclusive. The default is a day before `to`.
    from: Option<Time>,
    /// Exclusive. The default is now.
    to: Option<Time>,
    upstream: Option<String>,
    /// A priced model, or a key of the catalogue, for the break-even. The default is the first priced hosted upstream or
    /// fallback of the upstream's own models.
    compare: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::admin) struct CostReport {
    from: Timestamp,
    to: Timestamp,
    currency: String,
    group_by: Grouping,
    /// Each upstream that has an `hourly_cost`.
    data: Vec<UpstreamCost>,
}

pub(in crate::admin) async fn report(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<CostSearch>,
) -> Result<CostReport, AdminError> {
    let CostSearch { group_by, from, to, upstream: wanted, compare } = search;
    let period = period::resolve(&gateway, None, from, to).await?;
    let registry = &gateway.setup().registry;
    let named = compare
        .map(|name| {
            priced(registry, &name).ok_or_else(|| {
                ApiError::in_field(
                    Code::NotFound,
                    "compare",
                    "names no priced model, and no key of the catalogue",
                )
            })
        })
        .transpose()?;
    let upstreams = registry
        .upstreams
        .iter()
        .filter(|upstream| wanted.as_deref().is_none_or(|name| *name == **upstream.name()));
    let upstreams = upstreams.map(|upstream| {
        (upstream.clone(), named.clone().or_else(|| hosted_stand_in(registry, upstream)))
    });
    let of_receipt = move |receipt: &Receipt| {
        group_by.choose(&receipt.tenant, &receipt.key_id, &receipt.model).clone()
    };
    let of_running = |request: &Running| {
        group_by.choose(&request.tenant, &request.key_id, &request.model).clone()
    };
    let data = share(&gateway, &period, upstreams.collect(), of_running, of_receipt).await?;
    Ok(CostReport {
        from: period.start,
        to: period.end,
        currency: gateway.currency.clone(),
        group_by,
        data,
    })
}

impl IntoResponse for CostReport {
    fn into_response(self) -> Response {
        Json(self).into_response()
    }
}

impl Describe for CostReport {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers::<CostReport>(200, "application/json", "Done");
        operation.fails(404, "There is no priced model of the name in `compare`");
    }
}

/// Shares the cost of those of `upstreams` that have one. The two functions name a request's row.
pub(super) async fn share(
    gateway: &Gateway,
    period: &Range<Timestamp>,
    upstreams: Vec<(Arc<Upstream>, Option<Alternative>)>,
    row_of_running: impl Fn(&Running) -> Arc<str>,
    row_of_receipt: impl Fn(&Receipt) -> Arc<str> + Send + 'static,
) -> Result<Vec<UpstreamCost>, ApiError> {
    let begin = |(upstream, alternative): (Arc<Upstream>, _)| {
        let builder = CostBuilder::new(
            upstream.name().clone(),
            upstream.config.hourly_cost?,
            alternative,
            microseconds(period),
        );
        Some((upstream, builder))
    };
    let builders: Vec<_> = upstreams.into_iter().filter_map(begin).collect();
    let add_running = |builder: &mut CostBuilder, request: &Running| {
        if let Some(sent_at) = request.sent_at() {
            builder.add_running(sent_at.unix_us(), &row_of_running(request));
        }
    };
    let add = move |builder: &mut CostBuilder, receipt: &Receipt| {
        builder.add(receipt, &row_of_receipt(receipt))
    };
    let all = gather(gateway, period, builders, add_running, add).await?;
    Ok(all.into_iter().map(|gathered| gathered.builder.finish(gathered.unknown)).collect())
}

/// A model's price on a hosted upstream comes before one that the operator only charges tenants.
fn priced(registry: &ModelRegistry, name: &str) -> Option<Alternative> {
    let of_model = registry.lookup(name).and_then(|model| {
        hosted_price(&model)
            .map(|hosted| hosted.card)
            .or_else(|| model.pricing.iter().find_map(|pricing| pricing.card.clone()))
    });
    let card = of_model.or_else(|| registry.catalog()?.catalog.get(name)?.card.clone())?;
    Some(Alternative { model: name.into(), card })
}

fn hosted_stand_in(registry: &ModelRegistry, upstream: &Arc<Upstream>) -> Option<Alternative> {
    let mut served = registry
        .models()
        .into_iter()
        .filter(|model| model.upstreams.iter().any(|own| Arc::ptr_eq(own, upstream)));
    served.find_map(|model| {
        let mut fallbacks = model.config.fallbacks.iter().filter_map(|name| registry.lookup(name));
        hosted_price(&model).or_else(|| fallbacks.find_map(|fallback| hosted_price(&fallback)))
    })
}

fn hosted_price(model: &Model) -> Option<Alternative> {
    let mut hosted =
        model.upstreams.iter().zip(&model.pricing).filter(|(upstream, _)| upstream.is_hosted());
    let card = hosted.find_map(|(_, pricing)| pricing.card.clone())?;
    Some(Alternative { model: model.config.name.clone(), card })
}
