//! Turns a reply's counts and details into what its receipt is charged.

use std::sync::Arc;

use super::receipt::Tokens;
use super::time::Timestamp;
use crate::api::usage_details::UsageDetails;
use crate::pricing::{
    Charge, Line, Money, PaidOptions, Quantities, Quantity, RateCard, Terms, Unit,
};

/// A provider's own cost is taken to agree with ours within this many parts in a hundred, or this many billionths.
const TOLERANCE_PERCENT: i128 = 1;
const TOLERANCE_BILLIONTHS: i128 = 1_000;

#[derive(Clone, Debug, Default)]
pub struct Bill {
    pub tokens: Tokens,
    /// `None` for a model that has no price.
    pub charge: Option<Charge>,
    /// The seconds, characters or images of a model that has no price, which no count of tokens shows.
    pub unrated: Vec<Line>,
    pub service_tier: Option<String>,
    /// The model that served the reply, if it is not the one that the upstream was asked for.
    pub served_model: Option<Arc<str>>,
    pub provider_cost: Option<Money>,
    pub has_cost_mismatch: bool,
}

/// What one attempt is priced by.
pub struct Pricer<'a> {
    pub card: Option<&'a RateCard>,
    pub started_at: Timestamp,
    pub requested: &'a PaidOptions,
    pub details: &'a UsageDetails,
    /// Whether the reply came to its end.
    pub is_finished: bool,
    /// Whether the gateway's currency is that of providers' own costs.
    pub is_in_dollars: bool,
    pub identify: &'a dyn Fn(&str) -> NamedModel,
}

/// What the gateway knows of a model that a reply names.
pub enum NamedModel {
    /// The one that the upstream was asked for, perhaps under the name of a snapshot.
    Requested,
    Other {
        name: Arc<str>,
        card: Arc<RateCard>,
    },
    Unknown,
}

impl Bill {
    /// Plain tokens at a card's standard rates.
    pub fn of_tokens(tokens: Tokens, card: Option<&RateCard>, at: Timestamp) -> Bill {
        let terms = Terms { at: at.into(), ..Terms::default() };
        Bill::of_quantities(tokens, &Quantities::default(), card, &terms)
    }

    /// The usage of an opaque reply, in any unit.
    pub fn of_quantities(
        tokens: Tokens,
        usage: &Quantities,
        card: Option<&RateCard>,
        terms: &Terms<'_>,
    ) -> Bill {
        let usage = with_tokens(usage.clone(), &tokens);
        let is_unrated =
            |unit: &Unit| card.is_none() && !unit.is_token() && usage[*unit] > Quantity::ZERO;
        let line = |unit: Unit| Line {
            unit: <&str>::from(unit).into(),
            quantity: usage[unit],
            rate: None,
            cost: Money::default(),
            unpriced: false,
            model: None,
        };
        Bill {
            tokens,
            charge: card.map(|card| Charge::new(card, &usage, terms)),
            service_tier: terms.service_tier.map(String::from),
            unrated: Unit::all().filter(is_unrated).map(line).collect(),
            ..Bill::default()
        }
    }
}

