//! `tacho keys`.

use std::time::{Duration, SystemTime};

use serde_json::{Map, Value, json};
use tacho_core::meter::time::Timestamp;

use super::client::Target;
use super::limits::{LimitFlags, limits_column, models_column, quota_status};
use super::table::{Column, cell, details, table};
use super::{Common, body, json_value, model_list, or_none};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho keys create --tenant default --name search --token-budget 1000000/day --expires 90d
  tacho keys list --tenant default
  tacho keys rotate KEY_ID --overlap 1h
  tacho keys revoke KEY_ID")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the keys, revoked ones too (the default)
    List {
        /// Only this tenant's
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// Only this person's
        #[arg(long, value_name = "NAME")]
        owner: Option<String>,
        /// Only those whose names have this text, in any case
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
    },
    /// Create a key, and show its secret this once
    Create {
        /// Whom it bills
        #[arg(long, value_name = "NAME", default_value = "default")]
        tenant: String,
        /// Adopt a key from another gateway, by the SHA-256 of its secret
        #[arg(long, value_name = "HEX")]
        sha256: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Show a key, and what it has spent of each budget
    Show { id: String },
    /// Change what the flags name, and leave the rest
    Update {
        id: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// Give a key a new secret. Its id, limits and history stay
    Rotate {
        id: String,
        /// How much longer the old secret works, such as 1h
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
        overlap: Duration,
    },
    /// Revoke a key for good
    Revoke { id: String },
}

#[derive(clap::Args)]
struct Settings {
    /// What it is for
    #[arg(long)]
    name: Option<String>,
    /// The models that it may use, with commas between, or `all`
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    models: Option<Vec<String>>,
    /// A date, an RFC 3339 time, a time from now such as 90d, or `none`
    #[arg(long, value_name = "WHEN")]
    expires: Option<String>,
    /// Turn it off, or with =false on again
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    disabled: Option<bool>,
    /// Its place among its tenant's keys
    #[arg(long, value_parser = ["interactive", "batch"])]
    priority: Option<String>,
    /// The person whose key it is, or `none`. Its requests count as that end user's
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// An object of your own
    #[arg(long, value_name = "JSON", value_parser = json_value)]
    metadata: Option<Value>,
    #[command(flatten)]
    limits: LimitFlags,
}

pub fn run(Options { action, common }: Options) -> anyhow::Result<()> {
    let client = common.connect()?;
    let all = Target::new(&["keys"]);
    let one = |id: &str| Target::new(&["keys", id]);
    let key = match action.unwrap_or(Action::List { tenant: None, owner: None, search: None }) {
        Action::List { tenant, owner, search } => {
            let keys = client.list(
                &all.with("tenant", tenant).with("owner", owner).with("search", search),
                1_000,
                usize::MAX,
            )?;
            common.show(&keys, |keys| table(columns(), keys));
            return Ok(());
        }
        Action::Create { tenant, sha256, settings } => {
            let mut fields = settings.into_body(|| Ok(Value::Null))?;
            fields.extend(body([
                ("tenant", Some(tenant.into())),
                ("key_sha256", sha256.map(Value::from)),
            ]));
            client.call("POST", &all, fields)?
        }
        Action::Show { id } => {
            let mut key = client.get(&one(&id))?;
            key["quota"] = client.get(&Target::new(&["keys", &id, "quota"]))?;
            key
        }
        Action::Update { id, settings } => {
            let patch = settings.into_body(|| Ok(client.get(&one(&id))?["limits"].take()))?;
            client.call("PATCH", &one(&id), patch)?
        }
        Action::Rotate { id, overlap } => {
            let rotation = json!({"overlap_seconds": overlap.as_secs()});
            client.call("POST", &Target::new(&["keys", &id, "rotate"]), rotation)?
        }
        Action::Revoke { id } => client.call("DELETE", &one(&id), Value::Null)?,
    };
    common.show(&key, |key| {
        let more = [
            ("OWNER", "/owner"),
            ("PRIORITY", "/priority"),
            ("METADATA", "/metadata"),
            ("CREATED", "/created_at"),
            ("ROTATED", "/rotated_at"),
            ("REVOKED", "/revoked_at"),
        ];
        let columns = columns().into_iter().chain(more.map(|(title, at)| Column::text(title, at)));
        let secret = key["key"]
            .as_str()
            .map(|secret| format!("\n\nThe secret is shown only this once:\n\n  {secret}"));
        details(columns, key) + &quota_status(&key["quota"]) + &secret.unwrap_or_default()
    });
    Ok(())
}

impl Settings {
    fn into_body(
        self,
        present_limits: impl FnOnce() -> anyhow::Result<Value>,
    ) -> anyhow::Result<Map<String, Value>> {
        let expiry = |when: String| match humantime::parse_duration(&when) {
            Ok(wait) => json!(Timestamp::from(SystemTime::now()).after(wait)),
            Err(_) => or_none(when),
        };
        Ok(body([
            ("name", self.name.map(Value::from)),
            ("models", self.models.map(model_list)),
            ("expires_at", self.expires.map(expiry)),
            ("disabled", self.disabled.map(Value::from)),
            ("priority", self.priority.map(Value::from)),
            ("owner", self.owner.map(or_none)),
            ("metadata", self.metadata),
            ("limits", self.limits.over(present_limits)?),
        ]))
    }
}

fn columns() -> [Column<'static>; 8] {
    [
        Column::text("ID", "/id"),
        Column::text("TENANT", "/tenant"),
        Column::text("NAME", "/name"),
        Column::of("STATE", state),
        Column::text("EXPIRES", "/expires_at"),
        Column::text("LAST USED", "/last_used_at"),
        models_column(),
        limits_column(),
    ]
}

fn state(key: &Value) -> String {
    let expiry = cell(&key["expires_at"]).parse::<jiff::Timestamp>();
    let state = if !key["revoked_at"].is_null() {
        "revoked"
    } else if key["disabled"] == true {
        "disabled"
    } else if expiry.is_ok_and(|expiry| expiry <= jiff::Timestamp::now()) {
        "expired"
    } else {
        "active"
    };
    state.into()
}
