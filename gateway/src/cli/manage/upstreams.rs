//! `tacho upstreams` and `tacho reload`.

use serde_json::Value;

use super::Common;
use super::client::Target;
use super::table::{Column, details, table};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho upstreams
  tacho upstreams drain gpu-1
  tacho upstreams resume gpu-1")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the upstreams, with their health and load (the default)
    List,
    /// Send an upstream no new requests. Those that it has go on
    Drain { name: String },
    /// End an upstream's drain
    Resume { name: String },
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho reload
  tacho reload --config /etc/tacho/tacho.toml")]
pub struct ReloadOptions {
    #[command(flatten)]
    common: Common,
}

pub fn run(Options { action, common }: Options) -> anyhow::Result<()> {
    let client = common.connect()?;
    let (name, verb) = match action.unwrap_or(Action::List) {
        Action::Drain { name } => (name, "drain"),
        Action::Resume { name } => (name, "resume"),
        Action::List => {
            let all = client.list(&Target::new(&["upstreams"]), 1_000, usize::MAX)?;
            common.show(&all, |it| table(columns(), it));
            return Ok(());
        }
    };
    let upstream = client.call("POST", &Target::new(&["upstreams", &name, verb]), Value::Null)?;
    common.show(&upstream, |it| details(columns(), it));
    Ok(())
}

pub fn reload(ReloadOptions { common }: ReloadOptions) -> anyhow::Result<()> {
    let now = common.connect()?.call("POST", &Target::new(&["reload"]), Value::Null)?;
    common.show(&now, |it| {
        format!("Reloaded. Upstreams: {}. Models: {}.", it["upstreams"], it["models"])
    });
    Ok(())
}

fn columns() -> [Column<'static>; 8] {
    [
        Column::text("NAME", "/name"),
        Column::text("STATE", "/state"),
        Column::text("KIND", "/kind"),
        Column::figure("RUNNING", "/in_flight"),
        Column::figure("LIMIT", "/concurrency"),
        Column::figure("QUEUED", "/queued"),
        Column::text("URL", "/url"),
        Column::text("CAUSE", "/cause"),
    ]
}
