//! The end user, session, tags and trace id that a client attaches to a request, for its receipt.

use std::borrow::Cow;
use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName};
use tacho_core::api::headers::presented_key;
use tacho_core::wire::traceparent::Traceparent;

use crate::config;

const USER: HeaderName = HeaderName::from_static("x-tacho-user");
const SESSION: HeaderName = HeaderName::from_static("x-tacho-session");
const TAGS: HeaderName = HeaderName::from_static("x-tacho-tags");

const CLAUDE_CODE_SESSION: HeaderName = HeaderName::from_static("x-claude-code-session-id");

const MAX_VALUE_BYTES: usize = 256;
const MAX_TAG_NAME_BYTES: usize = 64;
const MAX_TAGS: usize = 16;

/// A shorter key may be part of a name by chance.
const MIN_KEY_BYTES: usize = 8;

#[derive(Default)]
pub(super) struct Attribution<'a> {
    /// Some apps name their user by its API key, which must not reach the ledger.
    key: Option<&'a str>,
    pub end_user: Option<String>,
    pub session: Option<String>,
    pub tags: BTreeMap<String, String>,
    pub trace_id: Option<String>,
    /// Whether something was cut to fit. A label is no reason to fail a request.
    pub truncated: bool,
}

impl<'a> Attribution<'a> {
    pub fn read(
        headers: &'a HeaderMap,
        user_in_body: Option<String>,
        named: &config::Attribution,
    ) -> Attribution<'a> {
        let text = |name: &HeaderName| {
            headers
                .get(name)
                .filter(|value| !value.is_empty())
                .map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        let user = text(&USER).or_else(|| named.user_headers.iter().find_map(text));
        let user = user.or(user_in_body.filter(|user| !user.is_empty()).map(Cow::Owned));
        let session = text(&SESSION).or_else(|| named.session_headers.iter().find_map(text));
        let session = session.or_else(|| text(&CLAUDE_CODE_SESSION));

        let mut found = Attribution {
            key: presented_key(headers)
                .and_then(|key| str::from_utf8(key).ok())
                .filter(|key| key.len() >= MIN_KEY_BYTES),
            trace_id: Traceparent::of(headers).map(|parent| parent.trace_id()),
            ..Attribution::default()
        };
        found.end_user = user.map(|user| found.fit(&user, MAX_VALUE_BYTES));
        found.session = session.map(|session| found.fit(&session, MAX_VALUE_BYTES));
        for name in &named.tag_headers {
            if let Some(value) = text(name) {
                found.tag(name.as_str(), &value);
            }
        }
        for list in headers.get_all(TAGS) {
            for pair in String::from_utf8_lossy(list.as_bytes()).split(',') {
                let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
                found.tag(name.trim(), value.trim());
            }
        }
        found
    }

    fn tag(&mut self, name: &str, value: &str) {
        if name.is_empty() {
            return;
        }
        let name = self.fit(name, MAX_TAG_NAME_BYTES);
        let value = self.fit(value, MAX_VALUE_BYTES);
        if self.tags.len() < MAX_TAGS || self.tags.contains_key(&name) {
            self.tags.insert(name, value);
        } else {
            self.truncated = true;
        }
    }

    fn fit(&mut self, text: &str, max_bytes: usize) -> String {
        let text = match self.key.filter(|key| text.contains(key)) {
            Some(key) => Cow::Owned(text.replace(key, "[redacted]")),
            None => Cow::Borrowed(text),
        };
        self.truncated |= text.len() > max_bytes;
        text[..text.floor_char_boundary(max_bytes)].to_owned()
    }
}
