//! LiteLLM's teams, users and keys as a file for `tacho apply`.
//!
//! A team becomes a tenant. So does a user who has keys outside any team, since LiteLLM holds just those keys to the
//! user's budget. Spend becomes adjustments.

mod people;

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::Money;
use tacho_store::wall_clock;

use super::database::Database;
use super::limits::{Limited, time_of};
use super::models::Models;
use super::output::{Notes, TomlFile, is_set};
use super::source::{LiteLlmConfig, text_of};
use crate::config::sha256_hex;

/// The tenant of the keys that have neither a team nor a user.
const UNOWNED: &str = "litellm";

/// The team of the short-lived keys that LiteLLM's own dashboard signs in with.
const DASHBOARD_TEAM: &str = "litellm-dashboard";

/// Leaves room in a name for what tells it from another.
const MAX_NAME_LENGTH: usize = 200;

/// The columns of a key or a team that change what it may do, and have no counterpart here.
const UNSUPPORTED: [&str; 12] = [
    "allowed_ips",
    "aliases",
    "model_id",
    "config",
    "router_settings",
    "policies",
    "access_group_ids",
    "budget_fallbacks",
    "object_permission_id",
    "project_id",
    "rotation_interval",
    "rollover_max_budget",
];

/// The members of `metadata` that are carried over as limits.
const LIMITS_IN_METADATA: [&str; 3] =
    ["model_rpm_limit", "model_tpm_limit", "team_member_budget_id"];

struct Import<'a> {
    database: &'a Database,
    models: &'a Models,
    notes: &'a mut Notes,
    now: Timestamp,
    timezone: Option<Value>,
    budgets: HashMap<String, &'a Value>,
    users: HashMap<String, &'a Value>,
    tenants: Vec<Tenant>,
    /// Positions in `tenants`.
    by_origin: HashMap<Origin, usize>,
    tenant_names: HashSet<String>,
    /// By a key's digest.
    tenant_of_key: HashMap<String, usize>,
    /// The digests of the keys whose requests have named end users.
    shared_keys: HashSet<String>,
}

/// What a tenant was in LiteLLM.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Origin {
    Team(String),
    User(String),
    Nothing,
}

#[derive(Default)]
struct Tenant {
    name: String,
    table: Value,
    is_blocked: bool,
    /// What LiteLLM counts against its budget, in billionths. `None` stands for the sum of its keys'.
    spend: Option<i64>,
    keys: Vec<Value>,
    key_names: HashSet<String>,
    end_users: Vec<Value>,
    /// The names of the members who have budgets of their own, by their ids in LiteLLM.
    members: HashMap<String, String>,
    spent: Vec<Spent>,
}

/// An amount in billionths, with the field of an adjustment that says whose it is.
struct Spent {
    by: Option<(&'static str, String)>,
    amount: i64,
}

pub(super) fn manifest(
    database: &Database,
    source: &mut LiteLlmConfig,
    models: &Models,
    notes: &mut Notes,
) -> TomlFile {
    let by_id = |rows: &'_ [Value], column: &str| -> Vec<String> {
        rows.iter().map(|row| text_of(&row[column])).collect()
    };
    let mut import = Import {
        database,
        models,
        notes,
        now: wall_clock::now(),
        timezone: source.take("litellm_settings", "timezone"),
        budgets: by_id(&database.budgets, "budget_id").into_iter().zip(&database.budgets).collect(),
        users: by_id(&database.users, "user_id").into_iter().zip(&database.users).collect(),
        tenants: Vec::new(),
        by_origin: HashMap::new(),
        tenant_names: HashSet::new(),
        tenant_of_key: HashMap::new(),
        shared_keys: database
            .end_user_keys
            .iter()
            .filter(|row| is_set(&row["end_user_id"]))
            .map(|row| text_of(&row["api_key"]))
            .collect(),
    };
    for team in &database.teams {
        import.add_team(team);
    }
    import.add_members();
    for key in database.keys.iter().filter(|key| key["team_id"] != DASHBOARD_TEAM) {
        import.add_key(key);
    }
    import.add_master_key(source);
    import.add_end_users();
    import.note_the_rest();
    import.into_file()
}

impl<'a> Import<'a> {
    fn add_team(&mut self, team: &Value) {
        let id = text_of(&team["team_id"]);
        let metadata = json!({"litellm_team_id": id});
        let tenant = self.add_tenant(
            Origin::Team(id.clone()),
            [&team["team_alias"], &team["team_id"]],
            team,
            metadata,
        );
        let name = format!("the team {}", self.tenants[tenant].name);
        self.note_unsupported(&name, team);
        self.tenants[tenant].is_blocked = team["blocked"] == true;
    }

