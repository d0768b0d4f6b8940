//! `tacho catalog`.

use serde_json::{Value, json};

use super::Common;
use super::client::Target;
use super::table::{Column, Table, cell, items, plain};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho catalog show
  tacho catalog update --dry-run")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each model's price, and where it is from (what `tacho catalog` does with no command)
    Show {
        /// Show all the rates of this model
        model: Option<String>,
    },
    /// Read the catalogue's source again, and show what changes
    Update {
        /// Change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

pub fn run(Options { action, common }: Options) -> anyhow::Result<()> {
    let client = common.connect()?;
    match action.unwrap_or(Action::Show { model: None }) {
        Action::Show { model: None } => {
            common.show(&client.get(&Target::new(&["catalog"]))?, overview)
        }
        Action::Show { model: Some(name) } => {
            let mut catalog = client.get(&Target::new(&["catalog"]))?;
            let wanted: Vec<Value> = items(&catalog["models"])
                .iter()
                .filter(|row| row["model"] == name)
                .cloned()
                .collect();
            anyhow::ensure!(
                !wanted.is_empty(),
                "the gateway serves no model named `{}`",
                plain(&name)
            );
            catalog["models"] = wanted.into();
            common.show(&catalog, all_rates)
        }
        Action::Update { dry_run } => {
            let changes = client.call(
                "POST",
                &Target::new(&["catalog", "update"]),
                json!({"dry_run": dry_run}),
            )?;
            common.show(&changes, |changes| describe_changes(changes, dry_run))
        }
    }
    Ok(())
}

fn overview(catalog: &Value) -> String {
    let source = match catalog["source"].as_str() {
        Some(source) => format!(
            "{}, read at {}: {}",
            plain(source),
            cell(&catalog["read_at"]),
            contents(catalog)
        ),
        None => "No catalogue is configured.".into(),
    };
    let is_shown = |label: &&String| ["input", "cached_input", "output"].contains(&label.as_str());
    let other_rates = move |row: &Value| {
        row["rates"]
            .as_object()
            .map_or(0, |rates| rates.keys().filter(|label| !is_shown(label)).count())
            .to_string()
    };
    let columns = [
        Column::text("MODEL", "/model"),
        Column::text("UPSTREAM", "/upstream"),
        Column::text("PRICE FROM", "/price_source"),
        Column::figure("INPUT", "/rates/input"),
        Column::figure("CACHED", "/rates/cached_input"),
        Column::figure("OUTPUT", "/rates/output"),
        Column::of("OTHER RATES", other_rates).aligned_right(),
        Column::figure("CONTEXT", "/context_window"),
        Column::text("ENTRY", "/catalog_model"),
    ];
    let models = Table::new(columns).lines(items(&catalog["models"]));
    format!(
        "{source}\n\n{models}\n\nRates are in {} per million tokens.",
        cell(&catalog["currency"])
    )
}

fn all_rates(catalog: &Value) -> String {
    let rows = members_of(catalog, "rates");
    let columns = [
        Column::text("UPSTREAM", "/of/upstream"),
        Column::text("PRICE FROM", "/of/price_source"),
        Column::text("UNIT", "/label"),
        Column::figure(&format!("RATE ({})", cell(&catalog["currency"])), "/value"),
    ];
    if rows.is_empty() { "It has no price.".into() } else { Table::new(columns).lines(&rows) }
}

fn describe_changes(changes: &Value, is_dry_run: bool) -> String {
    let [added, removed, changed] = ["added", "removed", "changed"].map(|name| &changes[name]);
    let mut lines = vec![format!(
        "{added} added, {removed} removed and {changed} changed, leaving {}",
        contents(changes)
    )];
    for key in items(&changes["kept"]) {
        lines.push(format!(
            "`{}` is in use and has no price in the source, so it stays as it was.",
            plain(&cell(key))
        ));
    }
    let rows = members_of(changes, "changes");
    let columns = [
        Column::text("MODEL", "/of/model"),
        Column::text("UPSTREAM", "/of/upstream"),
        Column::text("WHAT", "/label"),
        Column::figure("FROM", "/value/from"),
        Column::figure("TO", "/value/to"),
    ];
    lines.push(if rows.is_empty() {
        "No model of this gateway changes.".into()
    } else {
        format!("\n{}", Table::new(columns).lines(&rows))
    });
    lines.extend(is_dry_run.then(|| "This was a dry run, so nothing has changed.".into()));
    lines.join("\n")
}

fn contents(catalog: &Value) -> String {
    let skipped = catalog["skipped_entries"].as_object().into_iter().flatten();
    let reasons: String = skipped
        .map(|(key, reason)| format!("\n  `{}`: {}", plain(key), plain(&cell(reason))))
        .collect();
    format!("{} entries, with {} skipped.{reasons}", catalog["entries"], catalog["skipped"])
}

/// A row for each member of the object `name` in each of the models.
fn members_of(reply: &Value, name: &str) -> Vec<Value> {
    let of_model = |model: &Value| {
        let members = model[name].as_object().into_iter().flatten();
        let of = json!({"model": model["model"], "upstream": model["upstream"], "price_source": model["price_source"]});
        members
            .map(|(label, value)| json!({"of": of, "label": label, "value": value}))
            .collect::<Vec<_>>()
    };
    items(&reply["models"]).iter().flat_map(of_model).collect()
}
