//! The most that a request can cost, and what an attempt did cost.

use tacho_core::api::endpoint::Route;
use tacho_core::api::request::Request;
use tacho_core::meter::Reading;
use tacho_core::meter::bill::{Bill, NamedModel, Pricer};
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::{Ceiling, RateCard, Terms, Unit};
use tacho_core::routing::ModelTargets;

use super::attempt::Attempt;
use super::exchange::Exchange;
use crate::upstream::{Model, ModelRegistry, Target};

/// The dearest rates on any of the targets, of any other model that the request names, and of any that a target has
/// answered with. `None` if a target has no price.
pub(super) fn ceiling(
    registry: &ModelRegistry,
    ModelTargets { model, eligible, .. }: &ModelTargets<Model>,
    request: &Request,
    max_input: u64,
    now: Timestamp,
) -> Option<Ceiling> {
    let cards: Vec<&RateCard> = eligible
        .iter()
        .map(|&target| model.card_for(target, request.route))
        .collect::<Option<_>>()?;
    let mut options = request.paid_options();
    let prices_lifetimes = |card: &&RateCard| {
        card.is_claude
            || card.has_rate_for(Unit::CacheWrite1h)
            || card.has_rate_for(Unit::CacheWrite12h)
    };
    options.may_cache_for_long = (options.other_models.is_some()
        || cards.iter().any(prices_lifetimes))
        && request.may_cache_for_long();
    let of_card = |card: &RateCard| card.ceiling(&options, max_input, now.into());

    let mut ceiling = cards.into_iter().map(of_card).reduce(Ceiling::max)?;
    for &index in eligible {
        let target = Target { model: model.clone(), index };
        let named = options.other_models.iter().flatten().filter_map(|name| {
            match registry.identify(&target, name, true) {
                NamedModel::Other { card, .. } => Some(card),
                _ => None,
            }
        });
        for card in named.chain(target.profile().stand_in_cards()) {
            ceiling = ceiling.max(of_card(&card));
        }
    }
    Some(ceiling)
}

impl Exchange {
    pub(super) fn bill(&self, attempt: &Attempt, reading: &Reading) -> Bill {
        let target = attempt.target();
        if let Some(usage) = &reading.quantities {
            // Of the opaque routes only compaction takes a service tier, and its reply does not name it.
            let asked = attempt.paid_options.service_tier.as_deref();
            let terms = Terms {
                at: self.started_at.into(),
                service_tier: asked.filter(|tier| self.route == Route::Compact && *tier != "auto"),
                ..Terms::default()
            };
            let card = target.pricing().card.as_deref();
            return Bill::of_quantities(reading.tokens, usage, card, &terms);
        }
        let may_switch = attempt.paid_options.other_models.is_some();
        let identify = |name: &str| {
            let model = self.setup.registry.identify(
                target,
                name,
                may_switch || !attempt.meter.details().by_model.is_empty(),
            );
            if let (NamedModel::Other { name, card }, false) = (&model, may_switch) {
                target.profile().learn_stand_in(name, card);
            }
            model
        };
        let pricer = Pricer {
            card: target.pricing().card.as_deref(),
            started_at: self.started_at,
            requested: &attempt.paid_options,
            details: attempt.meter.details(),
            is_finished: attempt.meter.is_finished(true) || !self.route.generates(),
            is_in_dollars: self.gateway.currency == "USD",
            identify: &identify,
        };
        pricer.bill(reading.tokens)
    }
}

impl Attempt {
    /// Whether its reply counts searches and the model is priced by them, so that it needs no count of tokens.
    pub(super) fn is_billed_by_search(&self) -> bool {
        !self.upstream_route.generates()
            && self.meter.details().quantities()[Unit::Search].0 > 0
            && self
                .target()
                .pricing()
                .card
                .as_ref()
                .is_some_and(|card| card.has_rate_for(Unit::Search))
    }
}
