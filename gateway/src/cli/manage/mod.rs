//! The commands that print tables or JSON. All are clients of the admin API, but for `cluster import` and a sweep.

pub(super) mod apply;
pub(super) mod bench;
pub(super) mod catalog;
mod client;
pub(super) mod cluster;
pub(super) mod end_users;
pub(super) mod envelope;
pub(super) mod explain;
pub(super) mod keys;
mod limits;
pub(super) mod requests;
mod statements;
mod table;
pub(super) mod tenants;
pub(super) mod upstreams;
pub(super) mod usage;

use serde_json::{Map, Value};

use self::client::{Client, Target};
pub(super) use self::table::plain;
use super::location::Location;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection and output")]
struct Common {
    /// The admin API, if it is not on this machine. The token is then TACHO_ADMIN_TOKEN
    #[arg(long, global = true, value_name = "URL", env = "TACHO_ADMIN_URL")]
    admin_url: Option<String>,
    #[command(flatten)]
    location: Location,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Default, PartialEq, clap::Args)]
struct Filters {
    /// Only this tenant's
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Only this key's
    #[arg(long, value_name = "ID")]
    key: Option<String>,
    /// Only this end user's
    #[arg(long, value_name = "NAME")]
    end_user: Option<String>,
    /// Only this session's
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Only this model's
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Only this upstream's
    #[arg(long, value_name = "NAME")]
    upstream: Option<String>,
}

#[derive(clap::Args)]
struct Period {
    /// A date or an RFC 3339 time [default: a day before the end]
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// The end, which is left out [default: now]
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
}

#[derive(clap::Args)]
struct ModelAndUpstream {
    /// Only the model of this name
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Only the upstream of this name
    #[arg(long, value_name = "NAME")]
    upstream: Option<String>,
}

impl ModelAndUpstream {
    fn narrowing(self, target: Target) -> Target {
        target.with("model", self.model).with("upstream", self.upstream)
    }
}

impl Period {
    fn narrowing(self, target: Target) -> Target {
        target.with("from", self.from).with("to", self.to)
    }
}

impl Filters {
    fn narrowing(&self, target: Target) -> Target {
        (target.with("tenant", self.tenant.as_ref()))
            .with("key_id", self.key.as_ref())
            .with("end_user", self.end_user.as_ref())
            .with("session", self.session.as_ref())
            .with("model", self.model.as_ref())
            .with("upstream", self.upstream.as_ref())
    }
}

impl Common {
    fn connect(&self) -> anyhow::Result<Client> {
        Client::find(self.admin_url.as_deref(), &self.location)
    }

    /// Prints `value` as JSON, or what `for_people` makes of it.
    fn show(&self, value: &Value, for_people: impl FnOnce(&Value) -> String) {
        super::print_line(if self.json { format!("{value:#}") } else { for_people(value) });
    }
}

/// A body of those fields that were given.
fn body<const N: usize>(fields: [(&str, Option<Value>); N]) -> Map<String, Value> {
    fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
}

/// `none` clears a setting.
fn or_none(text: String) -> Value {
    if text == "none" { Value::Null } else { text.into() }
}

/// `all` lifts the restriction.
fn model_list(names: Vec<String>) -> Value {
    if names == ["all"] { Value::Null } else { names.into() }
}

fn json_value(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text)
}
