//! The latest turn of each conversation, in bounded memory.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::prompt::Prompt;
use crate::meter::id::RequestId;
use crate::meter::time::Timestamp;

/// Up to twice as much is kept.
const GENERATION_BYTES: usize = 4 << 20;

/// About what a hash table spends on an entry, with the room that it keeps free.
const BYTES_PER_ENTRY: usize = 96;

/// How many turns that share something with a request are compared with it.
pub const MAX_CANDIDATES: usize = 4;

/// A request whose prompt an engine has computed. Replicas of different releases read it, so it only ever gains fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Turn {
    pub id: RequestId,
    pub prompt: Prompt,
    /// The upstream's name, and the replica's too if each has an engine of its own.
    pub engine: Arc<str>,
    pub upstream_model: Arc<str>,
    pub ended_at: Timestamp,
    pub input_tokens: u64,
    /// How many tokens the cache had afterwards, where the provider caches only what it is asked to.
    pub stored_tokens: Option<u64>,
}

#[derive(Default)]
pub struct TurnTable {
    newer: Generation,
    older: Generation,
}

#[derive(Default)]
struct Generation {
    ids: HashMap<u64, RequestId>,
    turns: HashMap<RequestId, Arc<Turn>>,
    bytes: usize,
}

impl TurnTable {
    pub fn find(&self, keys: &[u64]) -> SmallVec<[Arc<Turn>; MAX_CANDIDATES]> {
        let mut found: SmallVec<[Arc<Turn>; MAX_CANDIDATES]> = SmallVec::new();
        for turn in
            keys.iter().filter_map(|key| self.newer.get(key).or_else(|| self.older.get(key)))
        {
            if found.len() < MAX_CANDIDATES && found.iter().all(|known| known.id != turn.id) {
                found.push(turn.clone());
            }
        }
        found
    }

    /// `continued` is a turn that this one has all of, and so takes the place of.
    pub fn remember(&mut self, turn: Arc<Turn>, keys: &[u64], continued: Option<RequestId>) {
        if self.newer.bytes >= GENERATION_BYTES {
            self.older = std::mem::take(&mut self.newer);
        }
        let newer = &mut self.newer;
        if let Some(earlier) = continued.and_then(|id| newer.turns.remove(&id)) {
            newer.bytes -= earlier.size();
        }
        for &key in keys {
            if newer.ids.insert(key, turn.id).is_none() {
                newer.bytes += BYTES_PER_ENTRY;
            }
        }
        newer.bytes += turn.size();
        newer.turns.insert(turn.id, turn);
    }
}

impl Generation {
    fn get(&self, key: &u64) -> Option<&Arc<Turn>> {
        self.turns.get(self.ids.get(key)?)
    }
}

impl Turn {
    fn size(&self) -> usize {
        size_of::<Turn>() + size_of_val(&*self.prompt.messages) + BYTES_PER_ENTRY
    }
}
