//! Finds things by a part of their name, in any case. SQLite and PostgreSQL would each fold case their own way.

use crate::sql::Result;

const ROWS_READ_AT_ONCE: u32 = 2_000;

/// The default finds everything.
#[derive(Clone, Default)]
pub struct NameSearch(Option<String>);

impl NameSearch {
    pub fn new(text: Option<&str>) -> NameSearch {
        NameSearch(text.map(|text| text.trim().to_lowercase()))
    }

    pub(crate) fn finds(&self, name: Option<&str>) -> bool {
        self.0
            .as_ref()
            .is_none_or(|wanted| name.is_some_and(|name| name.to_lowercase().contains(wanted)))
    }
}

/// Reads pages, each from after the `cursor` of the last row before it, until `limit` rows are wanted. The first page
/// is of that size, which is enough unless rows are left out.
pub(crate) fn collect_wanted<T>(
    mut after: String,
    limit: u32,
    page: impl Fn(&str, u32) -> Result<Vec<T>>,
    cursor: impl Fn(&T) -> &str,
    is_wanted: impl Fn(&T) -> bool,
) -> Result<Vec<T>> {
    let mut found = Vec::new();
    let mut size = limit;
    while found.len() < limit as usize {
        let rows = page(&after, size)?;
        let next =
            rows.last().filter(|_| rows.len() == size as usize).map(|last| cursor(last).to_owned());
        found.extend(rows.into_iter().filter(&is_wanted));
        let Some(next) = next else { break };
        (after, size) = (next, ROWS_READ_AT_ONCE);
    }
    found.truncate(limit as usize);
    Ok(found)
}