    fn add_tenant(
        &mut self,
        origin: Origin,
        names: [&Value; 2],
        row: &Value,
        metadata: Value,
    ) -> usize {
        let name = unique_name(names, &mut self.tenant_names);
        let described = format!("the tenant {name}");
        let limited = Limited { row, shared: self.budget(&row["budget_id"]), name: &described };
        let table = json!({
            "name": name,
            "timezone": self.timezone,
            "models": self.models.allowed_by(&row["models"], &described, self.notes),
            "limits": limited.limits(self.notes),
            "metadata": metadata,
        });
        // A user's spend has that of their team keys in it, which is carried over twice only where a budget needs it.
        let spend = (matches!(origin, Origin::Team(_)) || limited.has_cost_budget())
            .then(|| limited.spend(self.now));
        self.tenants.push(Tenant { name, table, spend, ..Tenant::default() });
        self.by_origin.insert(origin, self.tenants.len() - 1);
        self.tenants.len() - 1
    }

    fn add_key(&mut self, key: &Value) {
        let digest = text_of(&key["token"]);
        let is_digest = digest.len() == 64 && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
        let short = if is_digest { format!("key {}", &digest[..8]) } else { "key".into() };
        let label = key["key_alias"].as_str().unwrap_or(&short);
        let routes: Vec<String> =
            key["allowed_routes"].as_array().into_iter().flatten().map(text_of).collect();
        let is_for_management = !routes.is_empty()
            && routes.iter().all(|route| matches!(&**route, "management_routes" | "info_routes"));
        let tenant = match (is_digest, is_for_management) {
            (false, _) => Err("its token is not a SHA-256"),
            (_, true) => Err("it is for LiteLLM's management API"),
            _ => self.tenant_for(key).ok_or("its team no longer exists"),
        };
        let position = match tenant {
            Ok(position) => position,
            Err(why) => return self.notes.left_out(format!("The key {label}, since {why}")),
        };
        let name =
            unique_name([&key["key_alias"], &short.into()], &mut self.tenants[position].key_names);
        let described = format!("the key {}/{name}", self.tenants[position].name);
        self.note_unsupported(&described, key);
        if routes.iter().any(|route| route != "llm_api_routes") {
            self.notes.left_out(format!("Of {described}: allowed_routes"));
        }
        let limited =
            Limited { row: key, shared: self.budget(&key["budget_id"]), name: &described };
        let user = is_set(&key["user_id"]).then(|| self.person(&text_of(&key["user_id"])));
        let owner = self.owner_of(key, position, &described);
        let tenant = &mut self.tenants[position];
        tenant.keys.push(json!({
            "tenant": tenant.name,
            "name": name,
            "key_sha256": digest,
            "owner": owner,
            "models": self.models.allowed_by(&key["models"], &described, self.notes),
            "limits": limited.limits(self.notes),
            "expires_at": time_of(&key["expires"]),
            "disabled": (key["blocked"] == true || tenant.is_blocked).then_some(true),
            "metadata": user.map(|user| json!({"litellm_user": user})),
        }));
        tenant.spent.push(Spent { by: Some(("key", name)), amount: limited.spend(self.now) });
        self.tenant_of_key.insert(digest, position);
    }

    /// `None` for a key of a team that does not exist, which LiteLLM refuses too.
    fn tenant_for(&mut self, key: &Value) -> Option<usize> {
        if is_set(&key["team_id"]) {
            return self.by_origin.get(&Origin::Team(text_of(&key["team_id"]))).copied();
        }
        let id = text_of(&key["user_id"]);
        let user = self.users.get(&id).copied();
        let origin = if user.is_some() { Origin::User(id.clone()) } else { Origin::Nothing };
        Some(match (self.by_origin.get(&origin), user) {
            (Some(&known), _) => known,
            (None, Some(user)) => self.add_tenant(
                origin,
                [&user["user_email"], &user["user_id"]],
                user,
                json!({"litellm_user_id": id}),
            ),
            (None, None) => {
                self.add_tenant(origin, [&UNOWNED.into(), &Value::Null], &Value::Null, Value::Null)
            }
        })
    }

    /// Many apps call models with it. Here it is an ordinary key, with no rights on the admin API.
    fn add_master_key(&mut self, source: &mut LiteLlmConfig) {
        let written = source.take("general_settings", "master_key").map(|key| source.resolve(&key));
        match written.or_else(|| source.variable("LITELLM_MASTER_KEY").map(Ok)) {
            Some(Ok(secret)) if !self.tenant_of_key.contains_key(&sha256_hex(&secret)) => {
                self.add_key(&json!({"token": sha256_hex(&secret), "key_alias": "master key"}));
                self.notes.changed("The master key can call models, but is no admin token");
            }
            Some(Err(variable)) => self
                .notes
                .left_out(format!("The master key, since the variable {variable} is not set here")),
            _ => {}
        }
    }

