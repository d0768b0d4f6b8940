//! The models and upstreams that one request may go to, and what is left of them after each failure.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::{BackendId, Candidate, State, Trigger};

/// What a plan needs to know of a model. A target is the model on one upstream, named by its index.
pub trait RoutedModel {
    fn fallback_on(&self) -> &[Trigger];
    fn state_at(&self, target: usize) -> State;
    fn backend_at(&self, target: usize) -> BackendId;
    fn weight_at(&self, target: usize) -> u32;
    /// The context window in tokens, if it is known.
    fn context_at(&self, target: usize) -> Option<u64>;
    /// The context window that routing may count on, which can be known where the true one is not.
    fn assured_context_at(&self, target: usize) -> Option<u64>;
}

/// The model that was asked for, and then its fallbacks.
pub struct RoutePlan<M> {
    models: SmallVec<[ModelTargets<M>; 1]>,
    /// The index of the model that is being tried.
    current: usize,
    /// How the latest attempt on the current model failed.
    last_failure: Option<Trigger>,
    /// The retries so far on the current model.
    pub retries: u8,
}

pub struct ModelTargets<M> {
    pub model: Arc<M>,
    /// The targets that may be tried now.
    pub eligible: SmallVec<[usize; 4]>,
    /// The targets that have failed and may be tried again later.
    backoffs: Vec<Backoff>,
}

/// A later model that a request may move to.
pub struct Fallback {
    index: usize,
    trigger: Trigger,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    pub target: usize,
    pub until: Instant,
}

impl<M: RoutedModel> ModelTargets<M> {
    pub fn new(model: Arc<M>, eligible: SmallVec<[usize; 4]>) -> Self {
        ModelTargets { model, eligible, backoffs: Vec::new() }
    }

    pub fn candidates(&self) -> SmallVec<[Candidate; 4]> {
        let candidate = |&target: &usize| Candidate {
            backend: self.model.backend_at(target),
            weight: self.model.weight_at(target),
            context: if self.eligible.len() > 1 {
                self.model.assured_context_at(target)
            } else {
                None
            },
        };
        self.eligible.iter().map(candidate).collect()
    }

    /// The open target on `backend`. If there are several, `random`, from 0 to 1, chooses among them by weight.
    pub fn target_on(&self, backend: BackendId, random: f64) -> Option<usize> {
        let on_backend = || {
            self.eligible.iter().copied().filter(|&target| self.model.backend_at(target) == backend)
        };
        let weight = |target| f64::from(self.model.weight_at(target));
        let mut rest = random * on_backend().map(weight).sum::<f64>();
        let chosen = on_backend().find(|&target| {
            rest -= weight(target);
            rest < 0.0
        });
        chosen.or_else(|| on_backend().next_back())
    }

    fn has_target_in(&self, is_wanted: impl Fn(State) -> bool) -> bool {
        self.eligible.iter().any(|&target| is_wanted(self.model.state_at(target)))
    }
}

impl<M: RoutedModel> RoutePlan<M> {
    /// `requested` must have an open target.
    pub fn new(
        requested: ModelTargets<M>,
        fallbacks: impl IntoIterator<Item = ModelTargets<M>>,
    ) -> Self {
        let models = [requested].into_iter().chain(fallbacks).collect();
        RoutePlan { models, current: 0, last_failure: None, retries: 0 }
    }

    /// The model that the client named.
    pub fn requested(&self) -> &Arc<M> {
        &self.models[0].model
    }

    pub fn current(&self) -> &ModelTargets<M> {
        &self.models[self.current]
    }

    pub fn is_on_fallback(&self) -> bool {
        self.current > 0
    }

    /// Every open target of every model.
    pub fn open_targets(&self) -> impl Iterator<Item = (&M, usize)> {
        self.models
            .iter()
            .flat_map(|targets| targets.eligible.iter().map(|&target| (&*targets.model, target)))
    }

    /// Closes the other targets, and drops the fallbacks that have none left.
    pub fn retain(&mut self, is_kept: impl Fn(&M, usize) -> bool) {
        for targets in &mut self.models {
            targets.eligible.retain(|target| is_kept(&targets.model, *target));
        }
        let requested = self.requested().clone();
        self.models.retain(|targets| {
            Arc::ptr_eq(&targets.model, &requested) || !targets.eligible.is_empty()
        });
    }

    /// The triggers on which a later model is ready to take over.
    pub fn ready_fallback_triggers(&self) -> &[Trigger] {
        let mut later = self.models[self.current + 1..].iter();
        if later.any(|targets| targets.has_target_in(|state| state == State::Up)) {
            self.requested().fallback_on()
        } else {
            &[]
        }
    }

    /// Closes a target that has failed, and after an overflow those whose context is no larger. Without
    /// `backoff_until`, it is not tried again.
    pub fn note_failure(
        &mut self,
        target: usize,
        trigger: Trigger,
        backoff_until: Option<Instant>,
    ) {
        let ModelTargets { model, eligible, backoffs } = &mut self.models[self.current];
        let too_small = model.context_at(target).filter(|_| trigger == Trigger::ContextOverflow);
        let is_as_small =
            |other| model.context_at(other).is_some_and(|context| Some(context) <= too_small);
        eligible.retain(|other| *other != target && !is_as_small(*other));
        backoffs.extend(backoff_until.map(|until| Backoff { target, until }));
        self.last_failure = Some(trigger);
    }

