//! `tacho apply`.

use std::path::PathBuf;

use serde_json::Value;

use super::Common;
use super::client::{Refusal, Target};
use super::table::{cell, items, plain};
use crate::cli::manifest::ManifestFile;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho apply tenants.toml --dry-run
  tacho apply tenants.toml --prune")]
pub struct Options {
    /// TOML with [[tenants]], [[keys]], [[end_users]] and [[adjustments]]
    file: PathBuf,
    /// Print what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also delete the tenants, keys and settings of end users that the file lacks
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    common: Common,
}

pub fn run(Options { file, dry_run, prune, common }: Options) -> anyhow::Result<()> {
    let file = ManifestFile::read(&file)?;
    let target = Target::new(&["apply"]).with("dry_run", Some(dry_run)).with("prune", Some(prune));
    let applied = common.connect()?.call("POST", &target, file.json().clone());
    let applied = applied.map_err(|error| match error.downcast_ref() {
        Some(Refusal { message, param: Some(field) }) => file.error_at(field, message.clone()),
        _ => error,
    })?;
    common.show(&applied, |applied| {
        let differences = items(&applied["differences"]);
        let outcome = match (differences.len(), dry_run) {
            (0, _) => "No changes.".into(),
            (count, true) => format!("Changes: {count}. None was made, since this is a dry run."),
            (count, false) => format!("Changes made: {count}."),
        };
        differences
            .iter()
            .flat_map(lines)
            .chain([outcome])
            .map(|line| plain(&line))
            .collect::<Vec<_>>()
            .join("\n")
    });
    Ok(())
}

fn lines(difference: &Value) -> Vec<String> {
    let sign = match difference["action"].as_str() {
        Some("create") => '+',
        Some("delete") => '-',
        _ => '~',
    };
    let kind = cell(&difference["kind"]).replace('_', " ");
    let name = difference["name"]
        .as_str()
        .map(String::from)
        .or(difference["key_id"].as_str().map(String::from));
    let name = name.map(|name| format!("/{name}")).unwrap_or_default();
    let mut lines = vec![format!("{sign} {kind} {}{name}", cell(&difference["tenant"]))];
    for (setting, change) in difference["changes"].as_object().into_iter().flatten() {
        let from = if sign == '+' { String::new() } else { format!("{} -> ", change["from"]) };
        lines.push(format!("    {setting}: {from}{}", change["to"]));
    }
    lines
}
