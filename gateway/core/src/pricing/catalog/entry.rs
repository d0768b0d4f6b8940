//! Reads one entry of a catalogue.
//!
//! A rate's key is a unit's key, then perhaps a prompt size, then perhaps a service tier:
//! `input_cost_per_token_above_272k_tokens_flex`. Keys of units that Tacho does not count are passed over.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use jiff::tz::TimeZone;
use regex::Regex;
use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use super::Entry;
use crate::api::capability::Capability;
use crate::pricing::off_peak::{OffPeak, OffPeakWindow};
use crate::pricing::{Condition, PriceSource, Rate, RateCard, Rule, Unit};
use crate::wire::json::{Kind, Value};

/// The document is written from binary floats, so digits past these are the noise of its own arithmetic.
const SIGNIFICANT_DIGITS: u32 = 15;

/// Each request walks its card's rules, so their number has a bound. Real entries have about ten.
const MAX_RULES: usize = 64;

/// Each multiplier's key, and the service tier or region that it is for.
const MULTIPLIERS: [(&str, &str); 3] = [
    ("regional_processing_uplift_multiplier_eu", "eu"),
    ("regional_processing_uplift_multiplier_us", "us"),
    ("fedramp_uplift_multiplier", "gov"),
];

/// The members of `provider_specific_entry` that are multipliers: Anthropic's fast mode, and its US region.
const OWN_MULTIPLIERS: [&str; 2] = ["fast", "us"];

/// What may follow a unit's key. `_batches` is left out, since no request is a batch.
static SUFFIX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("^(?:_above_([0-9]{1,9})(k?)_tokens)?(?:_(flex|priority|ultrafast|balanced))?$")
        .expect("a valid pattern")
});

pub(super) enum Parsed {
    Model(Entry),
    AliasOf(String),
}

/// An entry's rules, as they are gathered.
struct Rules {
    all: Vec<Rule>,
    /// xAI's dearer rates begin at a threshold, and everyone else's after it.
    are_thresholds_inclusive: bool,
}

/// The error is the reason to skip the entry.
pub(super) fn parse(key: &str, entry: Value<'_>) -> Result<Parsed, String> {
    if entry.kind() != Kind::Object {
        return Err(format!("it is {}, not an object", entry.kind().described()));
    }
    let [provider, alias_of, max_input, max_output] =
        entry.pick(["litellm_provider", "alias_of", "max_input_tokens", "max_output_tokens"]);
    if let Some(target) = alias_of.as_str() {
        return Ok(Parsed::AliasOf(target.into()));
    }
    let provider =
        provider.as_str().map(|name| name.trim().to_lowercase()).filter(|name| !name.is_empty());
    let rules = Rules::of(entry, provider.as_deref() == Some("xai"))?;
    if rules.is_empty() && provider.is_none() {
        return Err(
            "there is neither `litellm_provider` nor a rate such as `input_cost_per_token`".into(),
        );
    }
    let card = RateCard::new(PriceSource::Catalog, rules, multipliers(entry)?).for_model(key);
    let limit = |value| number(value)?.to_u64().filter(|tokens| *tokens > 0);
    Ok(Parsed::Model(Entry {
        key: key.into(),
        card: (!card.rules.is_empty()).then(|| Arc::new(card)),
        max_input_tokens: limit(max_input),
        max_output_tokens: limit(max_output),
        capabilities: Capability::of_catalog_entry(entry),
        provider,
        alias_of: None,
    }))
}

