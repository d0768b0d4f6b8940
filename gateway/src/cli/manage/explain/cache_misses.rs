//! `tacho cache-misses`.

use serde_json::Value;

use super::{GROUPINGS, heading, text};
use crate::cli::manage::client::Target;
use crate::cli::manage::table::{Column, items, table};
use crate::cli::manage::{Common, Filters, Period};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho cache-misses
  tacho cache-misses --tenant default --group-by key --from 2026-12-01")]
pub struct Options {
    /// What each cause is added up for
    #[arg(long, value_parser = GROUPINGS, default_value = "tenant")]
    group_by: String,
    #[command(flatten)]
    of: Filters,
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    common: Common,
}

pub fn run(Options { group_by, of, period, common }: Options) -> anyhow::Result<()> {
    let target = Target::new(&["cache-misses"]).with("group_by", Some(&group_by));
    let report = common.connect()?.get(&period.narrowing(of.narrowing(target)))?;
    let cause = |row: &Value| match &row["reason"] {
        Value::Null => text(&row["cause"]),
        reason => format!("{} ({})", text(&row["cause"]), text(reason)),
    };
    let columns = [
        Column::text(&group_by.to_uppercase(), "/name"),
        Column::of("CAUSE", cause),
        Column::figure("REQUESTS", "/requests"),
        Column::figure("LOST TOKENS", "/lost_tokens"),
        Column::figure("LOST MS", "/lost_ms"),
        Column::money("LOST COST", "/lost_cost"),
        Column::money("A DAY", "/lost_cost_per_day"),
        Column::text("EXAMPLE", "/example"),
    ];
    common.show(&report, |report| {
        if items(&report["data"]).is_empty() {
            return "No request matches in that time.".into();
        }
        let rest = if report["truncated"] == true {
            "\nThe rows that lost less are left out."
        } else {
            ""
        };
        format!("{}\n{}{rest}", heading(report), table(columns, report))
    });
    Ok(())
}
