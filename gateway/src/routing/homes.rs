//! Which lane last had each conversation.

use std::collections::HashMap;

use super::LaneId;
use crate::protocol::conversation::Marks;

/// Up to twice as many are kept, in about 4 MiB. A turn adds one or two.
const GENERATION: usize = 57_000;

#[derive(Default)]
pub struct Homes {
    newer: HashMap<u64, LaneId>,
    older: HashMap<u64, LaneId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Home {
    pub lane: LaneId,
    /// About how much of the prompt it has seen.
    pub tokens: u64,
}

impl Homes {
    /// The lane that has had the longest start of this conversation.
    pub fn find(&self, marks: &Marks) -> Option<Home> {
        marks.longest_first().find_map(|mark| {
            let lane = *self.newer.get(&mark.digest).or_else(|| self.older.get(&mark.digest))?;
            Some(Home { lane, tokens: mark.tokens })
        })
    }

    pub fn remember(&mut self, digest: u64, lane: LaneId) {
        if self.newer.len() >= GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(digest, lane);
    }

    pub fn of(&self, lane: LaneId) -> Vec<u64> {
        let older = self.older.iter().filter(|(digest, _)| !self.newer.contains_key(digest));
        older.chain(&self.newer).filter(|(_, home)| **home == lane).map(|it| *it.0).collect()
    }
}
