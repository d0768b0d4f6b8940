//! Takes people's names off the keys that they own, when they are erased.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::{Actor, Key, keys};
use crate::sql::{Connection, Json, Result, values};
use crate::wall_clock;

/// Revokes the keys of `names`, and writes `stand_in` for the name in each, and in its entries of the audit trail.
///
/// What a person did to anything but their own keys stays under their name, or erasure could hide an admin's tracks.
pub(crate) fn erase(
    connection: &Connection,
    actor: &Actor,
    tenant: &str,
    names: &HashSet<String>,
    stand_in: &str,
) -> Result<()> {
    let now = wall_clock::now();
    let mut own_keys = HashMap::new();
    for mut key in owned(connection, "tenant = ?", tenant)? {
        if !key.settings.owner.as_ref().is_some_and(|owner| names.contains(owner)) {
            continue;
        }
        own_keys.insert(key.id.clone(), key.settings.owner.replace(stand_in.into()));
        let action = if key.revoked_at.is_some() { "key.update" } else { "key.revoke" };
        key.revoked_at.get_or_insert(now);
        keys::save(connection, &key)?;
        actor.audit(connection, now, action, &key.id, json!({}))?;
    }
    // A key may have had other owners before.
    let sql = "SELECT id, actor, target, details FROM audit WHERE target IN (SELECT id FROM keys WHERE tenant = ?)";
    let entries: Vec<(i64, String, String, Json<Value>)> =
        connection.all(sql, &values![tenant], |row| row.take())?;
    for (id, actor, key_id, Json(mut details)) in entries {
        let mut is_changed =
            own_keys.get(&*key_id).is_some_and(|owner| owner.as_ref() == Some(&actor));
        let actor = if is_changed { stand_in } else { &actor };
        for place in ["/owner", "/owner/from", "/owner/to"] {
            if let Some(Value::String(name)) = details.pointer_mut(place)
                && names.contains(name)
            {
                *name = stand_in.into();
                is_changed = true;
            }
        }
        if is_changed {
            connection.execute(
                "UPDATE audit SET actor = ?, details = ? WHERE id = ?",
                &values![actor, Json(details), id],
            )?;
        }
    }
    Ok(())
}

/// The people who have a key in the tenant that is not revoked.
pub(crate) fn of_live_keys(connection: &Connection, tenant: &str) -> Result<HashSet<String>> {
    let keys = owned(connection, "tenant = ? AND revoked_at IS NULL", tenant)?;
    Ok(keys.into_iter().filter_map(|key| key.settings.owner).collect())
}

fn owned(connection: &Connection, tests: &str, tenant: &str) -> Result<Vec<Key>> {
    let mut keys = keys::select(connection, tests, &values![tenant])?;
    keys.retain(|key| key.settings.owner.is_some());
    Ok(keys)
}