    fn note_unsupported(&mut self, name: &str, row: &Value) {
        let columns =
            UNSUPPORTED.into_iter().map(|column| (column.to_owned(), row[column].clone()));
        let metadata = row["metadata"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| !LIMITS_IN_METADATA.contains(&key.as_str()));
        let metadata = metadata.map(|(key, value)| (format!("metadata.{key}"), value.clone()));
        self.notes.left_out_of(&format!("Of {name}"), &columns.chain(metadata).collect());
    }

    fn note_the_rest(&mut self) {
        let Database { users, tags, organizations, stored_models, stored_settings, .. } =
            self.database;
        let budgeted_tags: Vec<Value> =
            tags.iter().filter(|tag| is_set(&tag["budget_id"])).cloned().collect();
        for (rows, column, what) in [
            (&budgeted_tags, "tag_name", "The budgets of these tags; see per_tag"),
            (organizations, "organization_alias", "These organisations and their budgets"),
            (stored_models, "model_name", "These models, which the database has in encrypted form"),
            (stored_settings, "param_name", "These settings in the database"),
        ] {
            if !rows.is_empty() {
                self.notes.left_out(format!(
                    "{what}: {}",
                    rows.iter().map(|row| text_of(&row[column])).collect::<Vec<_>>().join(", ")
                ));
            }
        }
        let is_in_grace = |row: &&Value| time_of(&row["revoke_at"]) > Some(self.now);
        if let count @ 1.. = self.database.rotated_secrets.iter().filter(is_in_grace).count() {
            self.notes.left_out(format!(
                "The former secrets of rotated keys, of which {count} would still work"
            ));
        }
        if !users.is_empty() {
            self.notes.left_out("Users' sign-in and roles, for which there is [admin.oidc], and the logs of past requests");
        }
    }

    fn into_file(mut self) -> TomlFile {
        let mut file = TomlFile::default();
        self.tenants.sort_by(|a, b| a.name.cmp(&b.name));
        for mut tenant in self.tenants {
            file.add("[[tenants]]", tenant.table);
            tenant.keys.sort_by_key(|key| text_of(&key["name"]));
            for key in tenant.keys {
                file.add("[[keys]]", key);
            }
            for end_user in tenant.end_users {
                file.add("[[end_users]]", end_user);
            }
            // Each adjustment counts for the tenant too, so a last one brings that to LiteLLM's own figure.
            let counted =
                tenant.spent.iter().fold(0_i64, |sum, spent| sum.saturating_add(spent.amount));
            let of_keys = tenant.spent.iter().filter(|spent| matches!(spent.by, Some(("key", _))));
            let spend = tenant
                .spend
                .unwrap_or_else(|| of_keys.fold(0, |sum, spent| spent.amount.saturating_add(sum)));
            tenant.spent.push(Spent { by: None, amount: spend - counted });
            // An amount of nothing is written only where it may have to replace that of an earlier import.
            let has_spent = counted != 0 || spend != 0;
            for Spent { by, amount } in tenant.spent.into_iter().filter(|_| has_spent) {
                let reason = if by.is_some() {
                    "Spent in LiteLLM"
                } else {
                    "Brings the tenant's spend to LiteLLM's figure"
                };
                // A person's name is kept out of the reference, which erasing them would leave.
                let whose = by.as_ref().map_or("tenant".into(), |(field, name)| {
                    format!("{field}-{}", &sha256_hex(name)[..16])
                });
                let mut table = json!({"tenant": tenant.name, "key": null, "end_user": null, "cost": Money::from_billionths(amount), "at": self.now, "reason": reason, "reference": format!("litellm-{whose}")});
                if let Some((field, name)) = by {
                    table[field] = name.into();
                }
                file.add("[[adjustments]]", table);
            }
        }
        file
    }

    fn budget(&self, id: &Value) -> &'a Value {
        self.budgets.get(&text_of(id)).copied().unwrap_or(&Value::Null)
    }

    /// A user's email address, or else their id.
    fn person(&self, id: &str) -> String {
        let email = self.users.get(id).map(|user| text_of(&user["user_email"]));
        email.filter(|email| !email.is_empty()).unwrap_or(id.into())
    }
}

/// The first of `candidates` that can be a name, with a number after it if it is `taken`.
fn unique_name(candidates: [&Value; 2], taken: &mut HashSet<String>) -> String {
    let is_name =
        |text: &String| text.chars().any(|letter| letter != '.' && !letter.is_whitespace());
    let base = candidates.map(text_of).into_iter().find(is_name).unwrap_or("unnamed".into());
    let base = base.chars().take(MAX_NAME_LENGTH).collect::<String>().trim_end().to_owned();
    let mut names =
        [base.clone()].into_iter().chain((2..).map(|number| format!("{base} ({number})")));
    names.find(|name| taken.insert(name.clone())).unwrap_or_default()
}
