//! `tacho cluster`.

use anyhow::Context;
use serde_json::{Value, json};
use tacho_store::cluster::import;

use super::Common;
use super::client::Target;
use super::table::{Column, cell, table};
use crate::config::LogFormat;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho cluster
  tacho cluster import --config cluster.toml --data-dir /var/lib/tacho")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the replicas, and whether the two stores can be reached (the default)
    Status,
    /// Copy all the data of a single node that is stopped into the new database that --config names
    Import,
}

pub fn run(Options { action, common }: Options) -> anyhow::Result<()> {
    match action.unwrap_or(Action::Status) {
        Action::Status => common.show(&common.connect()?.get(&Target::new(&["cluster"]))?, status),
        Action::Import => import_node(&common)?,
    }
    Ok(())
}

fn status(cluster: &Value) -> String {
    if cluster["replica"].is_null() {
        return "This is a single node. It has no [cluster].".into();
    }
    let state = |store: &str| match &cluster[store]["cause"] {
        Value::Null => "up".into(),
        cause => format!("down ({})", cell(cause)),
    };
    let columns = [
        Column::text("NAME", "/name"),
        Column::of("STATE", |replica| if replica["up"] == true { "up" } else { "lost" }.into()),
        Column::text("VERSION", "/version"),
        Column::text("STARTED", "/started_at"),
        Column::text("SEEN", "/seen_at"),
        Column::figure("OUTBOX", "/waiting_receipts"),
    ];
    let replica = cell(&cluster["replica"]);
    let postgres = state("postgres");
    let valkey = state("valkey");
    let stores = format!("From {replica}, PostgreSQL is {postgres} and Valkey is {valkey}.");
    if cluster["postgres"]["up"] == true {
        format!("{stores}\n\n{}", table(columns, &json!({"data": cluster["replicas"]})))
    } else {
        stores
    }
}

fn import_node(common: &Common) -> anyhow::Result<()> {
    let config = common.location.config_of_stores()?;
    let folder = common.location.data_dir()?;
    crate::cli::start_log(LogFormat::Text)?;
    let settings = config.for_store()?;
    let replica = settings.replica.context("name a file that has [cluster], with --config")?;
    let copied = import(&folder, &settings.currency, &replica.postgres)
        .with_context(|| format!("cannot import {}", folder.display()))?;
    let rows = copied
        .as_ref()
        .map(|tables| tables.iter().map(|(table, count)| (*table, *count)).collect::<Value>());
    common.show(&json!({"copied": rows}), |_| match &copied {
        None => format!("The cluster has all of {} already.", folder.display()),
        Some(tables) => {
            let lines = tables.iter().map(|(table, count)| format!("  {table:<12}{count:>12}\n"));
            let from = folder.display(); let lines = lines.collect::<String>();
            format!("Copied {from}, whose data is left as it was:\n\n{lines}\nThe replicas may start now.")
        }
    });
    Ok(())
}
