//! The sessions of those who have signed in to the admin listener. Of a session's cookie only the SHA-256 is stored.

use std::sync::Arc;
use std::time::Duration;

use super::database::Database;
use super::secrets::{random_name, sha256};
use super::sql::{AdvisoryLock, Connection, Json, Result, Row, values};
use crate::wall_clock;

/// A further one ends the person's oldest.
const MAX_SESSIONS_OF_A_PERSON: i64 = 20;

pub struct Sessions(pub(super) Arc<Database>);

/// Someone whom the identity provider vouches for.
#[derive(Clone, Debug)]
pub struct Person {
    pub name: String,
    pub groups: Vec<String>,
}

impl Sessions {
    /// Returns the secret for the session's cookie.
    pub async fn start(
        &self,
        Person { name, groups }: Person,
        lifetime: Duration,
    ) -> Result<String> {
        let start = move |connection: &Connection| {
            let secret = random_name::<32>("");
            let now = wall_clock::now();
            let transaction = connection.write(AdvisoryLock::Tidying)?;
            let sql = "DELETE FROM sessions WHERE expires_at <= ?1 OR (name = ?2 AND sha256 NOT IN (
                           SELECT sha256 FROM sessions WHERE name = ?2 ORDER BY expires_at DESC LIMIT ?3
                       ))";
            transaction.execute(sql, &values![now, &name, MAX_SESSIONS_OF_A_PERSON - 1])?;
            let digest = sha256(secret.as_bytes());
            transaction.execute(
                "INSERT INTO sessions VALUES (?, ?, ?, ?)",
                &values![&digest, &name, Json(&groups), now.after(lifetime)],
            )?;
            transaction.commit().map(|()| secret)
        };
        self.0.run(start).await
    }

    /// `None` if the session has expired or ended, or never was.
    pub async fn find(&self, secret: &str) -> Result<Option<Person>> {
        let digest = sha256(secret.as_bytes());
        let read = |row: &dyn Row| row.take().map(|(name, Json(groups))| Person { name, groups });
        let sql = "SELECT name, member_of FROM sessions WHERE sha256 = ? AND expires_at > ?";
        self.0
            .run(move |connection| {
                connection
                    .all(sql, &values![&digest, wall_clock::now()], read)
                    .map(|mut found| found.pop())
            })
            .await
    }

    pub async fn end(&self, secret: &str) -> Result<()> {
        let digest = sha256(secret.as_bytes());
        self.0
            .run(move |connection| {
                connection
                    .execute("DELETE FROM sessions WHERE sha256 = ?", &values![&digest])
                    .map(drop)
            })
            .await
    }
}
