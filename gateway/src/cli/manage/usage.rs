//! `tacho usage`.

use jiff::ToSpan;
use jiff::civil::Date;
use serde_json::Value;
use tacho_store::ledger::usage::Dimension;

use super::client::{Client, Target};
use super::table::{Column, cell, details, items, table};
use super::{Common, body, statements};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho usage --month 2026-12 --tz Europe/Paris
  tacho usage --tenant default --group-by day,model --from 2026-12-01
  tacho usage --month 2026-12 --group-by tenant,tag:team --csv
  tacho usage adjust --tenant default --cost -1.50 --reason 'outage credit'
  tacho usage close 2026-11 --tz Europe/Paris --dry-run")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    report: ReportOptions,
    #[command(flatten)]
    common: Common,
}

#[derive(Default, PartialEq, clap::Args)]
struct ReportOptions {
    /// With commas between: tenant, key, end_user, session, tag, tag:NAME, model, served_model, upstream, unit, hour, day, month.
    /// An empty value gives one total [default: tenant]
    #[arg(long, short, value_name = "NAMES")]
    group_by: Option<String>,
    /// One calendar month, such as 2026-12 [default: all time]
    #[arg(long, value_name = "YYYY-MM", value_parser = month, conflicts_with_all = ["from", "to"])]
    month: Option<Date>,
    /// From this date or RFC 3339 time
    #[arg(long, value_name = "WHEN")]
    from: Option<String>,
    /// Until just before this one
    #[arg(long, value_name = "WHEN")]
    to: Option<String>,
    /// The zone of hours, days and months [default: UTC]
    #[arg(long, value_name = "ZONE")]
    tz: Option<String>,
    #[command(flatten)]
    of: super::Filters,
    /// Only what has this tag
    #[arg(long, value_name = "NAME=VALUE")]
    tag: Option<String>,
    /// Print CSV, with every figure
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print FOCUS, the CSV that FinOps tools read
    #[arg(long, conflicts_with_all = ["json", "csv"])]
    focus: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Correct tokens or cost, up or down. It counts in reports and in budgets
    Adjust(Box<Correction>),
    /// List the corrections, newest first
    Adjustments {
        /// Only this tenant's
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
    },
    /// Close a month: freeze each tenant's totals in a statement
    Close(statements::Close),
    /// List the closed months, or show one statement
    Statements(statements::Show),
}

#[derive(clap::Args)]
struct Correction {
    /// Whose usage it corrects
    #[arg(long, value_name = "NAME")]
    tenant: String,
    /// Count it for this key too
    #[arg(long, value_name = "ID")]
    key: Option<String>,
    /// Put it down to this end user
    #[arg(long, value_name = "NAME")]
    end_user: Option<String>,
    /// Put it down to this model
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Tokens to add, or with a minus sign to take away
    #[arg(long, value_name = "N", allow_negative_numbers = true, required_unless_present = "cost")]
    tokens: Option<i64>,
    /// Cost to add, or with a minus sign to take away
    #[arg(long, value_name = "AMOUNT", allow_negative_numbers = true)]
    cost: Option<String>,
    /// Why
    #[arg(long, value_name = "TEXT")]
    reason: String,
    /// Your own name for it. A second with the same one is refused
    #[arg(long, value_name = "TEXT")]
    reference: Option<String>,
    /// The date or RFC 3339 time at which it counts [default: now]
    #[arg(long, value_name = "WHEN")]
    at: Option<String>,
}

pub fn run(Options { action, report, common }: Options) -> anyhow::Result<()> {
    anyhow::ensure!(
        action.is_none() || report == ReportOptions::default(),
        "give the flags after the command's name"
    );
    let client = common.connect()?;
    let adjustments = Target::new(&["adjustments"]);
    match action {
        None => return report.print(&client, &common),
        Some(Action::Close(close)) => return close.run(&client, &common),
        Some(Action::Statements(show)) => return show.run(&client, &common),
        Some(Action::Adjust(correction)) => {
            let made = client.call("POST", &adjustments, correction.into_body())?;
            common.show(&made, |made| details(adjustment_columns(), made))
        }
        Some(Action::Adjustments { tenant }) => {
            let all = client.list(&adjustments.with("tenant", tenant), 1_000, usize::MAX)?;
            common.show(&all, |all| table(adjustment_columns(), all))
        }
    }
    Ok(())
}

