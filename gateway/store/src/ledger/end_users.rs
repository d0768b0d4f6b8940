//! A tenant's end users, with what each has spent.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::Sum;
use tacho_core::quota::Spend;
use tacho_core::quota::calendar::{Windows, Zone};

use super::labels::Kind;
use super::{Ledger, label_spend};
use crate::name_search::collect_wanted;
use crate::sql::{Connection, Result, values};
use crate::{NameSearch, StoreError, wall_clock};

#[derive(Serialize, JsonSchema)]
pub struct EndUserUse {
    pub id: String,
    /// Their latest request, or else when they were first given a key or an adjustment. Null past the tenant's bound.
    pub last_seen_at: Option<Timestamp>,
    pub spent: Spent,
}

/// In the present periods of the tenant's zone.
#[derive(Serialize, JsonSchema)]
pub struct Spent {
    day: Amounts,
    week: Amounts,
    month: Amounts,
    total: Amounts,
}

#[derive(Serialize, JsonSchema)]
struct Amounts {
    tokens: i128,
    cost: Sum,
}

impl Ledger {
    /// In order of name.
    pub async fn end_users(
        &self,
        tenant: Arc<str>,
        zone: Zone,
        wanted: NameSearch,
        after: String,
        limit: u32,
    ) -> Result<Vec<EndUserUse>, StoreError> {
        self.catch_up().await;
        let read = move |connection: &Connection| {
            let sql = "SELECT name, last_seen FROM labels WHERE tenant = ? AND kind = 'end_user' AND name > ? ORDER BY name LIMIT ?";
            let page = |after: &str, size: u32| {
                connection.all(sql, &values![&tenant, after, size], |row| row.take())
            };
            let found: Vec<(String, Option<Timestamp>)> = collect_wanted(
                after,
                limit,
                page,
                |(name, _): &(String, _)| name,
                |(name, _)| wanted.finds(Some(name)),
            )?;
            let windows = zone.windows_at(wall_clock::now());
            found
                .into_iter()
                .map(|(name, seen)| with_spend(connection, &tenant, name, seen, &windows))
                .collect()
        };
        self.primary_database.run(read).await
    }

    /// How many the same list has on all its pages.
    pub async fn count_end_users(
        &self,
        tenant: Arc<str>,
        wanted: NameSearch,
    ) -> Result<usize, StoreError> {
        const LABELS: &str = "FROM labels WHERE tenant = ? AND kind = 'end_user'";
        let count = move |connection: &Connection| {
            if wanted.finds_everything() {
                let sql = format!("SELECT count(*) {LABELS}");
                let count: Option<i64> = connection.value(&sql, &values![&tenant])?;
                return Ok(count.unwrap_or(0) as usize);
            }
            let mut count = 0;
            connection.each(&format!("SELECT name {LABELS}"), &values![&tenant], |row| {
                count += usize::from(wanted.finds(Some(&row.get::<String>(0)?)));
                Ok::<_, StoreError>(())
            })?;
            Ok(count)
        };
        self.primary_database.run(count).await
    }

    /// `None` if nothing is known of that name.
    pub async fn end_user(
        &self,
        tenant: Arc<str>,
        zone: Zone,
        name: String,
    ) -> Result<Option<EndUserUse>, StoreError> {
        self.catch_up().await;
        let read = move |connection: &Connection| {
            let of_name = "WHERE tenant = ? AND kind = 'end_user' AND name = ?";
            let values = values![&tenant, &name];
            let listed = connection
                .all(&format!("SELECT last_seen FROM labels {of_name}"), &values, |row| row.get(0))?
                .pop();
            if listed.is_none()
                && !connection.exists(&format!("SELECT 1 FROM label_spend {of_name}"), &values)?
            {
                return Ok(None);
            }
            with_spend(
                connection,
                &tenant,
                name.clone(),
                listed.flatten(),
                &zone.windows_at(wall_clock::now()),
            )
            .map(Some)
        };
        self.primary_database.run(read).await
    }
}

fn with_spend(
    connection: &Connection,
    tenant: &str,
    id: String,
    last_seen_at: Option<Timestamp>,
    windows: &Windows,
) -> Result<EndUserUse> {
    let spent = label_spend::read(connection, (tenant, Kind::EndUser, &id), None, windows)?;
    let [day, week, month, total] =
        spent.map(|Spend { tokens, cost, .. }| Amounts { tokens, cost: Sum(cost) });
    Ok(EndUserUse { id, last_seen_at, spent: Spent { day, week, month, total } })
}
