//! The models and upstreams that one request may go to, and what is left of them after each failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::seq::SliceRandom;
use smallvec::SmallVec;
use tacho_core::pricing::Price;
use tacho_core::routing::{BackendId, Candidate, State, Trigger};

use crate::upstream::{Model, Upstream};

/// The model that was asked for, and then its fallbacks.
pub(super) struct RoutePlan {
    all_targets: SmallVec<[ModelTargets; 1]>,
    at: usize,
    /// What the latest attempt on this model met with.
    trigger: Option<Trigger>,
    pub retries: u8,
}

pub(super) struct ModelTargets {
    pub model: Arc<Model>,
    /// Positions in the model's targets that may be tried now.
    pub open: SmallVec<[usize; 4]>,
    /// Those that have failed, each with when it may be tried again.
    backoff_until: Vec<(usize, Instant)>,
}

impl ModelTargets {
    pub fn new(model: Arc<Model>, open: SmallVec<[usize; 4]>) -> ModelTargets {
        ModelTargets { model, open, backoff_until: Vec::new() }
    }

    pub fn upstreams(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        self.open.iter().map(|&target| &self.model.upstreams[target])
    }

    pub fn prices(&self) -> impl Iterator<Item = Option<Price>> {
        self.open.iter().map(|&target| self.model.config.targets[target].price)
    }

    /// The one on that backend. Of several, each comes up as often as its weight.
    pub fn target_on(&self, backend: BackendId) -> usize {
        let there =
            self.open.iter().copied().filter(|&it| self.model.upstreams[it].backend == backend);
        let weight = |&target: &usize| self.model.config.targets[target].weight.get();
        let there = SmallVec::<[usize; 4]>::from_iter(there);
        if let [only] = there[..] {
            return only;
        }
        *there
            .choose_weighted(&mut rand::thread_rng(), |it| f64::from(weight(it)))
            .expect("a lane is a candidate's")
    }

    pub fn candidates(&self) -> SmallVec<[Candidate; 4]> {
        let candidate = |&target: &usize| Candidate {
            backend: self.model.upstreams[target].backend,
            weight: self.model.config.targets[target].weight.get(),
            context: if self.open.len() > 1 { self.model.assured_context_at(target) } else { None },
        };
        self.open.iter().map(candidate).collect()
    }
}

impl RoutePlan {
    /// The first model must have a target.
    pub fn new(all_targets: SmallVec<[ModelTargets; 1]>) -> RoutePlan {
        RoutePlan { all_targets, at: 0, trigger: None, retries: 0 }
    }

    pub fn asked(&self) -> &Arc<Model> {
        &self.all_targets[0].model
    }

    pub fn model_targets(&self) -> &ModelTargets {
        &self.all_targets[self.at]
    }

    pub fn all_targets(&self) -> &[ModelTargets] {
        &self.all_targets
    }

    /// Of fallbacks, it keeps only those that still have a target.
    pub fn retain(&mut self, is_kept: impl Fn(&Model, usize) -> bool) {
        self.all_targets.iter_mut().for_each(|model_targets| {
            model_targets.open.retain(|it| is_kept(&model_targets.model, *it))
        });
        let asked = self.asked().clone();
        self.all_targets.retain(|model_targets| {
            Arc::ptr_eq(&model_targets.model, &asked) || !model_targets.open.is_empty()
        });
    }

    /// The triggers for which a later model is ready to step in.
    pub fn leaves_on(&self) -> &[Trigger] {
        let mut later = self.all_targets[self.at + 1..].iter().flat_map(ModelTargets::upstreams);
        if later.any(|it| it.view().state == State::Up) {
            &self.asked().config.fallback_on
        } else {
            &[]
        }
    }

    /// Without `again_at`, the target is not tried again.
    pub fn note_failure(&mut self, target: usize, trigger: Trigger, again_at: Option<Instant>) {
        let ModelTargets { model, open, backoff_until } = &mut self.all_targets[self.at];
        let too_small = model.context_at(target).filter(|_| trigger == Trigger::ContextOverflow);
        let is_as_small = |other| model.context_at(other).is_some_and(|it| Some(it) <= too_small);
        open.retain(|other| *other != target && !is_as_small(*other));
        backoff_until.extend(again_at.map(|time| (target, time)));
        self.trigger = Some(trigger);
    }

    /// Nothing more is tried on this model.
    pub fn close_model(&mut self) {
        let model_targets = &mut self.all_targets[self.at];
        (model_targets.open, model_targets.backoff_until) = Default::default();
    }

    /// Moves to the next model that is in service, if there is one and its operator asks for that. `obstacle` is what keeps
    /// the request from the upstreams that it has not tried.
    pub fn fall_back(&mut self, obstacle: Option<Trigger>) -> Option<Trigger> {
        let is_named = |trigger: &Trigger| {
            // A fallback that is not there is passed over, whatever the request came to it for.
            self.asked().config.fallback_on.contains(trigger)
                || (self.at > 0 && *trigger == Trigger::Unavailable)
        };
        let trigger = [self.trigger, obstacle].into_iter().flatten().find(is_named)?;
        let is_usable = |it: &Arc<Upstream>| it.view().state.is_usable();
        let mut later = self.at + 1..self.all_targets.len();
        let next = later.find(|&at| self.all_targets[at].upstreams().any(is_usable))?;
        (self.at, self.trigger, self.retries) = (next, None, 0);
        Some(trigger)
    }

    /// Of the targets that have failed, the first that may be tried again, if that is within `max_wait`.
    pub fn next_after_backoff(&mut self, max_wait: Duration) -> Option<(usize, Instant)> {
        let backoff_until = &mut self.all_targets[self.at].backoff_until;
        let first = (0..backoff_until.len()).min_by_key(|&at| backoff_until[at].1)?;
        (backoff_until[first].1 <= Instant::now() + max_wait)
            .then(|| backoff_until.swap_remove(first))
    }

    pub fn reopen(&mut self, target: usize) {
        self.all_targets[self.at].open.push(target);
    }
}
