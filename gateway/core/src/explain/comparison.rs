//! How a prompt differs from its conversation's previous turn.

use std::collections::HashSet;
use std::sync::Arc;

use super::prompt::{KeyedPart, Prompt};
use super::turns::Turn;
use crate::api::estimate::BYTES_PER_TOKEN;
use crate::meter::id::RequestId;
use crate::meter::inference::CacheCause;

/// A long system prompt that differs but has about the same size is taken to be edited, as by a timestamp, and not replaced.
const MIN_EDITED_BYTES: u32 = 1_024;
const EDIT_BYTES: u32 = 32;
const EDIT_DIVISOR: u32 = 100;

/// A turn that lacks less than this part of the one before has, for the sake of an estimate, all of it.
const NEARLY_ALL_DIVISOR: u64 = 100;

pub struct Comparison {
    pub previous: Arc<Turn>,
    /// The first part that differs. Messages that only follow what the two share are no change.
    pub(super) change: Option<CacheCause>,
    /// How many messages the two start with.
    pub(super) same_messages: usize,
    /// How much of this prompt the cache would have had without the change.
    reusable_bytes: u64,
    /// The size of the parts that both have, wherever they stand.
    pub(super) shared_bytes: u64,
}

/// What a prompt has of the previous turn, after the first message that differs.
#[derive(Default)]
struct Kept {
    /// The position of the last message that both have, whole or edited.
    last: Option<usize>,
    /// The size of those that both have whole.
    bytes: u64,
    /// Whether what differs is an edit of history. Otherwise it is new, as a document before a fixed instruction is.
    is_history: bool,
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

    /// The fewest that this can really be. An estimate may be far off, so it is halved, unless the count proves more: a byte
    /// of the text that is not reused is never more than a token.
    pub(super) fn least_reusable_tokens(&self) -> u64 {
        let other_bytes = self.previous.prompt.bytes().saturating_sub(self.reusable_bytes);
        let estimate = self.reusable_tokens();
        let by_size = (estimate / 2).min(self.reusable_bytes / (2 * BYTES_PER_TOKEN));
        let is_bounded = other_bytes == 0 || !self.previous.prompt.has_attachments;
        let by_count = self.previous.input_tokens.saturating_sub(other_bytes);
        if is_bounded { by_count.clamp(by_size, estimate) } else { by_size }
    }

    /// About how many tokens the previous turn had before the message at `position`.
    pub(super) fn tokens_before(&self, position: usize) -> u64 {
        self.tokens_of(self.previous.prompt.bytes_before(position))
    }

    fn tokens_of(&self, bytes: u64) -> u64 {
        let Turn { prompt, input_tokens, .. } = &*self.previous;
        let all = prompt.bytes();
        let tokens = (*input_tokens as f64 * (bytes as f64 / all as f64).min(1.0)) as u64;
        // An attachment may have any number of tokens, which must not be taken for those of the text.
        let may_lack_attachment =
            prompt.has_attachments && all.saturating_sub(bytes) > all / NEARLY_ALL_DIVISOR;
        if may_lack_attachment { tokens.min(bytes / BYTES_PER_TOKEN) } else { tokens }
    }

    /// `None` if `previous` is not of this conversation.
    pub(super) fn new(prompt: &Prompt, previous: Arc<Turn>) -> Option<Comparison> {
        let before = &previous.prompt;
        let pairs = prompt.messages.iter().zip(&before.messages);
        let same_messages = pairs.take_while(|(now, then)| now.digest == then.digest).count();
        let Kept { last: last_kept, bytes: kept_bytes, is_history } =
            Kept::after(same_messages, prompt, before);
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
            } else if is_history {
                prompt.bytes_before(shared_messages)
            } else {
                prompt.bytes_before(same_messages) + kept_bytes
            },
            shared_bytes,
            previous,
        })
    }
}

impl Kept {
    /// `first` is the position of the first message that differs.
    fn after(first: usize, prompt: &Prompt, before: &Prompt) -> Kept {
        let (Some(&now), Some(&then)) = (prompt.messages.get(first), before.messages.get(first))
        else {
            return Kept::default();
        };
        let is_system = first < prompt.system_count.min(before.system_count);
        // The last message was rewritten, and the conversation went on from there.
        let is_rewritten = !prompt.is_plain
            && first + 1 == before.messages.len()
            && prompt.messages.len() > first + 1;
        let mut last = (is_rewritten || (is_system && is_edit_of(now, then))).then_some(first);
        let (mut count, mut bytes) = (0, 0);
        let earlier: HashSet<u32> =
            before.messages[first..].iter().map(|part| part.digest).collect();
        for (position, part) in prompt.messages.iter().enumerate().skip(first) {
            if earlier.contains(&part.digest) {
                last = Some(position);
                count += 1;
                bytes += u64::from(part.bytes);
            }
        }
        let is_history =
            last.is_some_and(|last| is_system || count > 1 || last + 1 < prompt.messages.len());
        Kept { last, bytes, is_history }
    }
}

fn is_edit_of(now: KeyedPart, then: KeyedPart) -> bool {
    then.bytes >= MIN_EDITED_BYTES
        && now.bytes.abs_diff(then.bytes) <= EDIT_BYTES + then.bytes / EDIT_DIVISOR
}
