//! `tacho usage close` and `tacho usage statements`.

use serde_json::{Value, json};
use tacho_store::ledger::statements::Month;

use super::Common;
use super::client::{Client, Target};
use super::table::{Column, Table, cell, items, table};

#[derive(clap::Args)]
pub(super) struct Close {
    /// The month, such as 2026-12
    #[arg(value_name = "YYYY-MM", required_unless_present = "month_flag")]
    month: Option<Month>,
    /// The month, as `tacho usage` takes it
    #[arg(long = "month", value_name = "YYYY-MM", conflicts_with = "month")]
    month_flag: Option<Month>,
    /// The zone in which the month begins and ends
    #[arg(long, value_name = "ZONE", default_value = "UTC")]
    tz: String,
    /// Show the statement as it would be, and close nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub(super) struct Show {
    /// Show the statement with this id, or of this month
    #[arg(value_name = "ID")]
    statement: Option<String>,
    /// Show this tenant's rows
    #[arg(long, value_name = "NAME", requires = "statement")]
    tenant: Option<String>,
    /// Print CSV, with every row
    #[arg(long, conflicts_with = "json", requires = "statement")]
    csv: bool,
}

impl Close {
    pub fn run(self, client: &Client, common: &Common) -> anyhow::Result<()> {
        let body = json!({"month": self.month.or(self.month_flag), "tz": self.tz, "dry_run": self.dry_run});
        common.show(&client.call("POST", &Target::new(&["statements"]), body)?, totals);
        Ok(())
    }
}

impl Show {
    pub fn run(self, client: &Client, common: &Common) -> anyhow::Result<()> {
        let Some(name) = &self.statement else {
            let all = client.list(&Target::new(&["statements"]), 1_000, usize::MAX)?;
            common.show(&all, |all| table(summary_columns(), all));
            return Ok(());
        };
        let target = Target::new(&["statements", name]).with("tenant", self.tenant.as_ref());
        if self.csv {
            return client.print(&target.with("format", Some("csv")));
        }
        common.show(&client.get(&target)?, if self.tenant.is_some() { rows } else { totals });
        Ok(())
    }
}

fn summary_columns() -> [Column<'static>; 7] {
    [
        Column::text("ID", "/id"),
        Column::text("MONTH", "/month"),
        Column::text("ZONE", "/tz"),
        Column::figure("TOTAL", "/total"),
        Column::text("CURRENCY", "/currency"),
        Column::text("CLOSED", "/closed_at"),
        Column::text("BY", "/actor"),
    ]
}

fn heading(statement: &Value) -> String {
    let [month, tz, total, currency] =
        ["month", "tz", "total", "currency"].map(|name| cell(&statement[name]));
    let state = statement["id"]
        .as_str()
        .map_or("is not closed, and would be".into(), |id| format!("is closed as {id}, at"));
    format!("{month} in {tz} {state} {total} {currency}.")
}

fn totals(statement: &Value) -> String {
    let corrected = |tenant: &Value| {
        let mut months: Vec<Value> =
            items(&tenant["rows"]).iter().map(|row| row["corrects"].clone()).collect();
        months.retain(|month| !month.is_null());
        months.dedup();
        cell(&months.into())
    };
    let columns = [
        Column::text("TENANT", "/tenant"),
        Column::figure("REQUESTS", "/requests"),
        Column::figure("UNPRICED", "/unpriced_requests"),
        Column::figure("TOTAL", "/total"),
        Column::of("CORRECTS", corrected),
    ];
    format!("{}\n\n{}", heading(statement), Table::new(columns).lines(items(&statement["tenants"])))
}

fn rows(statement: &Value) -> String {
    let tenant = &statement["tenants"][0];
    let columns = [
        Column::text("MODEL", "/served_model"),
        Column::text("UNIT", "/unit"),
        Column::figure("QUANTITY", "/quantity"),
        Column::figure("AMOUNT", "/amount"),
        Column::text("CORRECTS", "/corrects"),
    ];
    let rows = Table::new(columns).lines(items(&tenant["rows"]));
    format!("{}\n\n{rows}", heading(statement))
}
