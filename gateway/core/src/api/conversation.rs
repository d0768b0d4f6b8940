//! Recognises a request as a later turn of an earlier one.
//!
//! A request is known by digests of its prompt up to the end of each message. It leaves only those of its
//! whole prompt and of its last answers, so two that share no more than a system prompt never match.

use std::hash::Hasher;

use smallvec::SmallVec;
use twox_hash::XxHash3_64;

/// How many messages a turn may add and still be recognised.
const MAX_ENDS: usize = 128;

/// A plain prompt has no messages, and is cut into pieces of so many bytes.
const PIECE_BYTES: usize = 128;

/// The same short prompt again is more likely another client's than a conversation, and saves next to nothing.
const FEWEST_TOKENS_OF_A_REPEAT: u64 = 256;

/// Places in a request's body.
#[derive(Clone, Default)]
pub struct MessageBoundaries {
    start: usize,
    /// The latest, in order.
    ends: SmallVec<[usize; 4]>,
    /// Where the last two answers end. Clients rewrite their latest messages from turn to turn, to move a cache's marker.
    answer_ends: [usize; 2],
    /// An answer before any question is a greeting, which all conversations share.
    has_question: bool,
    was_answer: bool,
}

pub struct PrefixHash {
    pub digest: u64,
    pub tokens: u64,
    is_remembered: bool,
}

#[derive(Default)]
pub struct PrefixHashes(Vec<PrefixHash>);

impl MessageBoundaries {
    pub(super) fn starting_at(start: usize) -> MessageBoundaries {
        MessageBoundaries { start, ..MessageBoundaries::default() }
    }

    pub(super) fn of_plain(prompt: std::ops::Range<usize>) -> MessageBoundaries {
        let pieces = prompt.len() / PIECE_BYTES;
        let ends = (pieces.saturating_sub(MAX_ENDS) + 1..=pieces)
            .map(|piece| prompt.start + piece * PIECE_BYTES);
        MessageBoundaries { ends: ends.collect(), ..MessageBoundaries::starting_at(prompt.start) }
    }

    pub(super) fn add_message(&mut self, end: usize, role: &[u8]) {
        if self.ends.len() == 2 * MAX_ENDS {
            self.ends.drain(..MAX_ENDS);
        }
        self.ends.push(end);
        let is_answer = role == b"assistant" && self.has_question;
        if is_answer {
            self.answer_ends = [self.answer_ends[usize::from(!self.was_answer)], end];
        }
        self.has_question = self.has_question || role == b"user";
        self.was_answer = is_answer;
    }

    /// `scope` keeps apart what no engine would share. `tokens` is the estimate for the whole body.
    pub fn prefix_hashes(&self, body: &[u8], scope: &[&str], tokens: u64) -> PrefixHashes {
        let mut hasher = XxHash3_64::new();
        let mut from = self.start;
        for part in scope.iter() {
            for bytes in [part.as_bytes(), b"\0"].iter() {
                hasher.write(bytes);
            }
        }
        let mark = |&end: &usize| {
            hasher.write(&body[std::mem::replace(&mut from, end)..end]);
            let new_bytes = self.ends[self.ends.len() - 1] - end;
            PrefixHash {
                digest: hasher.finish(),
                // Everything before the new bytes has been seen, including the tools, wherever they stand.
                tokens: (tokens as f64 * (1.0 - new_bytes as f64 / body.len() as f64)) as u64,
                is_remembered: self.answer_ends.contains(&end) || Some(&end) == self.ends.last(),
            }
        };
        PrefixHashes(self.ends.iter().map(mark).collect())
    }
}

impl PrefixHashes {
    pub fn longest_first(&self) -> impl Iterator<Item = &PrefixHash> {
        let is_short = self.0.last().is_some_and(|whole| whole.tokens < FEWEST_TOKENS_OF_A_REPEAT);
        self.0.iter().rev().skip(is_short.into())
    }

    /// The digests by which later turns will find this one.
    pub fn to_remember(&self) -> impl Iterator<Item = u64> {
        self.0.iter().filter(|mark| mark.is_remembered).map(|mark| mark.digest)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::api::endpoint::Route;
    use crate::api::request::Request;

    fn continues(earlier: &Value, later: &Value) -> bool {
        let [earlier, later] = [earlier, later].map(|body| {
            let route = if body["prompt"].is_null() { Route::Chat } else { Route::Completions };
            let request = Request::inspect(route, body.to_string().into(), 8).unwrap();
            request.message_boundaries.prefix_hashes(
                &request.body,
                &["tenant", "model"],
                request.estimated_input_tokens,
            )
        });
        later.longest_first().any(|mark| earlier.to_remember().any(|digest| digest == mark.digest))
    }

    fn chat(texts: &[&str]) -> Value {
        let roles = ["system"].into_iter().chain(["user", "assistant"].into_iter().cycle());
        let messages = roles.zip(texts).map(|(role, text)| json!({"role": role, "content": text}));
        json!({"model": "m", "max_tokens": texts.len() * 7, "messages": messages.collect::<Vec<_>>()})
    }

    #[test]
    fn a_later_turn_matches_and_a_shared_system_prompt_does_not() {
        assert!(continues(&chat(&["S", "a"]), &chat(&["S", "a", "b", "c"])));
        assert!(continues(&chat(&["S", "a", "b", "c"]), &chat(&["S", "a", "b", "C", "d", "e"])));
        assert!(continues(&chat(&["x"; 1_000]), &chat(&["x"; 1_128])));
        assert!(!continues(&chat(&["S", "a"]), &chat(&["S", "b"])));
        assert!(!continues(&chat(&["S", "a", "b", "c"]), &chat(&["S", "A", "b", "c"])));
        assert!(!continues(&chat(&["S", "a"]), &chat(&["S", "a"])));
        assert!(continues(&chat(&["S", &"a".repeat(2_000)]), &chat(&["S", &"a".repeat(2_000)])));
        let greeted = |text| json!({"model": "m", "messages": [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": text}]});
        assert!(!continues(&greeted("a"), &greeted("b")));
        assert!(continues(
            &chat(&["S", "a", "b", "c", "d", "e"]),
            &chat(&["S", "a", "b", "C", "D", "E", "f", "g"])
        ));
        assert!(!continues(&chat(&[]), &chat(&[])));
    }

    #[test]
    fn a_plain_prompt_matches_what_it_starts_with() {
        let plain = |parts: &[&str]| json!({"model": "m", "prompt": parts.iter().map(|part| part.repeat(900)).collect::<String>()});
        assert!(continues(&plain(&["S", "a"]), &plain(&["S", "a", "b"])));
        assert!(!continues(&plain(&["S", "a"]), &plain(&["S", "b"])));
    }
}