impl Rules {
    fn of(entry: Value<'_>, are_thresholds_inclusive: bool) -> Result<Vec<Rule>, String> {
        let mut rules = Rules { all: Vec::new(), are_thresholds_inclusive };
        let [ranges, off_peak, scheduled] =
            entry.pick(["tiered_pricing", "off_peak_pricing", "scheduled_pricing"]);
        rules.read(entry, &Condition::default())?;
        rules.read_ranges(ranges)?;
        if off_peak.is_truthy() {
            let hours =
                off_peak_hours(off_peak).ok_or("the hours of `off_peak_pricing` cannot be read")?;
            rules.read(off_peak, &Condition { off_peak: Some(hours), ..Condition::default() })?;
        }
        for change in scheduled.items() {
            let from = change.get("effective_at").as_str().and_then(|time| time.parse().ok());
            let from = from.ok_or("an `effective_at` of `scheduled_pricing` is not a time")?;
            rules.read(change, &Condition { from: Some(from), ..Condition::default() })?;
        }
        // Reasoning that costs what other output does must follow the output's tiers, which it has none of.
        let as_output = |rule: &Rule| {
            rule.rates
                .get(&Unit::Reasoning)
                .is_none_or(|rate| rule.rates.get(&Unit::Output) == Some(rate))
        };
        if rules.all.iter().all(as_output) {
            for rule in &mut rules.all {
                rule.rates.remove(&Unit::Reasoning);
            }
        }
        Ok(rules.all)
    }

    /// Reads the rates among an object's members, which apply under `outer` and their own suffixes.
    fn read(&mut self, object: Value<'_>, outer: &Condition) -> Result<(), String> {
        for (key, value) in object.members().filter(|(_, value)| !value.is_null()) {
            let key = String::from_utf8_lossy(&key);
            let Some((unit, is_preferred, when)) = self.meaning_of(&key, outer) else { continue };
            if unit == Unit::Search && value.kind() == Kind::Object {
                self.read_search_sizes(&key, value, &when)?;
            } else {
                self.set(when, unit, rate(&key, value, unit.row().per)?, is_preferred)?;
            }
        }
        Ok(())
    }

    /// The unit that a key is the rate of, whether it is that unit's first key, and when the rate applies.
    fn meaning_of(&self, key: &str, outer: &Condition) -> Option<(Unit, bool, Condition)> {
        let mut keys = Unit::all().flat_map(|unit| {
            unit.row()
                .catalog_keys
                .iter()
                .enumerate()
                .map(move |(rank, prefix)| (unit, rank, prefix))
        });
        keys.find_map(|(unit, rank, prefix)| {
            let suffix = SUFFIX.captures(key.strip_prefix(prefix)?)?;
            let scale = if suffix.get(2).is_some_and(|k| !k.is_empty()) { 1_000 } else { 1 };
            let threshold = suffix.get(1).and_then(|digits| digits.as_str().parse::<u64>().ok());
            let above = threshold
                .map(|size| (size * scale).saturating_sub(self.are_thresholds_inclusive.into()));
            let service_tier = suffix.get(3).map(|tier| tier.as_str().into());
            Some((
                unit,
                rank == 0,
                Condition { above: above.or(outer.above), service_tier, ..outer.clone() },
            ))
        })
    }

    fn read_search_sizes(
        &mut self,
        key: &str,
        sizes: Value<'_>,
        when: &Condition,
    ) -> Result<(), String> {
        let names =
            ["search_context_size_medium", "search_context_size_low", "search_context_size_high"];
        let given = names.into_iter().zip(sizes.pick(names)).filter(|(_, value)| !value.is_null());
        let mut usual = None;
        for (name, value) in given {
            let rate = rate(key, value, 1)?;
            if usual != Some(rate) {
                let size = usual.map(|_| name.trim_start_matches("search_context_size_").into());
                self.set(
                    Condition { search_size: size, ..when.clone() },
                    Unit::Search,
                    rate,
                    true,
                )?;
            }
            usual.get_or_insert(rate);
        }
        Ok(())
    }

    /// Reads `tiered_pricing`, whose ranges of prompt sizes each have all their rates.
    fn read_ranges(&mut self, ranges: Value<'_>) -> Result<(), String> {
        let mut bounded = Vec::new();
        for tier in ranges.items().filter(|tier| !tier.get("range").is_null()) {
            let bounds: Option<Vec<f64>> = tier.get("range").items().map(Value::as_f64).collect();
            match bounds.as_deref() {
                Some(&[low, high]) if 0.0 <= low && low < high => {
                    bounded.push((low as u64, high as u64, tier))
                }
                _ => return Err("a `range` of `tiered_pricing` is not two rising numbers".into()),
            }
        }
        bounded.sort_by_key(|&(low, ..)| low);
        if let Some(pair) = bounded.windows(2).find(|pair| pair[1].0 < pair[0].1) {
            return Err(format!("the ranges of `tiered_pricing` overlap at {} tokens", pair[1].0));
        }
        for (position, (low, _, tier)) in bounded.into_iter().enumerate() {
            self.read(
                tier,
                &Condition { above: (position > 0).then_some(low), ..Condition::default() },
            )?;
        }
        Ok(())
    }

