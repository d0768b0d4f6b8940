//! The ids of tool calls, fitted to what each side takes.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use twox_hash::XxHash3_64;

use super::tool_names::is_word_letter;
use crate::api::dialect::CallIds;

/// Marks an id that holds another in base64.
const ENCODED: &str = "tacho_";

/// An upstream's id as a client of Messages may have it. Kimi's templates need `functions.ls:0` back as it
/// was, and Anthropic would refuse it if the conversation moved there.
pub(super) fn for_messages_client(id: &str) -> Cow<'_, str> {
    if id.chars().all(is_word_letter) {
        id.into()
    } else {
        format!("{ENCODED}{}", BASE64_URL_SAFE_NO_PAD.encode(id)).into()
    }
}

/// Undoes [`for_messages_client`].
pub(super) fn from_messages_client(id: &str) -> Cow<'_, str> {
    let decoded = || {
        let original = BASE64_URL_SAFE_NO_PAD.decode(id.strip_prefix(ENCODED)?).ok()?;
        let original = String::from_utf8(original).ok()?;
        // The id is written into a string as it is, so it must be a string's contents.
        serde_json::from_str::<String>(&format!("\"{original}\"")).is_ok().then_some(original)
    };
    decoded().map_or(id.into(), Cow::Owned)
}

/// The ids of a conversation's earlier calls. They only join a call to its result, so they need no way back.
pub(super) struct HistoryIds {
    rule: CallIds,
    /// For each of the client's ids, that of the latest call which had it.
    latest: HashMap<String, String>,
    taken: HashSet<String>,
}

impl HistoryIds {
    pub fn new(rule: CallIds) -> HistoryIds {
        HistoryIds { rule, latest: HashMap::new(), taken: HashSet::new() }
    }

    /// An API with a rule for ids also wants them unique, and some engines begin every turn with `call_0`.
    pub fn of_call(&mut self, id: &str) -> String {
        if self.rule == CallIds::Any {
            return id.into();
        }
        let mut fitted = self.fit(id);
        if self.taken.contains(&fitted) {
            fitted = self.digest(id, self.taken.len() as u64);
        }
        self.taken.insert(fitted.clone());
        self.latest.insert(id.into(), fitted.clone());
        fitted
    }

    pub fn of_result(&self, id: &str) -> String {
        self.latest.get(id).cloned().unwrap_or_else(|| self.fit(id))
    }

    fn fit(&self, id: &str) -> String {
        match self.rule {
            CallIds::Any => id.into(),
            CallIds::AtMost(length) if (1..=length).contains(&id.len()) => id.into(),
            CallIds::Word if !id.is_empty() => id.replace(|letter| !is_word_letter(letter), "_"),
            CallIds::NineAlphanumerics
                if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) =>
            {
                id.into()
            }
            _ => self.digest(id, 0),
        }
    }

    fn digest(&self, id: &str, seed: u64) -> String {
        let digits = format!("{:016x}", XxHash3_64::oneshot_with_seed(seed, id.as_bytes()));
        if self.rule == CallIds::NineAlphanumerics {
            digits[..9].into()
        } else {
            format!("call_{digits}")
        }
    }
}