impl ReportOptions {
    fn print(self, client: &Client, common: &Common) -> anyhow::Result<()> {
        let group_by = self.group_by.unwrap_or("tenant".into());
        let [first, next] =
            [0, 1].map(|ahead| Some(self.month?.saturating_add(ahead.months()).to_string()));
        let target = (self.of.narrowing(Target::new(&["usage"])))
            .with("group_by", Some(&group_by))
            .with("from", first.or(self.from))
            .with("to", next.or(self.to))
            .with("tz", self.tz)
            .with("tag", self.tag);
        if self.csv || self.focus {
            return client
                .print(&target.with("format", Some(if self.focus { "focus" } else { "csv" })));
        }
        let report = client.list(&target, 100_000, usize::MAX)?;
        common.show(&report, |report| table(report_columns(&group_by, report), report));
        Ok(())
    }
}

impl Correction {
    fn into_body(self) -> Value {
        let text = |text: Option<String>| text.map(Value::from);
        let fields = body([
            ("tenant", Some(self.tenant.into())),
            ("key_id", text(self.key)),
            ("end_user", text(self.end_user)),
            ("model", text(self.model)),
            ("tokens", self.tokens.map(Value::from)),
            ("cost", text(self.cost)),
            ("reason", Some(self.reason.into())),
            ("reference", text(self.reference)),
            ("at", text(self.at)),
        ]);
        fields.into()
    }
}

fn month(text: &str) -> Result<Date, &'static str> {
    format!("{text}-01").parse().map_err(|_| "expected a year and a month, such as 2026-12")
}

/// The figures that qualify the others are shown only where some row has them.
fn report_columns(group_by: &str, report: &Value) -> Vec<Column<'static>> {
    let dimensions = group_by.split(',').filter_map(|name| name.parse::<Dimension>().ok());
    let labels = dimensions.flat_map(|dimension| {
        let name = dimension.to_string();
        let companion = match dimension {
            Dimension::Key => Some(Column::text("KEY NAME", "/key_name")),
            Dimension::Unit => Some(Column::figure("QUANTITY", "/quantity")),
            _ => None,
        };
        [Column::of(&name.to_uppercase(), move |row| cell(&row[&name]))]
            .into_iter()
            .chain(companion)
    });
    let cost = format!("COST ({})", cell(&report["currency"]));
    let figures = [
        ("REQUESTS", "requests", true),
        ("INPUT", "input_tokens", true),
        ("CACHED", "cached_input_tokens", true),
        ("CACHE UNKNOWN", "cached_unknown_tokens", false),
        ("OUTPUT", "output_tokens", true),
        ("ESTIMATED IN", "estimated_input_tokens", false),
        ("ESTIMATED OUT", "estimated_output_tokens", false),
        ("ADJUSTED", "adjusted_tokens", false),
        ("UNPRICED", "unpriced_requests", false),
        ("WITH UNPRICED USAGE", "unpriced_usage_requests", false),
    ];
    let is_used = |name: &str| items(&report["data"]).iter().any(|row| row[name] != 0);
    let figures = figures.iter().filter(|(_, name, always)| *always || is_used(name));
    let figures = figures.map(|(title, name, _)| Column::figure(title, &format!("/{name}")));
    let has_amount = |name: &str| {
        items(&report["data"])
            .iter()
            .any(|row| row[name].as_str().is_some_and(|amount| amount != "0.00"))
    };
    let costs = [
        Some(Column::money(&cost, "/cost")),
        has_amount("unpriced_usage_cost")
            .then(|| Column::money("AT NEAREST RATES", "/unpriced_usage_cost")),
        has_amount("provider_cost")
            .then(|| Column::money("PROVIDERS' OWN (USD)", "/provider_cost")),
    ];
    labels.chain(figures).chain(costs.into_iter().flatten()).collect()
}

fn adjustment_columns() -> [Column<'static>; 9] {
    [
        Column::text("ID", "/id"),
        Column::text("AT", "/at"),
        Column::text("TENANT", "/tenant"),
        Column::text("KEY", "/key_id"),
        Column::figure("TOKENS", "/tokens"),
        Column::money("COST", "/cost"),
        Column::text("CORRECTS", "/corrects"),
        Column::text("BY", "/actor"),
        Column::text("REASON", "/reason"),
    ]
}
