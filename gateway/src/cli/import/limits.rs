//! The limits and the spend in a row of LiteLLM's database.

use serde_json::{Map, Value, json};
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::Money;

use super::output::{Notes, is_set};
use super::source::{number_of, text_of};

const DAY: f64 = 86_400.0;

/// Tacho's periods in seconds, longest first. LiteLLM resets `30d` with the month, and `7d` on Monday.
const PERIODS: [(&str, f64); 3] = [("month", 30.0 * DAY), ("week", 7.0 * DAY), ("day", DAY)];

const RATES: [(&str, &str); 3] = [
    ("rpm_limit", "requests_per_minute"),
    ("tpm_limit", "tokens_per_minute"),
    ("max_parallel_requests", "concurrency"),
];

/// A row that may have limits.
#[derive(Clone, Copy)]
pub(super) struct Limited<'a> {
    pub row: &'a Value,
    /// The row of the budget table that it refers to, or null. It has what the row itself leaves unset.
    pub shared: &'a Value,
    /// What notes call it.
    pub name: &'a str,
}

/// One of Tacho's periods, and its length as a multiple of LiteLLM's.
struct Period {
    name: &'static str,
    scale: f64,
}

impl Limited<'_> {
    pub fn get(&self, column: &str) -> Value {
        let places = [&self.row[column], &self.row["metadata"][column], &self.shared[column]];
        let found = places.into_iter().find(|value| is_set(value)).cloned().unwrap_or_default();
        // A column of JSON may hold its value as a string of JSON.
        let inner = found
            .as_str()
            .filter(|text| text.starts_with(['{', '[']))
            .and_then(|text| serde_json::from_str(text).ok());
        inner.unwrap_or(found)
    }

    /// Null if there are none.
    pub fn limits(&self, notes: &mut Notes) -> Value {
        let mut limits = self.plain_limits(notes);
        let mut by_model = Map::new();
        for (column, field) in [("model_rpm_limit", "rpm_limit"), ("model_tpm_limit", "tpm_limit")]
        {
            for (model, limit) in self.get(column).as_object().into_iter().flatten() {
                by_model.entry(model).or_insert(json!({}))[field] = limit.clone();
            }
        }
        for (model, budget) in self.get("model_max_budget").as_object().into_iter().flatten() {
            let row = by_model.entry(model).or_insert(json!({}));
            let either = |names: [&str; 2]| {
                names.into_iter().map(|name| &budget[name]).find(|value| is_set(value)).cloned()
            };
            row["max_budget"] = either(["max_budget", "budget_limit"]).unwrap_or(budget.clone());
            row["budget_duration"] = either(["budget_duration", "time_period"]).into();
            for field in
                ["rpm_limit", "tpm_limit"].into_iter().filter(|field| is_set(&budget[field]))
            {
                row[field] = budget[field].clone();
            }
            notes.left_out(format!(
                "What {} has spent of its budget for {model}, which LiteLLM keeps in its cache",
                self.name
            ));
        }
        let per_model: Map<_, _> = by_model
            .iter()
            .map(|(model, row)| {
                (
                    model.clone(),
                    Limited { row, shared: &Value::Null, ..*self }.plain_limits(notes).into(),
                )
            })
            .collect();
        if !per_model.is_empty() {
            limits.insert("per_model".into(), per_model.into());
        }
        if limits.is_empty() { Value::Null } else { limits.into() }
    }

    /// Without those for single models.
    pub fn plain_limits(&self, notes: &mut Notes) -> Map<String, Value> {
        let mut limits = Map::new();
        let mut budgets = Vec::new();
        for (theirs, ours) in RATES {
            match number_of(&self.get(theirs)) {
                // A rate here is at least 1, but a budget of nothing refuses every request too.
                Some(..1.0) => budgets.push(json!({"tokens": 0, "per": "total"})),
                Some(limit) => _ = limits.insert(ours.into(), (limit as u64).into()),
                None => {}
            }
        }
        budgets.extend(self.cost_budget(
            &self.get("max_budget"),
            &self.get("budget_duration"),
            notes,
        ));
        if let Some(mut warning) =
            self.cost_budget(&self.get("soft_budget"), &self.get("budget_duration"), notes)
        {
            warning["enforce"] = false.into();
            budgets.push(warning);
        }
        for window in self.get("budget_limits").as_array().into_iter().flatten() {
            budgets.extend(self.cost_budget(
                &window["max_budget"],
                &window["budget_duration"],
                notes,
            ));
            notes.left_out(format!(
                "What {} has spent of its further budget for {}",
                self.name,
                text_of(&window["budget_duration"])
            ));
        }
        if is_set(&self.get("tpd_limit")) {
            notes
                .left_out(format!("Of {}: tpd_limit, which LiteLLM applies to batches", self.name));
        }
        if !budgets.is_empty() {
            limits.insert("budgets".into(), budgets.into());
        }
        limits
    }

    pub fn has_cost_budget(&self) -> bool {
        number_of(&self.get("max_budget")).is_some()
    }

    /// What counts against its budget at `now`, in billionths.
    pub fn spend(&self, now: Timestamp) -> i64 {
        // LiteLLM sets spend back to zero in a job, which does not run once it has been stopped.
        if time_of(&self.get("budget_reset_at")).is_some_and(|reset| reset <= now) {
            return 0;
        }
        let scale = Period::nearest(&self.get("budget_duration")).scale.min(1.0);
        billionths(number_of(&self.row["spend"]).unwrap_or(0.0) * scale)
    }

    fn cost_budget(&self, amount: &Value, duration: &Value, notes: &mut Notes) -> Option<Value> {
        let amount = number_of(amount)?;
        let Period { name, scale } = Period::nearest(duration);
        let cost = Money::from_billionths(billionths(amount * scale));
        if scale != 1.0 {
            notes.changed(format!(
                "The budget of {}, {amount} for {}, becomes {cost} a {name}",
                self.name,
                text_of(duration)
            ));
        }
        Some(json!({"cost": cost, "per": name}))
    }
}

