//! What is kept of a prompt: a keyed digest and a size for each part.

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use crate::api::outline::{Digest, Part};
use crate::api::request::Request;

/// How many messages a turn may add and still be found by the last messages of the one before.
const SEARCHED_MESSAGES: usize = 48;

/// Clients rewrite their last messages, so a turn is remembered by several.
const REMEMBERED_MESSAGES: usize = 3;

/// Without the key, nobody can test a guess of a text against its digest.
#[derive(Clone, Copy)]
pub struct DigestKey(SipHasher13);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prompt {
    pub(super) tools: KeyedPart,
    pub(super) system: KeyedPart,
    pub(super) settings: u32,
    pub(super) messages: Box<[KeyedPart]>,
    /// These are as in [`crate::api::outline::Messages`].
    pub(super) undigested_bytes: u64,
    pub(super) system_count: usize,
    pub(super) last_question: usize,
    pub(super) first_reasoning: Option<usize>,
    pub(super) is_plain: bool,
    pub(super) has_attachments: bool,
    /// Whether the request shows that it is not its conversation's first.
    pub(super) has_history: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u32; 2]", into = "[u32; 2]")]
pub(super) struct KeyedPart {
    pub digest: u32,
    pub bytes: u32,
}

/// A key stands for a session, or for two messages in a row wherever they stand. A turn is thus found even if the start
/// of its prompt has changed.
pub struct TurnKeys {
    /// The keys that the previous turn may have, the likeliest first.
    pub searched: Vec<u64>,
    pub remembered: SmallVec<[u64; REMEMBERED_MESSAGES + 2]>,
}

impl DigestKey {
    pub fn new(key: u128) -> DigestKey {
        DigestKey(SipHasher13::new_with_key(&key.to_le_bytes()))
    }

    /// A key under which no digest matches those of another scope.
    pub fn within(self, scope: impl Hash) -> DigestKey {
        let [first, second] = [0_u8, 1].map(|half| self.digest((half, &scope)));
        DigestKey(SipHasher13::new_with_keys(first, second))
    }

    fn digest(self, value: impl Hash) -> u64 {
        let mut hasher = self.0;
        value.hash(&mut hasher);
        hasher.finish()
    }

    fn part(self, Part { digest, bytes }: Part) -> KeyedPart {
        KeyedPart {
            digest: self.digest(digest.0) as u32,
            bytes: bytes.try_into().unwrap_or(u32::MAX),
        }
    }
}

impl Prompt {
    /// `None` for a request that is not one prompt to generate from.
    pub fn of(request: &Request, key: DigestKey) -> Option<Prompt> {
        let outline = &request.outline;
        let messages = &outline.messages;
        (request.route.generates() && request.prompts == 1).then(|| Prompt {
            tools: key.part(outline.tools),
            system: key.part(outline.system),
            settings: key.digest(outline.settings.0) as u32,
            messages: messages.parts.iter().map(|&part| key.part(part)).collect(),
            undigested_bytes: messages.undigested_bytes,
            system_count: messages.system_count,
            last_question: messages.last_question,
            first_reasoning: messages.first_reasoning,
            is_plain: messages.is_plain,
            has_attachments: request.has_attachments(),
            has_history: messages.has_answer || request.continues_a_response(),
        })
    }

    /// The size of all that stands before the message at `position`.
    pub(super) fn bytes_before(&self, position: usize) -> u64 {
        let parts =
            [&self.tools, &self.system].into_iter().chain(self.messages.iter().take(position));
        parts.map(|part| u64::from(part.bytes)).sum()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes_before(usize::MAX).saturating_add(self.undigested_bytes)
    }
}

impl TurnKeys {
    pub fn of(request: &Request, session: Option<&str>, key: DigestKey) -> TurnKeys {
        let messages = &request.outline.messages;
        // Many conversations share a system prompt, so it is no sign of which one this is.
        let parts = messages.parts.get(messages.system_count..).unwrap_or_default();
        let key_at = |position: usize| {
            let before = position.checked_sub(1).map_or(Digest::default(), |at| parts[at].digest);
            key.digest((before.0, parts[position].digest.0))
        };
        let latest = (1..parts.len()).rev().take(SEARCHED_MESSAGES).map(key_at);
        let of_session = session.map(|session| key.digest(session));
        let of_opening = (!parts.is_empty()).then(|| key_at(0));
        let searched: Vec<u64> = of_session.into_iter().chain(latest).chain(of_opening).collect();
        let leading = usize::from(session.is_some()) + REMEMBERED_MESSAGES;
        let mut remembered: SmallVec<_> = searched.iter().copied().take(leading).collect();
        remembered.extend(of_opening.filter(|_| searched.len() > leading));
        TurnKeys { searched, remembered }
    }
}

impl From<[u32; 2]> for KeyedPart {
    fn from([digest, bytes]: [u32; 2]) -> Self {
        KeyedPart { digest, bytes }
    }
}

impl From<KeyedPart> for [u32; 2] {
    fn from(KeyedPart { digest, bytes }: KeyedPart) -> Self {
        [digest, bytes]
    }
}
