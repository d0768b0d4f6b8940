//! LiteLLM's team members and end users, which both become end users.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Value, json};

use super::{Import, Origin, Spent};
use crate::cli::import::limits::Limited;
use crate::cli::import::output::is_set;
use crate::cli::import::source::{number_of, text_of};

/// What limits a person to some models, or on one, which only a tenant or a key can have here.
const FOR_MODELS: [&str; 5] =
    ["models", "allowed_models", "model_max_budget", "model_rpm_limit", "model_tpm_limit"];

impl Import<'_> {
    /// A member's budget within a team becomes that of an end user, who owns the member's keys.
    pub(super) fn add_members(&mut self) {
        let ids = |row: &Value| (text_of(&row["team_id"]), text_of(&row["user_id"]));
        // A team's budget for members applies to whoever has one of its keys, listed as a member or not.
        let with_keys = self
            .database
            .keys
            .iter()
            .filter(|key| is_set(&key["user_id"]))
            .map(|key| (ids(key), &Value::Null));
        let members: BTreeMap<_, _> =
            with_keys.chain(self.database.memberships.iter().map(|row| (ids(row), row))).collect();
        for ((team, id), membership) in members {
            let Some(&tenant) = self.by_origin.get(&Origin::Team(team)) else { continue };
            let shared = &self.member_budget(&self.database.teams[tenant], membership);
            let name = self.person(&id);
            if self.add_end_user(tenant, &name, Limited { row: membership, shared, name: &name }) {
                self.tenants[tenant].members.insert(id, name);
            }
        }
    }

    /// The member's own, with the team's usual amount if it has none. A usual amount of zero is no limit.
    fn member_budget(&self, team: &Value, membership: &Value) -> Value {
        let usual = self.budget(&team["metadata"]["team_member_budget_id"]);
        let own = self.budget(&membership["budget_id"]);
        let mut budget = if own.is_null() { usual.clone() } else { own.clone() };
        if !is_set(&own["max_budget"]) {
            budget["max_budget"] =
                number_of(&usual["max_budget"]).filter(|amount| *amount > 0.0).into();
            for column in ["budget_duration", "budget_reset_at"] {
                if !is_set(&budget[column]) {
                    budget[column] = usual[column].clone();
                }
            }
        }
        budget
    }

    /// A request has one end user here, so a key that has served others stays theirs to name.
    pub(super) fn owner_of(
        &mut self,
        key: &Value,
        tenant: usize,
        described: &str,
    ) -> Option<String> {
        let member = self.tenants[tenant].members.get(&text_of(&key["user_id"]))?;
        if self.shared_keys.contains(&text_of(&key["token"])) {
            self.notes.left_out(format!(
                "The limits of the member {member} on {described}, since that serves end users"
            ));
            return None;
        }
        self.notes.changed(format!(
            "All requests with {described} count as {member}'s, whichever end user they name"
        ));
        Some(member.clone())
    }

    /// LiteLLM's end users belong to no team. Each goes to the tenants whose keys they have used, or else to all.
    pub(super) fn add_end_users(&mut self) {
        let mut seen_in = HashMap::<String, BTreeSet<usize>>::new();
        for row in &self.database.end_user_keys {
            seen_in
                .entry(text_of(&row["end_user_id"]))
                .or_default()
                .extend(self.tenant_of_key.get(&text_of(&row["api_key"])));
        }
        for row in self.database.end_users.iter().filter(|row| is_set(&row["user_id"])) {
            let name = text_of(&row["user_id"]);
            let used = seen_in
                .remove(&name)
                .filter(|tenants| !tenants.is_empty() && row["blocked"] != true);
            let tenants = used.unwrap_or_else(|| (0..self.tenants.len()).collect());
            let limited = Limited { row, shared: self.budget(&row["budget_id"]), name: &name };
            let added = tenants
                .into_iter()
                .filter(|tenant| self.add_end_user(*tenant, &name, limited))
                .count();
            if added > 1 && limited.has_cost_budget() {
                self.notes.changed(format!("The end user {name} has their budget in each of {added} tenants, not once for all"));
            }
        }
    }

    /// Tells whether there was anything to carry over.
    fn add_end_user(&mut self, tenant: usize, name: &str, limited: Limited<'_>) -> bool {
        let for_models = FOR_MODELS.into_iter().map(|column| (column, limited.get(column)));
        self.notes.left_out_of(&format!("Of the person {name}"), &for_models.collect());
        let limits = limited.plain_limits(self.notes);
        let is_blocked = limited.row["blocked"] == true;
        let tenant = &mut self.tenants[tenant];
        if limits.is_empty() && !is_blocked {
            return false;
        } else if tenant.members.values().any(|member| member == name) {
            self.notes.left_out(format!(
                "The end user {name} in {}, where a member has that name",
                tenant.name
            ));
            return false;
        }
        tenant.end_users.push(json!({"tenant": tenant.name, "id": name, "limits": (!limits.is_empty()).then_some(limits), "disabled": is_blocked.then_some(true)}));
        tenant
            .spent
            .push(Spent { by: Some(("end_user", name.into())), amount: limited.spend(self.now) });
        true
    }
}