    /// Closes a target whose upstream lacks the model. That is no failure, so it allows no fallback.
    pub fn close_target(&mut self, target: usize) {
        self.models[self.current].eligible.retain(|other| *other != target);
    }

    /// Nothing more is tried on the current model.
    pub fn close_model(&mut self) {
        let targets = &mut self.models[self.current];
        targets.eligible.clear();
        targets.backoffs.clear();
    }

    /// The next model that is in service, if there is one and `fallback_on` allows it. `blocked_by` is what keeps
    /// the request from the targets that it has not tried.
    pub fn next_fallback(&self, blocked_by: Option<Trigger>) -> Option<Fallback> {
        let is_allowed = |trigger: &Trigger| {
            // A fallback that is unavailable is passed over, whatever the request came to it for.
            self.requested().fallback_on().contains(trigger)
                || (self.is_on_fallback() && *trigger == Trigger::Unavailable)
        };
        let trigger = self.last_failure.into_iter().chain(blocked_by).find(is_allowed)?;
        let mut later = self.current + 1..self.models.len();
        let index = later.find(|&index| self.models[index].has_target_in(State::is_usable))?;
        Some(Fallback { index, trigger })
    }

    pub fn targets_of(&self, fallback: &Fallback) -> &ModelTargets<M> {
        &self.models[fallback.index]
    }

    /// Moves on to the fallback, and returns the trigger that allowed it.
    pub fn fall_back(&mut self, fallback: Fallback) -> Trigger {
        self.current = fallback.index;
        self.last_failure = None;
        self.retries = 0;
        fallback.trigger
    }

    pub fn drop_fallback(&mut self, fallback: Fallback) {
        self.models.remove(fallback.index);
    }

    /// Takes the backoff that ends first, if it ends by `deadline`.
    pub fn take_earliest_backoff(&mut self, deadline: Instant) -> Option<Backoff> {
        let backoffs = &mut self.models[self.current].backoffs;
        let first = (0..backoffs.len()).min_by_key(|&index| backoffs[index].until)?;
        (backoffs[first].until <= deadline).then(|| backoffs.swap_remove(first))
    }

    pub fn reopen(&mut self, target: usize) {
        self.models[self.current].eligible.push(target);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each target's state and context. All are on one backend, and a target's weight is its index and one.
    struct Model(Vec<(State, Option<u64>)>);

    impl RoutedModel for Model {
        fn fallback_on(&self) -> &[Trigger] {
            &[Trigger::Error]
        }

        fn state_at(&self, target: usize) -> State {
            self.0[target].0
        }

        fn backend_at(&self, _: usize) -> BackendId {
            BackendId(0)
        }

        fn weight_at(&self, target: usize) -> u32 {
            target as u32 + 1
        }

        fn context_at(&self, target: usize) -> Option<u64> {
            self.0[target].1
        }

        fn assured_context_at(&self, target: usize) -> Option<u64> {
            self.context_at(target)
        }
    }

    const UP: (State, Option<u64>) = (State::Up, None);

    fn fall_back(plan: &mut RoutePlan<Model>, blocked_by: Option<Trigger>) -> Option<Trigger> {
        plan.next_fallback(blocked_by).map(|fallback| plan.fall_back(fallback))
    }

    fn targets(all: &[(State, Option<u64>)]) -> ModelTargets<Model> {
        ModelTargets::new(Arc::new(Model(all.into())), (0..all.len()).collect())
    }

    #[test]
    fn an_overflow_closes_every_target_that_is_known_to_be_no_larger() {
        let contexts =
            [Some(8), Some(4), Some(8), Some(9), None].map(|context| (State::Up, context));
        let mut plan = RoutePlan::new(targets(&contexts), []);
        plan.note_failure(0, Trigger::ContextOverflow, None);
        assert_eq!(plan.current().eligible[..], [3, 4]);
    }

    #[test]
    fn only_a_named_trigger_falls_back_and_a_fallback_that_is_down_is_passed_over() {
        let fallbacks =
            [targets(&[(State::Down, None)]), targets(&[UP, UP]), targets(&[UP, UP, UP])];
        let mut plan = RoutePlan::new(targets(&[UP]), fallbacks);
        assert_eq!(fall_back(&mut plan, Some(Trigger::Unavailable)), None);
        plan.note_failure(0, Trigger::Error, None);
        assert_eq!(fall_back(&mut plan, None), Some(Trigger::Error));
        assert_eq!(plan.current().eligible.len(), 2);
        assert_eq!(fall_back(&mut plan, Some(Trigger::Unavailable)), Some(Trigger::Unavailable));
        assert_eq!(plan.current().eligible.len(), 3);
        assert_eq!(fall_back(&mut plan, Some(Trigger::Error)), None);
    }

    #[test]
    fn backoffs_are_taken_earliest_first_and_only_within_the_deadline() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut plan = RoutePlan::new(targets(&[UP, UP]), []);
        plan.note_failure(0, Trigger::Error, Some(after(9)));
        plan.note_failure(1, Trigger::Error, Some(after(2)));
        assert_eq!(
            plan.take_earliest_backoff(after(5)),
            Some(Backoff { target: 1, until: after(2) })
        );
        assert_eq!(plan.take_earliest_backoff(after(5)), None);
    }

    #[test]
    fn targets_on_one_backend_are_chosen_by_weight() {
        let chosen =
            [0.0, 0.33, 0.34, 1.0].map(|random| targets(&[UP, UP]).target_on(BackendId(0), random));
        assert_eq!(chosen, [Some(0), Some(0), Some(1), Some(1)]);
    }
}
