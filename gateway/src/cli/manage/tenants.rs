//! `tacho tenants`.

use std::num::NonZeroU16;

use serde_json::{Map, Value, json};

use super::client::Target;
use super::limits::{LimitFlags, limits_column, models_column, quota_status};
use super::table::{Column, details, plain, table};
use super::{Common, body, json_value, model_list};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho tenants create acme --timezone Europe/Paris --rpm 600 --cost-budget 25.00/month
  tacho tenants update acme --rpm none --token-budget 5000000/day
  tacho tenants show acme
  tacho tenants --json")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the tenants (the default)
    List {
        /// Only those whose names have this text, in any case
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
    },
    /// Create a tenant
    Create(Settings),
    /// Show a tenant, and what it has spent of each budget
    Show { name: String },
    /// Change what the flags name, and leave the rest
    Update(Settings),
    /// Delete a tenant and revoke its keys. Its history stays, and its name is never reused
    Delete { name: String },
}

#[derive(clap::Args)]
struct Settings {
    name: String,
    /// The zone of its budgets' days, weeks and months, such as Europe/Paris
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    /// The models that it may use, with commas between, or `all`
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    models: Option<Vec<String>>,
    /// Whether its prompts may go to external upstreams
    #[arg(long, value_name = "BOOL")]
    allow_external: Option<bool>,
    /// Its weight beside other tenants
    #[arg(long, value_name = "N")]
    weight: Option<NonZeroU16>,
    /// An object of your own
    #[arg(long, value_name = "JSON", value_parser = json_value)]
    metadata: Option<Value>,
    #[command(flatten)]
    limits: LimitFlags,
}

pub fn run(Options { action, common }: Options) -> anyhow::Result<()> {
    let client = common.connect()?;
    let all = Target::new(&["tenants"]);
    let one = |name: &str| Target::new(&["tenants", name]);
    let show = |tenant: Value| {
        let more = [Column::text("WEIGHT", "/weight"), Column::text("METADATA", "/metadata")];
        common.show(&tenant, |tenant| {
            details(columns().into_iter().chain(more), tenant) + &quota_status(&tenant["quota"])
        })
    };
    match action.unwrap_or(Action::List { search: None }) {
        Action::List { search } => common
            .show(&client.list(&all.with("search", search), 1_000, usize::MAX)?, |page| {
                table(columns(), page)
            }),
        Action::Create(settings) => {
            show(client.call("POST", &all, settings.into_body(|| Ok(Value::Null))?)?)
        }
        Action::Show { name } => {
            let mut tenant = client.get(&one(&name))?;
            tenant["quota"] = client.get(&Target::new(&["tenants", &name, "quota"]))?;
            show(tenant)
        }
        Action::Update(settings) => {
            let target = one(&settings.name);
            let patch = settings.into_body(|| Ok(client.get(&target)?["limits"].take()))?;
            show(client.call("PATCH", &target, patch)?)
        }
        Action::Delete { name } => {
            client.call("DELETE", &one(&name), Value::Null)?;
            common.show(&json!({"deleted": name}), |_| {
                format!("Deleted {} and revoked its keys.", plain(&name))
            })
        }
    }
    Ok(())
}

impl Settings {
    fn into_body(
        self,
        present_limits: impl FnOnce() -> anyhow::Result<Value>,
    ) -> anyhow::Result<Map<String, Value>> {
        Ok(body([
            ("name", Some(self.name.into())),
            ("timezone", self.timezone.map(Value::from)),
            ("models", self.models.map(model_list)),
            ("allow_external", self.allow_external.map(Value::from)),
            ("weight", self.weight.map(|weight| weight.get().into())),
            ("metadata", self.metadata),
            ("limits", self.limits.over(present_limits)?),
        ]))
    }
}

fn columns() -> [Column<'static>; 6] {
    [
        Column::text("NAME", "/name"),
        Column::text("TIMEZONE", "/timezone"),
        models_column(),
        Column::text("EXTERNAL", "/allow_external"),
        Column::text("CREATED", "/created_at"),
        limits_column(),
    ]
}
