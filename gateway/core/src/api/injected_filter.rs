//! Keeps from a streaming client what the gateway asked of the engine for its own use.

use std::ops::Range;

use smallvec::SmallVec;

use super::dialect::Dialect;
use super::reply::Reply;
use super::rewrite::InjectedFields;
use crate::wire::json::{Value, copy_without_members};
use crate::wire::sse::Frame;

pub struct InjectedFieldFilter {
    injected: InjectedFields,
    /// The member that asking for usage has moved from the finish chunk to the usage chunk.
    moved: Option<&'static str>,
    /// A finish chunk that waits for that member, and where in it the member belongs.
    waiting: Option<(Vec<u8>, usize)>,
}

impl InjectedFieldFilter {
    pub fn new(injected: InjectedFields, dialect: &Dialect) -> Self {
        InjectedFieldFilter {
            injected,
            moved: dialect.moves_to_usage_chunk.filter(|_| injected.usage),
            waiting: None,
        }
    }

    /// Appends what the client would have seen of this chunk had it called the engine itself.
    pub fn pass(&mut self, frame: &Frame<'_>, json: &[u8], chunk: &Reply<'_>, out: &mut Vec<u8>) {
        let is_usage_chunk = chunk.choices.is_empty() && chunk.usage.is_some();
        if is_usage_chunk && self.injected.usage {
            if let (Some((finish, at)), Some(name)) = (&mut self.waiting, self.moved) {
                let value = member(json, name);
                if !value.is_null() {
                    let added = [b",\"", name.as_bytes(), b"\":", value.raw()].concat();
                    finish.splice(*at..*at, added.into_iter().filter(|&byte| byte != b'\n'));
                }
            }
            return self.release(out);
        }
        self.release(out);
        out.reserve(frame.raw.len());

        let hidden = self.hidden_members(chunk);
        if chunk.finishes_a_choice() && self.moved.is_some_and(|name| member(json, name).is_null())
        {
            let mut finish = Vec::new();
            let mut closing_brace = 0;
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
        let hide_usage = self.injected.usage || (self.injected.running_usage && has_choices);
        let hide_timings =
            self.injected.running_timings && has_choices && !chunk.finishes_a_choice();
        let usage = chunk.usage_member.clone().filter(|_| hide_usage);
        let timings = chunk.timings_member.clone().filter(|_| hide_timings);
        let mut hidden: SmallVec<[_; 2]> = usage.into_iter().chain(timings).collect();
        hidden.sort_unstable_by_key(|member| member.start);
        hidden
    }
}

fn member<'a>(json: &'a [u8], name: &str) -> Value<'a> {
    Value::object_in(json).map_or(Value::NULL, |object| object.get(name))
}
