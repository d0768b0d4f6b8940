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

    /// A short text is a part of most ids, so an id is found only by `key_` and its first digits.
    pub(crate) fn is_start_of_key_id(&self, id: &str) -> bool {
        self.0.as_ref().is_some_and(|wanted| wanted.len() > "key_".len() && id.starts_with(wanted))
    }

    pub(crate) fn finds_everything(&self) -> bool {
        self.0.is_none()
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