impl Pricer<'_> {
    pub fn bill(&self, tokens: Tokens) -> Bill {
        if tokens.source.is_none() {
            return Bill::of_tokens(tokens, self.card, self.started_at);
        }
        let (requested, details) = (self.requested, self.details);
        let serving = details.model.as_deref().map_or(NamedModel::Requested, self.identify);
        let mut usage = with_tokens(details.quantities(), &tokens);
        let is_priced_by_search = |card: &RateCard| {
            card.has_rate_for(Unit::Search) && (card.always_searches || requested.is_rerank)
        };
        if requested.implies_search
            || self.card_of(&serving).or(self.card).is_some_and(is_priced_by_search)
        {
            usage[Unit::Search] = usage[Unit::Search].max(Quantity::whole(1));
        }

        let as_named = Terms {
            at: self.started_at.into(),
            service_tier: details.service_tier().filter(|tier| *tier != "auto"),
            region: details.region.as_deref(),
            search_size: details.search_size.as_deref().or(requested.search_size.as_deref()),
            longest_prompt: details.longest_prompt,
        };
        let as_asked = Terms {
            service_tier: as_named
                .service_tier
                .or(requested.service_tier.as_deref().filter(|tier| *tier != "auto")),
            region: as_named.region.or(requested.region.as_deref()),
            ..as_named
        };
        let mut terms = as_named;
        let mut charge = self.charge(&serving, usage.clone(), &as_named);
        // A reply that was cut may not have come to name its tier or its region. One that ends without naming them
        // shows no discount, but may have had the surcharge.
        if as_asked != as_named {
            let other = self.charge(&serving, usage, &as_asked);
            let cost = |charge: &Option<Charge>| charge.as_ref().map(|charge| charge.cost);
            if !self.is_finished || cost(&other) > cost(&charge) {
                (terms, charge) = (as_asked, other);
            }
        }
        let service_tier = terms.service_tier.map(String::from);
        let has_cost_mismatch = match (&charge, details.provider_cost) {
            (Some(ours), Some(theirs)) => self.is_in_dollars && differ(ours.cost, theirs),
            _ => false,
        };
        let served_model = match serving {
            NamedModel::Other { name, .. } => Some(name),
            _ => None,
        };
        Bill {
            tokens,
            charge,
            unrated: Vec::new(),
            service_tier,
            served_model,
            provider_cost: details.provider_cost,
            has_cost_mismatch,
        }
    }

    fn charge(
        &self,
        serving: &NamedModel,
        mut usage: Quantities,
        terms: &Terms<'_>,
    ) -> Option<Charge> {
        let serving_card = self.card_of(serving).or(self.card)?;
        let is_serving = |name: &String| Some(name) == self.details.model.as_ref();
        let others = self.details.by_model.iter().filter(|(name, _)| !is_serving(name));
        let others: Vec<_> = others.map(|(name, part)| (name, usage.split_off(part))).collect();

        let mut charge = Charge::new(serving_card, &usage, terms);
        // Without leave to use other models, a name that is not known is the provider's own for the same one.
        if matches!(serving, NamedModel::Unknown) && self.requested.other_models.is_some() {
            for line in &mut charge.lines {
                line.unpriced = true;
            }
        }
        for (name, part) in others {
            let model = (self.identify)(name);
            let card = self.card_of(&model);
            for line in charge.add(card.unwrap_or(serving_card), &part, terms) {
                line.unpriced |= card.is_none();
                line.model = match &model {
                    NamedModel::Other { name, .. } => Some(name.clone()),
                    _ => card.map(|_| name.as_str().into()),
                };
            }
        }
        Some(charge)
    }

    fn card_of<'a>(&'a self, model: &'a NamedModel) -> Option<&'a RateCard> {
        match model {
            NamedModel::Requested => self.card,
            NamedModel::Other { card, .. } => Some(card),
            NamedModel::Unknown => None,
        }
    }
}

fn with_tokens(mut usage: Quantities, tokens: &Tokens) -> Quantities {
    for (unit, count) in [
        (Unit::Input, tokens.input),
        (Unit::CachedInput, tokens.cached_input),
        (Unit::CacheWrite, tokens.cache_write),
        (Unit::Output, tokens.output),
        (Unit::Reasoning, tokens.reasoning),
    ] {
        usage[unit] = Quantity::whole(count.unwrap_or(0));
    }
    usage
}

fn differ(ours: Money, theirs: Money) -> bool {
    let [ours, theirs] = [ours, theirs].map(|cost| i128::from(cost.billionths()));
    (ours - theirs).abs() > (theirs * TOLERANCE_PERCENT / 100).max(TOLERANCE_BILLIONTHS)
}

#[cfg(test)]
mod tests;
