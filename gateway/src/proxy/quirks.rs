//! What a request learns of its upstream: which edits it refuses, whether it hides reasoning, and how it counts prompts.

use std::time::Instant;

use tacho_core::api::workarounds::{Edit, Shape};
use tacho_core::meter::Reading;
use tacho_core::routing::RoutedModel;

use super::attempt::Attempt;
use super::error::ProxyError;
use super::exchange::Exchange;
use crate::upstream::Target;

impl Attempt {
    /// If the upstream may have refused one of the gateway's own edits, notes to leave it out, and returns true.
    pub(super) fn drop_refused_edit(&mut self, error: &ProxyError) -> bool {
        let Some(fault) = error.fault().filter(|_| !self.meter.has_output()) else { return false };
        let before = self.placement.quirks.workarounds;
        let Some(after) = before.after_refusal(&self.edits, fault) else { return false };
        if before.allows(Edit::CacheSalt) && !after.allows(Edit::CacheSalt) {
            let name = self.upstream().name();
            tracing::warn!(
                "upstream '{name}' refuses cache_salt, so tenants share its prefix cache; upgrade it"
            );
        }
        self.placement.quirks.workarounds = after;
        true
    }

    /// Whether the model may generate reasoning that the stream does not show. A hosted model that nothing is known
    /// of may reason by default.
    pub(super) fn may_hide_reasoning(&self, shape: Shape) -> bool {
        let by_request = shape.asks_for_reasoning().unwrap_or(self.dialect.hosted);
        let is_likely = self
            .placement
            .quirks
            .hides_reasoning
            .unwrap_or(by_request && !self.meter.has_streamed_reasoning());
        self.dialect.may_hide_reasoning && (is_likely || self.meter.has_reasoned())
    }
}

impl Exchange {
    /// `reading` is that of a reply which has ended with valid counts.
    pub(super) fn learn_from_reply(&self, attempt: &Attempt, reading: &Reading, ended: Instant) {
        if let Some(input) = reading.counted_input().filter(|_| attempt.meter.opaque.is_none()) {
            let Target { model, index } = attempt.target();
            self.gateway.limiter.learn_template(&model.config.name, self.route, input);
            if let Some(permit) = &self.guard.permit {
                let prompt = self.prompt_size.as_sent(attempt.upstream_route != self.route);
                permit.learn_input(&model.config.name, prompt, model.context_at(*index), input);
            }
        }
        if !attempt.upstream_route.generates() {
            return;
        }
        let Attempt { edits, meter, .. } = attempt;
        let profile = attempt.target().profile();
        // A model that was asked to reason and found no need to has not shown whether it would hide that.
        let is_conclusive = |&hid: &bool| {
            hid || meter.has_streamed_reasoning() || self.shape.asks_for_reasoning() != Some(true)
        };
        let hid_reasoning =
            edits.is_streamed.then(|| meter.hid_reasoning(&reading.tokens)).filter(is_conclusive);
        let was_resent =
            self.attempt_records.last().is_some_and(|record| record.reason == "edit_refused");
        profile.learn(self.shape, ended, |quirks| {
            // Only a resent request updates the workarounds. Any other may hold a copy older than the profile's.
            let workarounds =
                if was_resent { attempt.placement.quirks.workarounds } else { quirks.workarounds };
            quirks.workarounds = workarounds.after_success(edits);
            quirks.hides_reasoning = quirks.hides_reasoning.max(hid_reasoning);
        });
        let output = reading.tokens.output.unwrap_or(0);
        let generations = self.output.generations;
        if !attempt.placement.is_cold {
            profile.learn_speed(
                output / generations.max(1),
                ended.saturating_duration_since(attempt.sent),
            );
        }
        let trusted = edits.trusted_limit.map(|limit| limit.saturating_mul(generations));
        if edits.cap.is_none()
            && trusted.or(self.output.held_tokens()).is_some_and(|most| output > most)
        {
            self.learn_of_overrun(attempt.target(), ended);
        }
    }

    /// Notes that the target generated more than it was trusted to stop at without a cap.
    pub(super) fn learn_of_overrun(&self, target: &Target, now: Instant) {
        target.profile().learn(self.shape, now, |quirks| {
            quirks.workarounds = quirks.workarounds.after_overrun()
        });
    }

    /// For a call that was cancelled with no count: what the model has generated in that time, if the stream cannot
    /// tell. A call that stayed blocking shows nothing at all.
    pub(super) fn output_by_time(&self, attempt: &Attempt, ended: Instant) -> u64 {
        if attempt.edits.is_streamed && !attempt.may_hide_reasoning(self.shape) {
            return 0;
        }
        let each =
            attempt.target().profile().tokens_in(ended.saturating_duration_since(attempt.sent));
        each.saturating_mul(self.output.generations).min(self.output.most)
    }
}
