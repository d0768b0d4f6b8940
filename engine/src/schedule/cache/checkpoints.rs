//! The positions from which a later request is likely to go on.
//!
//! Pages of full attention serve a hit anywhere. A recurrent state or a window serves one only where it
//! was kept, and keeping one costs as much as hundreds or thousands of tokens' pages.

use tacho_kernels::PAGE_TOKENS;

use super::pages::Retention;

/// The next turn of a chat repeats the prompt, but for the few tokens that open the reply.
const GENERATION_PROMPT_TOKENS: usize = 8;

/// A long prompt that changes in its middle is computed again from the last multiple of this.
const PROMPT_INTERVAL: usize = 8_192;

/// After a preemption, a reply is computed again from the last multiple of this, while there is room.
const REPLY_INTERVAL: usize = 256;

/// A checkpoint takes a step of its own, which is not worth saving fewer tokens than this.
const LEAST_GAP: usize = 2 * PAGE_TOKENS;

/// Each is at the end of a page.
#[derive(Default)]
pub(crate) struct Checkpoints {
    /// In rising order.
    in_prompt: Vec<usize>,
    /// `None` if the cache is off.
    prompt_end: Option<usize>,
}

impl Checkpoints {
    /// The sequence starts at `hit`. Its tokens are those of an earlier one up to `branch`.
    pub fn new(prompt: &[u32], end_tokens: &[u32], hit: usize, branch: usize) -> Checkpoints {
        // A chat's first turn is its system prompt, which other chats share.
        let first_turn = prompt.iter().position(|token| end_tokens.contains(token)).unwrap_or(0);
        let before_reply = prompt.len().saturating_sub(GENERATION_PROMPT_TOKENS);
        let intervals = (0..prompt.len()).step_by(PROMPT_INTERVAL);
        let mut in_prompt = vec![hit];
        for position in [before_reply, first_turn, branch].into_iter().chain(intervals) {
            let position = position / PAGE_TOKENS * PAGE_TOKENS;
            if position > hit && in_prompt.iter().all(|other| other.abs_diff(position) >= LEAST_GAP)
            {
                in_prompt.push(position);
            }
        }
        in_prompt.sort_unstable();
        Checkpoints { in_prompt, prompt_end: Some(prompt.len()) }
    }

    /// The first one after this position.
    pub fn after(&self, position: usize) -> Option<(usize, Retention)> {
        match self.in_prompt.iter().find(|checkpoint| **checkpoint > position) {
            Some(&checkpoint) => Some((checkpoint, Retention::Kept)),
            None => Some((
                (position.max(self.prompt_end?) + 1).next_multiple_of(REPLY_INTERVAL),
                Retention::Brief,
            )),
        }
    }

    /// How long to keep a page that a window of this size has passed.
    pub fn retention(&self, page: usize, window: usize) -> Retention {
        let start = page * PAGE_TOKENS;
        let is_read =
            |checkpoint: &usize| (start..start + PAGE_TOKENS + window).contains(checkpoint);
        if self.in_prompt.iter().chain(&self.prompt_end).any(is_read) {
            Retention::Kept
        } else {
            Retention::Brief
        }
    }
}
