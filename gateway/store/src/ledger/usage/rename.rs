//! Moves end users' totals to another name.

use std::collections::{BTreeSet, HashSet};

use super::cover::Span;
use super::rollups::{self, Rollup, Table};
use super::scope::{Detail, Scope};
use crate::StoreError;
use crate::sql::{Connection, Result};

/// The rows that some of a tenant's end users have, each as its table, span, start, key and name.
#[derive(Default)]
pub(in crate::ledger) struct EndUserRows(BTreeSet<(Table, Span, i64, String, String)>);

impl EndUserRows {
    /// Adds the rows that have usage from `since` on. It reads all the tenant's rows of that time.
    pub fn find(
        &mut self,
        connection: &Connection,
        tenant: &str,
        names: &HashSet<String>,
        since: i64,
    ) -> Result<()> {
        let only_name = names.iter().next().filter(|_| names.len() == 1).cloned();
        let scope = Scope { tenant: Some(tenant.into()), end_user: only_name, ..Scope::default() };
        for table in [Table::Usage, Table::Fallbacks] {
            for &span in Detail::EndUser.spans() {
                let rollup = Rollup { table, detail: Detail::EndUser, span };
                rollups::scan(
                    connection,
                    rollup,
                    span.around(since).start..i64::MAX,
                    &scope,
                    false,
                    |start, labels, _| {
                        if names.contains(labels.end_user) {
                            self.0.insert((
                                table,
                                span,
                                start,
                                labels.key_id.into(),
                                labels.end_user.into(),
                            ));
                        }
                        Ok::<_, StoreError>(())
                    },
                )?;
            }
        }
        Ok(())
    }

    pub fn rename(self, connection: &Connection, tenant: &str, new_name: &str) -> Result<()> {
        for (table, span, start, key_id, name) in self.0 {
            let rollup = Rollup { table, detail: Detail::EndUser, span };
            rollups::rename_end_user(
                connection,
                rollup,
                start,
                [tenant, &key_id, &name],
                new_name,
            )?;
        }
        Ok(())
    }
}
