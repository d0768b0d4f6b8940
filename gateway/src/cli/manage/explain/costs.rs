//! `tacho costs`.

use serde_json::Value;

use super::{GROUPINGS, paragraphs, text};
use crate::cli::manage::client::Target;
use crate::cli::manage::table::{Column, Table, items, percent};
use crate::cli::manage::{Common, Period};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho costs
  tacho costs --upstream gpu-1 --group-by key --from 2026-12-01")]
pub struct Options {
    /// What the cost is shared among
    #[arg(long, value_parser = GROUPINGS, default_value = "tenant")]
    group_by: String,
    /// Only the upstream of this name
    #[arg(long, value_name = "NAME")]
    upstream: Option<String>,
    /// A priced model, or a key of the catalogue, for the break-even
    #[arg(long, value_name = "MODEL")]
    compare: Option<String>,
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    common: Common,
}

pub fn run(Options { group_by, upstream, compare, period, common }: Options) -> anyhow::Result<()> {
    let target = Target::new(&["costs"])
        .with("group_by", Some(&group_by))
        .with("upstream", upstream)
        .with("compare", compare);
    let report = common.connect()?.get(&period.narrowing(target))?;
    common.show(&report, |report| {
        let currency = text(&report["currency"]);
        paragraphs(report, "No such upstream has an `hourly_cost`.", |upstream| {
            describe(upstream, &group_by, &currency)
        })
    });
    Ok(())
}

fn describe(upstream: &Value, group_by: &str, currency: &str) -> String {
    let name = |row: &Value| {
        row["name"].as_str().map_or_else(|| format!("({})", text(&row["kind"])), String::from)
    };
    let columns = [
        Column::of(&group_by.to_uppercase(), name),
        Column::figure("REQUESTS", "/requests"),
        Column::figure("INPUT", "/input_tokens"),
        Column::figure("OUTPUT", "/output_tokens"),
        Column::figure("SECONDS", "/seconds"),
        Column::money("COST", "/cost"),
    ];
    let mut lines = vec![
        format!(
            "{} cost {} {currency}. Busy: {}.",
            text(&upstream["upstream"]),
            text(&upstream["cost"]),
            percent(&upstream["utilization"])
        ),
        Table::new(columns).lines(items(&upstream["rows"])),
    ];
    for (label, rates) in [
        ("as it is", &upstream["per_million"]),
        ("at full use", &upstream["at_full_use"]["per_million"]),
    ] {
        if !rates.is_null() {
            let [input, output, blended] =
                ["input", "output", "blended"].map(|kind| text(&rates[kind]));
            lines.push(format!(
                "A million tokens, {label}: input {input}, output {output}, blended {blended}."
            ));
        }
    }
    let break_even = &upstream["break_even"];
    if let Some(multiple) = break_even["traffic_multiple"].as_f64() {
        lines.push(format!(
            "On {} this would have cost {} {currency}. They break even at {multiple} times the traffic: {} requests an hour. Share of full use: {}.",
            text(&break_even["model"]),
            text(&break_even["hosted_cost"]),
            text(&break_even["requests_per_hour"]),
            percent(&break_even["share_of_full_use"]),
        ));
    }
    lines.extend(items(&upstream["unknown"]).iter().map(text));
    lines.join("\n")
}
