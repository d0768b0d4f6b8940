//! A model's `price`.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, MapAccess};
use serde::{Deserialize, Deserializer};
use strum::VariantNames;
use tacho_core::pricing::{Condition, PriceSource, Rate, RateCard, Rates, Rule, Unit};

/// Each request walks its card's rules, so their number has a bound.
const MAX_RULES: usize = 64;

/// The whole price, one of its `tiers`, or one of its `service_tiers`.
#[derive(Default)]
pub(super) struct PriceTable {
    rates: Rates,
    above: Option<u64>,
    tiers: Vec<PriceTable>,
    service_tiers: BTreeMap<String, PriceTable>,
    multipliers: BTreeMap<String, Rate>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
enum Key {
    Rate(Unit),
    Above,
    Tiers,
    ServiceTiers,
    Multipliers,
}

impl PriceTable {
    pub fn card(&self) -> Result<RateCard, String> {
        let mut rules = Vec::new();
        self.add_rules(None, &mut rules)?;
        for (name, table) in &self.service_tiers {
            let named = |problem| format!("in the service tier `{name}`, {problem}");
            if RateCard::is_standard_tier(name) {
                return Err(format!(
                    "`{name}` is the standard service tier, whose rates are the price's own"
                ));
            }
            table
                .require_plain()
                .and_then(|()| table.add_rules(Some(name), &mut rules))
                .map_err(named)?;
        }
        let has_token_rates =
            rules.iter().flat_map(|rule| rule.rates.keys()).any(|unit| unit.is_token());
        if !self.rates.contains_key(&Unit::Input) && (has_token_rates || self.rates.is_empty()) {
            return Err("missing key `input`".into());
        } else if rules.len() > MAX_RULES {
            return Err(format!("it has more than {MAX_RULES} tiers"));
        }
        if has_token_rates {
            rules[0].rates.entry(Unit::Output).or_default();
        }
        let multipliers =
            self.multipliers.iter().map(|(name, factor)| (name.to_ascii_lowercase(), *factor));
        Ok(RateCard::new(PriceSource::Config, rules, multipliers.collect()))
    }

    /// Adds the table's own rates, and then those of its `tiers`.
    fn add_rules(&self, service_tier: Option<&str>, rules: &mut Vec<Rule>) -> Result<(), String> {
        if self.above.is_some() {
            return Err("`above` belongs in one of `tiers`".into());
        }
        let service_tier = service_tier.map(str::to_ascii_lowercase);
        let when =
            |above| Condition { above, service_tier: service_tier.clone(), ..Condition::default() };
        rules.push(Rule { when: when(None), rates: self.rates.clone() });
        for tier in &self.tiers {
            let above = tier
                .above
                .ok_or("one of `tiers` lacks `above`, the prompt size past which it applies")?;
            if rules.iter().any(|rule| rule.when == when(Some(above))) {
                return Err(format!("two of `tiers` overlap, since both have `above = {above}`"));
            } else if tier.rates.is_empty()
                || !tier.tiers.is_empty()
                || tier.require_plain().is_err()
            {
                return Err(format!(
                    "the tier with `above = {above}` must have rates, and nothing else"
                ));
            }
            rules.push(Rule { when: when(Some(above)), rates: tier.rates.clone() });
        }
        Ok(())
    }

    fn require_plain(&self) -> Result<(), String> {
        let is_plain = self.service_tiers.is_empty() && self.multipliers.is_empty();
        is_plain
            .then_some(())
            .ok_or("`service_tiers` and `multipliers` belong in the price itself".into())
    }
}

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(name: String) -> Result<Key, String> {
        Ok(match &*name {
            "above" => Key::Above,
            "tiers" => Key::Tiers,
            "service_tiers" => Key::ServiceTiers,
            "multipliers" => Key::Multipliers,
            unit => Key::Rate(unit.parse().map_err(|_| {
                let known = Unit::VARIANTS.join("`, `");
                format!("unknown unit `{name}`, expected one of `{known}`, or `tiers`, `service_tiers` or `multipliers`")
            })?),
        })
    }
}

impl<'de> Deserialize<'de> for PriceTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(PriceVisitor)
    }
}

/// Written by hand, since the keys are those of the table of units, and flattening would lose each error's line.
struct PriceVisitor;

impl<'de> de::Visitor<'de> for PriceVisitor {
    type Value = PriceTable;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a table such as { input = 0.25, output = 2 }")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<PriceTable, A::Error> {
        let mut table = PriceTable::default();
        while let Some(key) = members.next_key()? {
            match key {
                Key::Rate(unit) => drop(table.rates.insert(unit, members.next_value()?)),
                Key::Above => table.above = Some(members.next_value()?),
                Key::Tiers => table.tiers = members.next_value()?,
                Key::ServiceTiers => table.service_tiers = members.next_value()?,
                Key::Multipliers => table.multipliers = members.next_value()?,
            }
        }
        Ok(table)
    }
}
