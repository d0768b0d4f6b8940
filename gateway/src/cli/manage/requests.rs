//! `tacho requests`.

use std::time::Duration;

use clap::builder::PossibleValuesParser;
use serde_json::{Value, json};
use strum::VariantNames;
use tacho_core::meter::receipt::Outcome;

use super::client::{Client, Target, Unreachable};
use super::table::{Column, Table, cell, items, table};
use super::{Common, Filters};
use crate::cli::{print_line, try_print_line};

const POLL_INTERVAL: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho requests --tenant default --outcome failed --limit 50
  tacho requests --follow --min-ttft-ms 2000
  tacho requests show REQUEST_ID
  tacho requests active")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    search: Search,
    #[command(flatten)]
    common: Common,
}

#[derive(Default, PartialEq, clap::Args)]
struct Search {
    /// Go on to show each request as it ends. With --json, each is one line
    #[arg(long, short)]
    follow: bool,
    /// How many of the latest to show [default: 20]
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    of: Filters,
    /// Only those that ended so
    #[arg(long, value_parser = PossibleValuesParser::new(Outcome::VARIANTS))]
    outcome: Option<String>,
    /// Only those that took this long to their first token
    #[arg(long, value_name = "MS")]
    min_ttft_ms: Option<f64>,
    /// From this date or RFC 3339 time
    #[arg(long, value_name = "WHEN")]
    from: Option<String>,
    /// Until just before this one
    #[arg(long, value_name = "WHEN")]
    to: Option<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show one receipt, whole
    Show { id: String },
    /// List the requests that are running now
    Active {
        /// Only this tenant's
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
    },
    /// Stop a running request. It is charged for what it has used
    Stop { id: String },
    /// List the latest requests that were refused, and why
    Refused {
        /// Only this tenant's
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// How many of the latest to show
        #[arg(long, short = 'n', value_name = "N", default_value = "20")]
        limit: std::num::NonZeroUsize,
    },
}

pub fn run(Options { action, search, common }: Options) -> anyhow::Result<()> {
    anyhow::ensure!(
        action.is_none() || search == Search::default(),
        "give the flags after the command's name"
    );
    let client = common.connect()?;
    let list = |name: &str, tenant: Option<String>, most: usize, columns: &[(&str, &str)]| {
        let columns = columns.iter().map(|(title, name)| Column::text(title, format!("/{name}")));
        common.show(
            &client.list(&Target::new(&[name]).with("tenant", tenant), 1_000, most)?,
            |list| table(columns, list),
        );
        Ok(())
    };
    match action {
        None if search.follow => follow(&client, &search, common.json),
        None => {
            common.show(&search.latest(&client)?, |list| table(columns(), list));
            Ok(())
        }
        Some(Action::Show { id }) => {
            print_line(format_args!("{:#}", client.get(&Target::new(&["requests", &id]))?));
            Ok(())
        }
        Some(Action::Stop { id }) => {
            client.call("DELETE", &Target::new(&["active", &id]), Value::Null)?;
            common.show(&json!({"stopped": id}), |_| format!("Stopped {id}."));
            Ok(())
        }
        Some(Action::Active { tenant }) => list(
            "active",
            tenant,
            usize::MAX,
            &[
                ("ID", "id"),
                ("TENANT", "tenant"),
                ("KEY", "key_id"),
                ("MODEL", "model"),
                ("UPSTREAM", "upstream"),
                ("MS", "elapsed_ms"),
            ],
        ),
        Some(Action::Refused { tenant, limit }) => list(
            "refusals",
            tenant,
            limit.get(),
            &[
                ("AT", "at"),
                ("TENANT", "tenant"),
                ("STATUS", "status"),
                ("CODE", "code"),
                ("WHY", "message"),
            ],
        ),
    }
}

impl Search {
    fn target(&self, list: &str) -> Target {
        (self.of.narrowing(Target::new(&[list])))
            .with("outcome", self.outcome.as_ref())
            .with("min_ttft_ms", self.min_ttft_ms)
            .with("from", self.from.as_ref())
            .with("to", self.to.as_ref())
    }

    fn latest(&self, client: &Client) -> anyhow::Result<Value> {
        match self.limit.unwrap_or(20) {
            0 => Ok(json!({"data": [], "next": null})),
            most => client.list(&self.target("requests"), 1_000, most),
        }
    }
}

/// Ends when nobody reads any more. It waits out a restart of the gateway, and misses nothing.
fn follow(client: &Client, search: &Search, as_json: bool) -> anyhow::Result<()> {
    let feed = |after: &str| {
        client.get(&search.target("feed").with("after", Some(after)).with("limit", Some(1_000)))
    };
    // The place is taken first, so a request that ends meanwhile comes twice rather than never.
    let mut after = cell(&feed("now")?["next"]);
    let earlier = items(&search.latest(client)?["data"]).iter().rev().cloned().collect::<Vec<_>>();
    let mut table = Table::new(columns());
    let mut print = |receipts: &[Value]| {
        if as_json {
            receipts.iter().all(try_print_line)
        } else {
            receipts.is_empty() || try_print_line(table.lines(receipts))
        }
    };
    let mut is_read = print(&earlier);
    let mut is_away = false;
    while is_read {
        let page = match feed(&after) {
            Err(error) if error.is::<Unreachable>() => {
                if !std::mem::replace(&mut is_away, true) {
                    eprintln!("The gateway has gone. Waiting for it to come back.");
                }
                json!({"next": after})
            }
            answer => answer.inspect(|_| is_away = false)?,
        };
        let is_new = |receipt: &&Value| earlier.iter().all(|shown| shown["id"] != receipt["id"]);
        is_read = print(&items(&page["data"]).iter().filter(is_new).cloned().collect::<Vec<_>>());
        after = cell(&page["next"]);
        if items(&page["data"]).len() < 1_000 {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
    Ok(())
}

fn columns() -> [Column<'static>; 10] {
    let tokens = |title, kind: &'static str| {
        let count = move |receipt: &Value| {
            let is_estimate = receipt["tokens"]["source"] == "estimated"
                || items(&receipt["flags"]).contains(&json!(format!("{kind}_estimated")));
            format!("{}{}", if is_estimate { "~" } else { "" }, cell(&receipt["tokens"][kind]))
        };
        Column::of(title, count).aligned_right()
    };
    [
        Column::text("STARTED", "/started_at"),
        Column::text("TENANT", "/tenant"),
        Column::text("MODEL", "/model"),
        Column::text("OUTCOME", "/outcome"),
        tokens("INPUT", "input"),
        tokens("OUTPUT", "output"),
        Column::figure("TTFT MS", "/latency/ttft_ms"),
        Column::figure("ITL MS", "/latency/itl_ms/mean"),
        Column::money("COST", "/cost"),
        Column::text("ID", "/id"),
    ]
}
