//! Limits as flags, and as they are shown.

use serde_json::{Value, json};

use super::table::{Column, Table, cell, items};

#[derive(clap::Args)]
#[command(next_help_heading = "Limits (`none` lifts one)")]
pub(super) struct LimitFlags {
    /// Requests a minute
    #[arg(long, value_name = "N", value_parser = count, allow_negative_numbers = true)]
    rpm: Option<Value>,
    /// Tokens a minute
    #[arg(long, value_name = "N", value_parser = count, allow_negative_numbers = true)]
    tpm: Option<Value>,
    /// Requests at one time
    #[arg(long, value_name = "N", value_parser = count, allow_negative_numbers = true)]
    concurrency: Option<Value>,
    /// Such as 5000000/day. The period is day, week, month or total. Repeatable
    #[arg(long, value_name = "N/PER", value_parser = token_budget)]
    token_budget: Vec<Value>,
    /// Such as 25.00/month. Repeatable
    #[arg(long, value_name = "AMOUNT/PER", value_parser = cost_budget)]
    cost_budget: Vec<Value>,
    /// All the limits, as the admin API takes them. The flags above apply on top
    #[arg(long, value_name = "JSON", value_parser = super::json_value)]
    limits: Option<Value>,
}

impl LimitFlags {
    /// The new limits, if a flag was given. What no flag names stays as `present` has it.
    pub fn over(
        self,
        present: impl FnOnce() -> anyhow::Result<Value>,
    ) -> anyhow::Result<Option<Value>> {
        let rates = super::body([
            ("requests_per_minute", self.rpm),
            ("tokens_per_minute", self.tpm),
            ("concurrency", self.concurrency),
        ]);
        let tokens = self.token_budget.into_iter().map(|budget| ("tokens", budget));
        let changes = tokens
            .chain(self.cost_budget.into_iter().map(|budget| ("cost", budget)))
            .collect::<Vec<_>>();
        if rates.is_empty() && changes.is_empty() {
            return Ok(self.limits);
        }
        let mut limits = match self.limits.map_or_else(present, Ok)? {
            Value::Object(limits) => limits,
            Value::Null => Default::default(),
            _ => anyhow::bail!("--limits must be a JSON object"),
        };
        limits.extend(rates);
        let mut budgets = items(limits.get("budgets").unwrap_or(&Value::Null)).to_vec();
        for (unit, change) in changes {
            let is_same =
                |budget: &Value| budget["per"] == change["per"] && !budget[unit].is_null();
            let same = (0..budgets.len()).filter(|&at| is_same(&budgets[at])).collect::<Vec<_>>();
            match (&same[..], &change[unit]) {
                ([], Value::Null) => {
                    anyhow::bail!("there is no budget of {unit} per {}", cell(&change["per"]))
                }
                ([], _) => budgets.push(change),
                (&[at], Value::Null) => drop(budgets.remove(at)),
                (&[at], amount) => budgets[at][unit] = amount.clone(),
                _ => anyhow::bail!(
                    "there are several budgets of {unit} per {}; set them with --limits",
                    cell(&change["per"])
                ),
            }
        }
        limits.insert("budgets".into(), budgets.into());
        Ok(Some(limits.into()))
    }
}

fn count(text: &str) -> Result<Value, &'static str> {
    match text {
        "none" => Ok(Value::Null),
        _ => text.parse::<u64>().map(Value::from).map_err(|_| "expected a whole number, or none"),
    }
}

fn token_budget(text: &str) -> Result<Value, &'static str> {
    let (amount, per) =
        text.split_once('/').ok_or("expected a number and a period, such as 5000000/day")?;
    Ok(json!({"tokens": count(amount)?, "per": per}))
}

fn cost_budget(text: &str) -> Result<Value, &'static str> {
    let (amount, per) =
        text.split_once('/').ok_or("expected an amount and a period, such as 25.00/month")?;
    Ok(json!({"cost": super::or_none(amount.into()), "per": per}))
}

pub(super) fn limits_column() -> Column<'static> {
    Column::of("LIMITS", |row| {
        let limits = &row["limits"];
        let of_parts = parts(limits)
            .into_iter()
            .map(|(name, limits)| format!("{name}: {}", described(limits)));
        let all: Vec<_> =
            [described(limits)].into_iter().filter(|own| !own.is_empty()).chain(of_parts).collect();
        if all.is_empty() { "-".into() } else { all.join("; ") }
    })
}

fn described(limits: &Value) -> String {
    let rates =
        [("requests_per_minute", "rpm"), ("tokens_per_minute", "tpm"), ("concurrency", "at once")];
    let rates =
        rates.iter().filter_map(|(name, unit)| Some(format!("{} {unit}", limits.get(name)?)));
    rates.chain(items(&limits["budgets"]).iter().map(named)).collect::<Vec<_>>().join(", ")
}

/// The members of limits, or of a quota, that are for each end user, a model or a tag.
fn parts(whole: &Value) -> Vec<(String, &Value)> {
    let named =
        [("per_model", "model"), ("per_tag", "tag")].into_iter().flat_map(|(member, kind)| {
            whole[member]
                .as_object()
                .into_iter()
                .flatten()
                .map(move |(name, part)| (format!("{kind} {name}"), part))
        });
    whole
        .get("per_end_user")
        .map(|part| ("each end user".into(), part))
        .into_iter()
        .chain(named)
        .collect()
}

pub(super) fn models_column() -> Column<'static> {
    Column::of("MODELS", |row| match &row["models"] {
        Value::Null => "all".into(),
        names if items(names).is_empty() => "none".into(),
        names => cell(names),
    })
}

/// Each budget with what is spent and held, after a blank line. Nothing if there are none.
pub(super) fn quota_status(quota: &Value) -> String {
    let columns = [
        Column::text("BUDGET", "/title"),
        Column::figure("SPENT", "/spent"),
        Column::figure("HELD", "/held"),
        Column::figure("REMAINING", "/remaining"),
        Column::text("RESETS", "/resets_at"),
    ];
    let of_parts = parts(quota).into_iter().map(|(name, part)| (format!(" for {name}"), part));
    let mut budgets = Vec::new();
    for (qualifier, status) in [(String::new(), quota)].into_iter().chain(of_parts) {
        for mut budget in items(&status["budgets"]).iter().cloned() {
            budget["title"] = (named(&budget) + &qualifier).into();
            budgets.push(budget);
        }
    }
    match &budgets[..] {
        [] => String::new(),
        budgets => format!("\n\n{}", Table::new(columns).lines(budgets)),
    }
}

fn named(budget: &Value) -> String {
    let amount = match (&budget["cost"], budget["count_cached"] == false) {
        (Value::Null, true) => format!("{} uncached tokens", budget["tokens"]),
        (Value::Null, false) => format!("{} tokens", budget["tokens"]),
        (cost, _) => cell(cost),
    };
    let softness = if budget["enforce"] == false { " (warns)" } else { "" };
    format!("{amount}/{}{softness}", cell(&budget["per"]))
}
