//! What requests have shown of one model on one upstream. A reload forgets it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tacho_core::api::workarounds::{Shape, Workarounds};
use tacho_core::pricing::RateCard;

/// An account may be verified, or an engine upgraded, so what was refused is tried again after this long.
const REMEMBERED_FOR: Duration = Duration::from_secs(3_600);

/// About what hosted models generate, for a model that has not finished a reply yet.
const ASSUMED_TOKENS_PER_SECOND: f64 = 50.0;

/// The time of a shorter reply is mostly the wait for its first token.
const MIN_SAMPLE_TOKENS: u64 = 64;

const MAX_STAND_INS: usize = 32;

#[derive(Default)]
pub struct TargetProfile(Mutex<State>);

#[derive(Default)]
struct State {
    by_shape: HashMap<Shape, (Instant, Quirks)>,
    tokens_per_second: Option<f64>,
    /// The latest other models that the upstream has answered with unasked, and their cards.
    stand_ins: VecDeque<(Arc<str>, Arc<RateCard>)>,
}

#[derive(Clone, Copy, Default)]
pub struct Quirks {
    pub workarounds: Workarounds,
    /// Whether a reply has been billed for reasoning that it did not stream. `None` until one has finished.
    pub hides_reasoning: Option<bool>,
}

impl Quirks {
    fn when_expired(self) -> Quirks {
        Quirks { workarounds: self.workarounds.when_expired(), ..self }
    }
}

impl TargetProfile {
    pub fn of(&self, shape: Shape, now: Instant) -> Quirks {
        let state = self.0.lock();
        match state.by_shape.get(&shape) {
            Some((since, quirks)) if now < *since + REMEMBERED_FOR => *quirks,
            Some((_, quirks)) => quirks.when_expired(),
            None => Quirks::default(),
        }
    }

    pub fn learn(&self, shape: Shape, now: Instant, change: impl FnOnce(&mut Quirks)) {
        let mut state = self.0.lock();
        let entry = state.by_shape.entry(shape).or_insert((now, Quirks::default()));
        if now >= entry.0 + REMEMBERED_FOR {
            *entry = (now, entry.1.when_expired());
        }
        change(&mut entry.1);
    }

    /// `time` is that of the whole call, so the rate allows for the usual wait before the first token.
    pub fn learn_speed(&self, tokens_per_choice: u64, time: Duration) {
        if tokens_per_choice >= MIN_SAMPLE_TOKENS && !time.is_zero() {
            let seen = tokens_per_choice as f64 / time.as_secs_f64();
            let rate = &mut self.0.lock().tokens_per_second;
            *rate = Some(rate.map_or(seen, |known| 0.8 * known + 0.2 * seen));
        }
    }

    /// Notes a model that the upstream answered with unasked, as a router does, so that later requests hold for it.
    pub fn learn_stand_in(&self, name: &Arc<str>, card: &Arc<RateCard>) {
        let stand_ins = &mut self.0.lock().stand_ins;
        stand_ins.retain(|(known, _)| known != name);
        stand_ins.push_front((name.clone(), card.clone()));
        stand_ins.truncate(MAX_STAND_INS);
    }

    pub fn stand_in_cards(&self) -> Vec<Arc<RateCard>> {
        self.0.lock().stand_ins.iter().map(|(_, card)| card.clone()).collect()
    }

    /// About how many tokens one choice gets in a call that has run for so long.
    pub fn tokens_in(&self, time: Duration) -> u64 {
        let rate = self.0.lock().tokens_per_second.unwrap_or(ASSUMED_TOKENS_PER_SECOND);
        (rate * time.as_secs_f64()) as u64
    }
}
