//! `tacho end-users`.

use serde_json::{Value, json};

use super::Common;
use super::client::Target;
use super::limits::{LimitFlags, limits_column, quota_status};
use super::table::{Column, details, plain, table};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho end-users --tenant default
  tacho end-users update ann@example.com --cost-budget 10.00/day
  tacho end-users erase ann@example.com")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// Whose end users they are
    #[arg(long, global = true, value_name = "NAME", default_value = "default")]
    tenant: String,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the end users, with what each has spent this month (the default)
    List {
        /// Only those whose ids have this text, in any case
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
    },
    /// Show an end user, and what they have spent of each budget
    Show { id: String },
    /// Give an end user limits in place of the tenant's per_end_user. `--limits null` puts those back
    Update {
        id: String,
        /// Refuse their requests, or with =false serve them again
        #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        disabled: Option<bool>,
        #[command(flatten)]
        limits: Box<LimitFlags>,
    },
    /// Erase a name everywhere, and revoke the keys that it owns. Totals stay. It cannot be undone
    Erase { id: String },
}

pub fn run(Options { action, tenant, common }: Options) -> anyhow::Result<()> {
    let client = common.connect()?;
    let all = Target::new(&["tenants", &tenant, "end-users"]);
    let one = |id: &str| Target::new(&["tenants", &tenant, "end-users", id]);
    let mut person = match action.unwrap_or(Action::List { search: None }) {
        Action::List { search } => {
            common.show(&client.list(&all.with("search", search), 1_000, usize::MAX)?, |page| {
                table(columns(), page)
            });
            return Ok(());
        }
        Action::Erase { id } => {
            client.call("DELETE", &one(&id), Value::Null)?;
            common.show(&json!({"erased": id}), |_| format!("Erased {}.", plain(&id)));
            return Ok(());
        }
        Action::Show { id } => client.get(&one(&id))?,
        Action::Update { id, disabled, limits } => {
            let namesakes = client.list(&all.with("search", Some(&id)), 1_000, usize::MAX)?;
            let present = super::table::items(&namesakes["data"])
                .iter()
                .find(|person| person["id"] == id.trim())
                .unwrap_or(&Value::Null);
            // A flag changes one of the limits that the person is under now, and leaves the others.
            let in_force = || match &present["limits"] {
                Value::Null => {
                    Ok(client.get(&Target::new(&["tenants", &tenant]))?["limits"]["per_end_user"]
                        .clone())
                }
                own => Ok(own.clone()),
            };
            let limits = limits.over(in_force)?.unwrap_or(present["limits"].clone());
            client.call("PUT", &one(&id), json!({"limits": limits, "disabled": disabled.unwrap_or(present["disabled"] == true)}))?
        }
    };
    let id = person["id"].as_str().unwrap_or_default();
    person["quota"] = client.get(&Target::new(&["tenants", &tenant, "end-users", id, "quota"]))?;
    common.show(&person, |person| details(columns(), person) + &quota_status(&person["quota"]));
    Ok(())
}

fn columns() -> [Column<'static>; 6] {
    [
        Column::text("ID", "/id"),
        Column::text("LAST SEEN", "/last_seen_at"),
        Column::figure("MONTH'S TOKENS", "/spent/month/tokens"),
        Column::money("MONTH'S COST", "/spent/month/cost"),
        Column::text("DISABLED", "/disabled"),
        limits_column(),
    ]
}