    fn set(
        &mut self,
        when: Condition,
        unit: Unit,
        rate: Rate,
        replaces: bool,
    ) -> Result<(), String> {
        let position = self.all.iter().position(|rule| rule.when == when).unwrap_or(self.all.len());
        if position == MAX_RULES {
            return Err(format!("it has more than {MAX_RULES} sets of rates"));
        } else if position == self.all.len() {
            self.all.push(Rule { when, ..Rule::default() });
        }
        let rates = &mut self.all[position].rates;
        // A price by the second is under either of two keys, and the other may be zero.
        let replaces = match rates.get(&unit) {
            Some(former)
                if unit == Unit::Second && former.amount().is_zero() != rate.amount().is_zero() =>
            {
                former.amount().is_zero()
            }
            Some(_) => replaces,
            None => true,
        };
        if replaces {
            rates.insert(unit, rate);
        }
        Ok(())
    }
}

/// Reads a number's own digits, never through a float. They may be in quotes.
fn number(value: Value<'_>) -> Option<Decimal> {
    let digits = if value.kind() == Kind::String { value.inner() } else { value.raw() };
    let digits = str::from_utf8(digits).ok()?.trim();
    if digits.contains(['e', 'E']) {
        Decimal::from_scientific_lossy(digits).ok()
    } else {
        digits.parse().ok()
    }
}

/// The value of `key`, which is the price of one unit, as the price of `per` units.
fn rate(key: &str, value: Value<'_>, per: u32) -> Result<Rate, String> {
    let number = number(value).ok_or_else(|| format!("`{key}` is not a number"))?;
    if number < Decimal::ZERO {
        return Err(format!("`{key}` is negative"));
    }
    let amount = number.round_sf(SIGNIFICANT_DIGITS).unwrap_or(number).saturating_mul(per.into());
    Rate::new(amount).map_err(|_| format!("`{key}` is too large"))
}

fn multipliers(entry: Value<'_>) -> Result<BTreeMap<String, Rate>, String> {
    let general = MULTIPLIERS.into_iter().zip(entry.pick(MULTIPLIERS.map(|(key, _)| key)));
    let own = entry.get("provider_specific_entry").pick(OWN_MULTIPLIERS);
    let own = OWN_MULTIPLIERS.map(|name| (name, name)).into_iter().zip(own);
    let given = general.chain(own).filter(|(_, value)| !value.is_null());
    given.map(|((key, name), value)| Ok((name.into(), rate(key, value, 1)?))).collect()
}

fn off_peak_hours(pricing: Value<'_>) -> Option<OffPeak> {
    let mut windows = Vec::new();
    for group in [pricing].into_iter().chain(pricing.get("windows").items()) {
        let [hours, weekdays] = group.pick(["hours_utc", "weekdays"]);
        let weekday =
            |day: Value<'_>| day.as_i64().filter(|day| (1..=7).contains(day)).map(|day| day as i8);
        let weekdays: Vec<i8> = weekdays.items().map(weekday).collect::<Option<_>>()?;
        for span in hours.items().chain((hours.kind() == Kind::String).then_some(hours)) {
            let span = span.as_str()?;
            let (start, end) = span.split_once('-')?;
            let [start, end] = [start, end].map(|time| time.trim().parse().ok());
            windows.push(OffPeakWindow { start: start?, end: end?, weekdays: weekdays.clone() });
        }
    }
    let weekday_zone = match pricing.get("weekday_timezone").as_str() {
        Some(name) => TimeZone::get(&name).ok()?,
        None => TimeZone::UTC,
    };
    (1..=MAX_RULES).contains(&windows.len()).then_some(OffPeak { windows, weekday_zone })
}
