//! `tacho explain`, and the reports that rank what it finds.

pub(in crate::cli) mod cache_misses;
pub(in crate::cli) mod capacity;
pub(in crate::cli) mod costs;

use serde_json::Value;

use super::Common;
use super::client::Target;
use super::table::{cell, items, plain};

const GROUPINGS: [&str; 3] = ["tenant", "key", "model"];

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho explain REQUEST_ID")]
pub struct Options {
    /// The reply's x-request-id. The request may be running, or have been refused
    id: String,
    #[command(flatten)]
    common: Common,
}

pub fn run(Options { id, common }: Options) -> anyhow::Result<()> {
    let explanation =
        common.connect()?.get(&Target::new(&["requests", id.trim(), "explanation"]))?;
    let line = |sentence: &Value| {
        let label = if sentence["inference"] == true { "Inferred: " } else { "" };
        format!("{label}{}", text(&sentence["text"]))
    };
    common.show(&explanation, |explanation| {
        items(&explanation["sentences"]).iter().map(line).collect::<Vec<_>>().join("\n")
    });
    Ok(())
}

fn text(value: &Value) -> String {
    plain(&cell(value))
}

/// A heading with the report's period, and a paragraph for each of its entries.
fn paragraphs(report: &Value, if_empty: &str, describe: impl Fn(&Value) -> String) -> String {
    let entries = items(&report["data"]);
    if entries.is_empty() {
        return if_empty.into();
    }
    [heading(report)]
        .into_iter()
        .chain(entries.iter().map(describe))
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn heading(report: &Value) -> String {
    format!("Inferred from the requests of {} to {}.", text(&report["from"]), text(&report["to"]))
}
