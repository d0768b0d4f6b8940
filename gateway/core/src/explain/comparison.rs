//! How a prompt differs from its conversation's previous turn.

use std::collections::HashSet;
use std::sync::Arc;

use super::prompt::{KeyedPart, Prompt};
use super::turns::Turn;
use crate::meter::id::RequestId;
use crate::meter::inference::CacheCause;

/// A long part that differs but has about the same size is taken to be edited, as by a timestamp, and not replaced.
const MIN_EDITED_BYTES: u32 = 1_024;
const EDIT_BYTES: u32 = 32;
const EDIT_DIVISOR: u32 = 100;

pub struct Comparison {
    pub previous: Arc<Turn>,
    /// The first part that differs. Messages that only follow what the two share are no change.
    pub(super) change: Option<CacheCause>,
    /// How many messages the two start with.
    pub(super) same_messages: usize,
    /// The size of this prompt up to the last part that the previous one had too.
    reusable_bytes: u64,
    /// The size of the parts that both have, wherever they stand.
    pub(super) shared_bytes: u64,
}

impl Comparison {
    /// The previous turn, if this one has all its messages.
    pub fn continued(&self) -> Option<RequestId> {
        (self.same_messages == self.previous.prompt.messages.len()).then_some(self.previous.id)
    }

    /// How many tokens the cache could have had. Only the previous turn's total is a count, so a part of it goes by size.
    pub(super) fn reusable_tokens(&self) -> u64 {
        self.tokens_of(self.reusable_bytes)
    }

    /// About how many tokens the previous turn had before the message at `position`.
    pub(super) fn tokens_before(&self, position: usize) -> u64 {
        self.tokens_of(self.previous.prompt.bytes_before(position))
    }

    fn tokens_of(&self, bytes: u64) -> u64 {
        let share = (bytes as f64 / self.previous.prompt.bytes() as f64).min(1.0);
        (self.previous.input_tokens as f64 * share) as u64
    }

    /// `None` if `previous` is not of this conversation.
    pub(super) fn new(prompt: &Prompt, previous: Arc<Turn>) -> Option<Comparison> {
        let before = &previous.prompt;
        let pairs = prompt.messages.iter().zip(&before.messages);
        let same_messages = pairs.take_while(|(now, then)| now.digest == then.digest).count();
        let (last_kept, kept_bytes) = kept_after_the_difference(prompt, before, same_messages);
        let shared_messages = last_kept.map_or(same_messages, |position| position + 1);
        let is_system_same = prompt.system.digest == before.system.digest;
        let shares_system =
            (is_system_same && prompt.system.bytes > 0) || is_edit_of(prompt.system, before.system);
        // A session has side requests too, such as for a title, which share at most the tools.
        if shared_messages == 0 && !shares_system {
            return None;
        }

        let is_tools_same = prompt.tools.digest == before.tools.digest;
        let change = if !is_tools_same {
            Some(CacheCause::ToolsChanged)
        } else if !is_system_same
            || (last_kept.is_some() && same_messages < prompt.system_count.max(before.system_count))
        {
            Some(CacheCause::SystemChanged)
        } else if last_kept.is_some() {
            Some(CacheCause::MessageChanged)
        } else {
            (prompt.settings != before.settings).then_some(CacheCause::SettingsChanged)
        };
        let is_only_longer =
            is_tools_same && is_system_same && same_messages == before.messages.len();
        let mut shared_bytes = prompt.bytes_before(same_messages) + kept_bytes;
        for (is_same, part) in [(is_tools_same, prompt.tools), (is_system_same, prompt.system)] {
            shared_bytes -= if is_same { 0 } else { u64::from(part.bytes) };
        }
        Some(Comparison {
            change,
            same_messages,
            // A marker that has moved changes the size of the same messages.
            reusable_bytes: if is_only_longer && !prompt.is_plain {
                before.bytes()
            } else {
                prompt.bytes_before(shared_messages)
            },
            shared_bytes,
            previous,
        })
    }
}

/// Looks at the messages from `first` on, which is the first that differs. It gives the position of the last that the
/// previous turn had too, whole or edited, and the size of those that it had whole.
fn kept_after_the_difference(
    prompt: &Prompt,
    before: &Prompt,
    first: usize,
) -> (Option<usize>, u64) {
    let (Some(&now), Some(&then)) = (prompt.messages.get(first), before.messages.get(first)) else {
        return (None, 0);
    };
    // The last message was rewritten, and the conversation went on from there.
    let is_rewritten = first + 1 == before.messages.len() && prompt.messages.len() > first + 1;
    let mut last_kept =
        (!prompt.is_plain && (is_rewritten || is_edit_of(now, then))).then_some(first);
    let mut bytes = 0;
    let earlier: HashSet<u32> = before.messages[first..].iter().map(|part| part.digest).collect();
    for (position, part) in prompt.messages.iter().enumerate().skip(first) {
        if earlier.contains(&part.digest) {
            last_kept = Some(position);
            bytes += u64::from(part.bytes);
        }
    }
    (last_kept, bytes)
}

fn is_edit_of(now: KeyedPart, then: KeyedPart) -> bool {
    then.bytes >= MIN_EDITED_BYTES
        && now.bytes.abs_diff(then.bytes) <= EDIT_BYTES + then.bytes / EDIT_DIVISOR
}
