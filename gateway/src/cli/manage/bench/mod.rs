//! `tacho bench`.

mod sweep;

use anyhow::{Context, bail};
use serde_json::Value;

use super::client::{Client, Target};
use super::table::{Column, cell, details, items, plain, table};
use super::{Common, body};
use crate::upstream::Workload;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho bench
  tacho bench chat --upstream gpu-1 --max-tokens 256
  tacho bench --list
  tacho bench --url http://127.0.0.1:8080 --concurrency 1,4,16")]
pub struct Options {
    /// It may be left out if there is only one
    model: Option<String>,
    /// The most tokens of each reply
    #[arg(long, value_name = "N", default_value_t = Workload::USUAL_TOKENS, value_parser = clap::value_parser!(u32).range(1..=Workload::MOST_TOKENS.into()))]
    max_tokens: u32,
    /// Which of the model's upstreams [default: the least busy]
    #[arg(long, value_name = "NAME", conflicts_with = "url")]
    upstream: Option<String>,
    /// Show the latest stored results, and run nothing
    #[arg(long, conflicts_with_all = ["model", "upstream", "url"])]
    list: bool,
    #[command(flatten)]
    sweep: sweep::Options,
    #[command(flatten)]
    common: Common,
}

pub fn run(
    Options { model, max_tokens, upstream, list, sweep, common }: Options,
) -> anyhow::Result<()> {
    if sweep.url.is_some() {
        return crate::cli::block_on(sweep::run(sweep, model, max_tokens, &common));
    }
    let client = common.connect()?;
    let target = Target::new(&["benchmarks"]);
    if list {
        common.show(&client.list(&target, 50, 50)?, |page| match items(&page["data"]) {
            [] => "No benchmark has been run.".into(),
            _ => table(columns(), page),
        });
        return Ok(());
    }
    let model = model.map_or_else(|| only_model(served_models(&client)?), Ok)?;
    let order = [
        ("model", Some(model.into())),
        ("max_tokens", Some(max_tokens.into())),
        ("upstream", upstream.map(Value::from)),
    ];
    common.show(&client.call("POST", &target, body(order))?, |result| details(columns(), result));
    Ok(())
}

fn served_models(client: &Client) -> anyhow::Result<Vec<String>> {
    let upstreams = client.list(&Target::new(&["upstreams"]), 1_000, usize::MAX)?;
    Ok(items(&upstreams["data"])
        .iter()
        .flat_map(|upstream| items(&upstream["models"]))
        .map(cell)
        .collect())
}

fn only_model(mut names: Vec<String>) -> anyhow::Result<String> {
    names.sort_unstable();
    names.dedup();
    if names.len() > 1 {
        names.truncate(10);
        bail!("name a model, such as one of these: {}", plain(&names.join(", ")));
    }
    names
        .pop()
        .context("no model is listed; name one, and for a server that needs a key give --key-env")
}

fn columns() -> [Column<'static>; 9] {
    [
        Column::text("TIME", "/at"),
        Column::text("MODEL", "/model"),
        Column::text("UPSTREAM", "/upstream"),
        Column::text("METHOD", "/method"),
        Column::figure("TOKENS", "/tokens"),
        Column::figure("TOKENS/S", "/tokens_per_second"),
        Column::figure("TTFT MS", "/ttft_ms"),
        Column::figure("ITL MS", "/itl_ms"),
        Column::figure("OTHERS RUNNING", "/in_flight"),
    ]
}