impl Period {
    /// The longest that is no longer than LiteLLM's, but at least a day.
    fn nearest(duration: &Value) -> Period {
        if !is_set(duration) {
            return Period { name: "total", scale: 1.0 };
        }
        // LiteLLM takes a duration that it cannot read for a day.
        let seconds = seconds_in(&text_of(duration)).unwrap_or(DAY);
        let (name, length) =
            PERIODS.into_iter().find(|(_, length)| *length <= seconds).unwrap_or(PERIODS[2]);
        Period { name, scale: length / seconds }
    }
}

fn seconds_in(duration: &str) -> Option<f64> {
    let duration = duration.to_lowercase();
    let (count, unit) = duration.split_at(duration.find(|letter: char| !letter.is_ascii_digit())?);
    let unit = match unit {
        "s" => 1.0,
        "m" => 60.0,
        "h" | "hourly" => 3_600.0,
        "d" | "daily" => DAY,
        "w" | "weekly" => 7.0 * DAY,
        "mo" | "monthly" => 30.0 * DAY,
        _ => return None,
    };
    Some(count.parse().unwrap_or(1.0) * unit).filter(|seconds| *seconds > 0.0)
}

/// People write a budget such as 1e12 for "no limit", which is more than an amount can be.
fn billionths(amount: f64) -> i64 {
    (amount.clamp(0.0, 9e9) * 1e9).round() as i64
}

/// The database has its times in UTC, with no zone.
pub(super) fn time_of(value: &Value) -> Option<Timestamp> {
    let written = value.as_str()?;
    let time = written.parse::<jiff::Timestamp>().or_else(|_| format!("{written}Z").parse());
    // The end of the year 9999 is beyond jiff's range.
    Some(time.unwrap_or(jiff::Timestamp::MAX).into())
}
