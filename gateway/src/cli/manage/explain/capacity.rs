//! `tacho capacity`.

use serde_json::Value;

use super::{paragraphs, text};
use crate::cli::manage::client::Target;
use crate::cli::manage::table::{Column, Table, items, percent};
use crate::cli::manage::{Common, ModelAndUpstream, Period};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho capacity
  tacho capacity --model chat --upstream gpu-1 --from 2026-12-01")]
pub struct Options {
    #[command(flatten)]
    of: ModelAndUpstream,
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    common: Common,
}

pub fn run(Options { of, period, common }: Options) -> anyhow::Result<()> {
    let target = of.narrowing(Target::new(&["capacity"]));
    let report = common.connect()?.get(&period.narrowing(target))?;
    common.show(&report, |report| paragraphs(report, "No such model has an `slo`.", describe));
    Ok(())
}

fn describe(capacity: &Value) -> String {
    let field = |name: &str| text(&capacity[name]);
    let mut lines = vec![format!(
        "{} on {}. Requests: {}. Goodput: {}.",
        field("model"),
        field("upstream"),
        field("requests"),
        percent(&capacity["goodput"])
    )];
    let at_once = |level: &Value| match (&level["concurrency"], &level["up_to"]) {
        (lowest, highest) if lowest == highest => text(lowest),
        (lowest, highest) => format!("{lowest}-{highest}"),
    };
    let counts = ["requests", "met", "slow", "failed", "abandoned", "refused"]
        .map(|name| Column::figure(&name.to_uppercase(), &format!("/{name}")));
    let goodput = Column::of("GOODPUT", |level| percent(&level["goodput"])).aligned_right();
    let columns =
        [Column::of("AT ONCE", at_once).aligned_right()].into_iter().chain(counts).chain([goodput]);
    let levels = items(&capacity["levels"]);
    lines.extend((!levels.is_empty()).then(|| Table::new(columns).lines(levels)));
    lines.push(match capacity["unknown"] {
        Value::Null => format!(
            "It holds at {} and breaks at {}. Lately it has had {} at once, so its headroom is {}. Set `concurrency = {}`.",
            field("holds_at"),
            field("breaks_at"),
            field("recent_concurrency"),
            field("headroom"),
            field("concurrency"),
        ),
        _ => format!("Its capacity is unknown. {}", field("unknown")),
    });
    lines.join("\n")
}
