//! Lists, and the cursors that lead from page to page. A cursor is safe to put in a query as it is.

use std::num::NonZeroU32;

use schemars::{JsonSchema, json_schema};
use serde::{Deserialize, Serialize};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::schema;
use tacho_store::NameSearch;

const DEFAULT_LIMIT: u32 = 100;
const MAX_LIMIT: u32 = 1_000;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}List")]
pub(super) struct List<T> {
    pub data: Vec<T>,
    /// What to pass as `after` for the next page.
    pub next: Option<String>,
}

/// The length of a page.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(from = "NonZeroU32")]
pub(super) struct Limit(Option<NonZeroU32>);

/// The cursor of a list whose entries are numbered.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Number(pub i64);

/// The query of a numbered list that shows the newest first.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Latest {
    pub tenant: Option<String>,
    #[serde(default)]
    pub limit: Limit,
    after: Option<Number>,
}

/// The query of a list in order of name.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ByName {
    #[serde(default)]
    pub limit: Limit,
    #[serde(default)]
    #[schemars(regex(pattern = "^([0-9a-fA-F]{2})*$"))]
    after: String,
}

/// The same, with a search.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NameQuery {
    /// Only those whose names have this text, in any case.
    search: Option<String>,
    /// Adds how each stands against its limits.
    #[serde(default)]
    pub with_status: bool,
    #[serde(default)]
    pub limit: Limit,
    #[serde(default)]
    #[schemars(regex(pattern = "^([0-9a-fA-F]{2})*$"))]
    after: String,
}

impl ByName {
    pub fn after(&self) -> Result<String, ApiError> {
        name_in_cursor(&self.after)
    }
}

impl NameQuery {
    pub fn after(&self) -> Result<String, ApiError> {
        name_in_cursor(&self.after)
    }

    pub fn wanted(&self) -> NameSearch {
        NameSearch::new(self.search.as_deref())
    }
}

fn name_in_cursor(cursor: &str) -> Result<String, ApiError> {
    Ok(String::from_utf8_lossy(&hex_decoded(cursor).ok_or_else(bad_cursor)?).into_owned())
}

impl Latest {
    pub fn before(&self) -> i64 {
        Number::or_last(self.after)
    }
}

impl Number {
    pub fn or_last(given: Option<Number>) -> i64 {
        given.map_or(i64::MAX, |number| number.0)
    }
}

impl TryFrom<String> for Number {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_plain = text.len() <= 18 && text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse()
            .ok()
            .filter(|_| is_plain)
            .map(Number)
            .ok_or("expected the 'next' of an earlier page")
    }
}

schema!(Number, |_| json_schema!({"type": "string", "pattern": "^[0-9]{1,18}$"}));

schema!(Limit, |_| json_schema!({"type": "integer", "minimum": 1, "maximum": u32::MAX}));

impl From<NonZeroU32> for Limit {
    fn from(asked: NonZeroU32) -> Limit {
        Limit(Some(asked))
    }
}

impl Limit {
    pub fn get(self) -> u32 {
        self.within(DEFAULT_LIMIT, MAX_LIMIT)
    }

    pub fn within(self, default: u32, most: u32) -> u32 {
        self.0.map_or(default, u32::from).min(most)
    }

    /// How many to fetch, to learn whether there is another page.
    pub fn with_lookahead_row(self) -> u32 {
        self.get() + 1
    }

    pub fn page<T>(self, mut found: Vec<T>, cursor: impl FnOnce(&T) -> String) -> List<T> {
        let has_more = found.len() > self.get() as usize;
        found.truncate(self.get() as usize);
        List { next: found.last().filter(|_| has_more).map(cursor), data: found }
    }
}

pub(super) fn bad_cursor() -> ApiError {
    ApiError::in_field(Code::InvalidValue, "after", "must be the 'next' of an earlier page")
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn hex_decoded(hex: &str) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(pair.first()?)? * 16 + digit(pair.get(1)?)?) as u8);
    hex.as_bytes().chunks(2).map(byte).collect()
}
