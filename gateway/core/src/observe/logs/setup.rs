//! What an engine said of itself as it loaded.

use super::event::Fact;
use super::report::{Buffer, BufferKind, Setup};

const MAX_SIZES: usize = 256;

#[derive(Default)]
pub(super) struct Loading {
    pub setup: Setup,
    /// To find what fits, llama.cpp first loads on trial, and logs that as if it were real.
    before_trial: Setup,
}

impl Loading {
    pub fn note(&mut self, fact: Fact) {
        let setup = &mut self.setup;
        match fact {
            Fact::Slots { count, context } => {
                setup.slots = Some(count);
                setup.context_per_slot = context.or(setup.context_per_slot);
            }
            Fact::SlotContext(tokens) => setup.context_per_slot = Some(tokens),
            // A later one is the draft model's.
            Fact::Context(tokens) => setup.context = setup.context.or(Some(tokens)),
            Fact::KvCacheMib(mib) => push(setup.kv_cache_mib.get_or_insert_default(), mib),
            Fact::Vram(buffer) => add_buffer(setup.vram.get_or_insert_default(), buffer),
            Fact::TrialBegan => self.before_trial = setup.clone(),
            Fact::TrialEnded => *setup = self.before_trial.clone(),
        }
    }
}

/// A compute buffer is logged again each time that it is reserved anew.
fn add_buffer(buffers: &mut Vec<Buffer>, new: Buffer) {
    let mut latest = buffers.iter_mut().rev().take_while(|buffer| {
        matches!(buffer.holds, BufferKind::Compute | BufferKind::EncoderCompute)
    });
    match latest.find(|buffer| buffer.holds == new.holds && buffer.device == new.device) {
        Some(old) => *old = new,
        None => push(buffers, new),
    }
}

fn push<T>(sizes: &mut Vec<T>, size: T) {
    if sizes.len() < MAX_SIZES {
        sizes.push(size);
    }
}
