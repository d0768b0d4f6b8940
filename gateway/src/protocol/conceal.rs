//! Keeps from a streaming client what the gateway asked of the engine for its own use.

use std::ops::Range;

use smallvec::SmallVec;

use super::dialect::Dialect;
use super::json::copy_without_members;
use super::plan::Unasked;
use super::reply::Reply;
use super::sse::Frame;

pub struct Concealer {
    unasked: Unasked,
    returns_timings: bool,
    /// A finish chunk that waits for its timings, and where in it they belong.
    waiting: Option<(Vec<u8>, usize)>,
}

impl Concealer {
    pub fn new(unasked: Unasked, dialect: &Dialect) -> Self {
        Concealer {
            unasked,
            returns_timings: unasked.usage && dialect.usage_chunk_takes_timings,
            waiting: None,
        }
    }

    /// Appends what the client would have seen of this chunk had it called the engine itself.
    pub fn pass(&mut self, frame: &Frame<'_>, json: &[u8], chunk: &Reply<'_>, out: &mut Vec<u8>) {
        let is_usage_chunk = chunk.choices.is_empty() && chunk.usage.is_some();
        if is_usage_chunk && self.unasked.usage {
            if let (Some((finish, at)), Some(timings)) = (&mut self.waiting, &chunk.timings_member)
            {
                let timings = json[timings.clone()].iter().filter(|&&byte| byte != b'\n');
                finish.splice(*at..*at, b",".iter().chain(timings).copied());
            }
            return self.release(out);
        }
        self.release(out);
        out.reserve(frame.raw.len());

        let hidden = self.hidden_members(chunk);
        if self.returns_timings && chunk.finishes_a_choice() && chunk.timings_member.is_none() {
            let (mut finish, mut closing_brace) = (Vec::new(), 0);
            frame.copy_with_data(&mut finish, |finish| {
                copy_without_members(json, &hidden, finish);
                closing_brace = finish.trim_ascii_end().len() - 1;
            });
            self.waiting = Some((finish, closing_brace));
        } else if hidden.is_empty() {
            out.extend_from_slice(frame.raw);
        } else {
            frame.copy_with_data(out, |out| copy_without_members(json, &hidden, out));
        }
    }

    /// Whether a finish chunk is held back. Its usage chunk is normally in the same read or the next.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Appends the chunk that was held back, if there is one.
    pub fn release(&mut self, out: &mut Vec<u8>) {
        if let Some((finish, _)) = self.waiting.take() {
            out.extend_from_slice(&finish);
        }
    }

    fn hidden_members(&self, chunk: &Reply<'_>) -> SmallVec<[Range<usize>; 2]> {
        let has_choices = !chunk.choices.is_empty();
        let hide_usage = self.unasked.usage || (self.unasked.running_usage && has_choices);
        let hide_timings =
            self.unasked.running_timings && has_choices && !chunk.finishes_a_choice();
        let usage = chunk.usage_member.clone().filter(|_| hide_usage);
        let timings = chunk.timings_member.clone().filter(|_| hide_timings);
        let mut hidden: SmallVec<[_; 2]> = usage.into_iter().chain(timings).collect();
        hidden.sort_unstable_by_key(|member| member.start);
        hidden
    }
}
