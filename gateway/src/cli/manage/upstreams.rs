//! `tacho upstreams` and `tacho reload`.

use serde_json::Value;

use super::Common;
use super::client::Target;
use super::table::{Column, cell, details, items, table};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho upstreams
  tacho upstreams show gpu-1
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
    /// Show one, with what its engine says of itself
    Show { name: String },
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
        Action::Show { name } => {
            let upstream = client.get(&Target::new(&["upstreams", &name]))?;
            common.show(&upstream, |upstream| {
                details(columns(), upstream)
                    + &last_error(&upstream["last_error"])
                    + &engine_figures(&upstream["telemetry"])
            });
            return Ok(());
        }
        Action::List => {
            let all = client.list(&Target::new(&["upstreams"]), 1_000, usize::MAX)?;
            common.show(&all, |page| table(columns(), page));
            return Ok(());
        }
    };
    let upstream = client.call("POST", &Target::new(&["upstreams", &name, verb]), Value::Null)?;
    common.show(&upstream, |upstream| details(columns(), upstream));
    Ok(())
}

pub fn reload(ReloadOptions { common }: ReloadOptions) -> anyhow::Result<()> {
    let now = common.connect()?.call("POST", &Target::new(&["reload"]), Value::Null)?;
    common.show(&now, |reloaded| {
        format!("Reloaded. Upstreams: {}. Models: {}.", reloaded["upstreams"], reloaded["models"])
    });
    Ok(())
}

fn last_error(error: &Value) -> String {
    let columns = [
        Column::text("AT", "/at"),
        Column::text("REQUEST", "/request_id"),
        Column::text("CODE", "/code"),
        Column::text("MESSAGE", "/message"),
    ];
    if error.is_null() {
        String::new()
    } else {
        format!("\n\nIts latest error:\n{}", details(columns, error))
    }
}

/// Only those that the engine has.
fn engine_figures(telemetry: &Value) -> String {
    let percent = |value: &Value| format!("{:.1}%", value.as_f64().unwrap_or(0.0) * 100.0);
    let curve = |value: &Value| items(value).iter().map(percent).collect::<Vec<_>>().join(" ");
    let latency = |value: &Value| {
        ["mean", "p50", "p95", "p99"].map(|key| format!("{key} {}", cell(&value[key]))).join(", ")
    };
    let size = |value: &Value| bytesize::ByteSize(value.as_u64().unwrap_or(0)).to_string();
    let bypass = |value: &Value| {
        format!(
            "{} output tokens since {}",
            value["unmetered_output_tokens"],
            cell(&value["since"])
        )
    };
    type Show<'a> = &'a dyn Fn(&Value) -> String;
    let all: [(&str, &str, Show<'_>); _] = [
        ("Not read", "/error", &cell),
        ("Read at", "/at", &cell),
        ("Running", "/running", &cell),
        ("Waiting", "/waiting", &cell),
        ("Slots", "/slots", &cell),
        ("Context", "/context", &cell),
        ("KV in use", "/kv_usage", &percent),
        ("KV tokens", "/kv_tokens", &cell),
        ("KV size", "/kv_bytes", &size),
        ("Requests", "/requests", &cell),
        ("Input tokens", "/input_tokens", &cell),
        ("Output tokens", "/output_tokens", &cell),
        ("Round the gateway", "/comparison", &bypass),
        ("Prefix hit rate", "/prefix_hit_rate", &percent),
        ("Preemptions", "/preemptions", &cell),
        ("TTFT ms", "/ttft_ms", &latency),
        ("ITL ms", "/itl_ms", &latency),
        ("Total ms", "/total_ms", &latency),
        ("Draft acceptance", "/draft/acceptance", &percent),
        ("By position", "/draft/positions", &curve),
    ];
    let known = all
        .into_iter()
        .filter_map(|(title, pointer, show)| {
            let text = show(telemetry.pointer(pointer).filter(|value| !value.is_null())?);
            Some(Column::of(&title.to_uppercase(), move |_| text.clone()))
        })
        .collect::<Vec<_>>();
    if known.is_empty() {
        "\n\nIts engine has told nothing of itself.".into()
    } else {
        format!("\n\nThe whole server, by its own account:\n{}", details(known, telemetry))
    }
}

fn columns() -> [Column<'static>; 9] {
    [
        Column::text("NAME", "/name"),
        Column::text("STATE", "/state"),
        Column::text("KIND", "/kind"),
        Column::figure("RUNNING", "/in_flight"),
        Column::figure("LIMIT", "/concurrency"),
        Column::figure("QUEUED", "/queued"),
        Column::text("MODEL", "/model_state"),
        Column::text("URL", "/url"),
        Column::text("CAUSE", "/cause"),
    ]
}
