//! What a request learns of its upstream: which of the gateway's edits it refuses, and what it leaves unseen.

use std::time::Instant;

use tacho_core::api::workarounds::Edit;
use tacho_core::meter::Reading;

use super::{Call, Exchange};
use crate::proxy::proxy_error::ProxyError;

impl Exchange {
    /// If the refusal may be of the gateway's own edits, begins an attempt without them, in the same place.
    pub(super) fn work_around(&mut self, proxy_error: &ProxyError) -> bool {
        let (Some(call), Some(fault)) = (&self.call, proxy_error.fault()) else { return false };
        let before = self.lessons.workarounds;
        let Some(workarounds) =
            before.after_refusal(&call.edits, fault).filter(|_| !call.meter.has_output())
        else {
            return false;
        };
        if before.allows(Edit::CacheSalt) && !workarounds.allows(Edit::CacheSalt) {
            let name = self.deadlines.upstream.name();
            tracing::warn!(
                "upstream '{name}' refuses cache_salt, so tenants share its prefix cache; upgrade it"
            );
        }
        self.lessons.workarounds = workarounds;
        self.log_failure(proxy_error);
        self.end_attempt_but_keep_place(Instant::now(), Some(proxy_error.error.code));
        self.downstream.start_over();
        self.deadlines.wait_in_line();
        self.note_attempt("edit_refused");
        true
    }

    /// `reading` is that of a reply which has ended with valid counts.
    pub(super) fn learn_from_reply(&self, reading: &Reading, ended: Instant) {
        let Some(call) = self.call.as_ref().filter(|call| call.wire.generates()) else { return };
        let (experience, output) =
            (&self.model.experience[self.target], reading.tokens.output.unwrap_or(0));
        // A model that was asked to reason and found no need to has not shown whether it would hide that.
        let is_telling = |&hid: &bool| {
            hid || call.meter.has_streamed_reasoning()
                || self.shape.asks_for_reasoning() != Some(true)
        };
        let hid_reasoning = call
            .edits
            .is_streamed
            .then(|| call.meter.hid_reasoning(&reading.tokens))
            .filter(is_telling);
        let has_resent =
            self.attempts.last().is_some_and(|attempt| attempt.reason == "edit_refused");
        experience.learn(self.shape, ended, |lessons| {
            // Otherwise a request that began earlier would undo what another has learnt since.
            let workarounds =
                if has_resent { self.lessons.workarounds } else { lessons.workarounds };
            lessons.workarounds = workarounds.after_success(&call.edits);
            lessons.hides_reasoning = lessons.hides_reasoning.max(hid_reasoning);
        });
        experience.learn_speed(
            output / self.generations.max(1),
            ended.saturating_duration_since(call.sent),
        );
        let trusted = call.edits.trusted_limit.map(|limit| limit.saturating_mul(self.generations));
        if trusted.or(self.held_output).is_some_and(|most| output > most)
            && call.edits.cap.is_none()
        {
            self.learn_of_overrun(ended);
        }
    }

    pub(super) fn learn_of_overrun(&self, now: Instant) {
        let experience = &self.model.experience[self.target];
        experience.learn(self.shape, now, |lessons| {
            lessons.workarounds = lessons.workarounds.after_overrun()
        });
    }

    /// Whether the model may generate reasoning that the stream does not show. A hosted model that nothing
    /// is known of may reason by default.
    pub(super) fn may_hide_reasoning(&self, Call { dialect, meter, .. }: &Call) -> bool {
        let by_request = self.shape.asks_for_reasoning().unwrap_or(dialect.hosted);
        let is_likely =
            self.lessons.hides_reasoning.unwrap_or(by_request && !meter.has_streamed_reasoning());
        dialect.may_hide_reasoning && (is_likely || meter.has_reasoned())
    }

    /// For a call that was cancelled with no count: what the model has generated in that time, if the stream
    /// cannot tell. A call that stayed blocking shows nothing at all.
    pub(super) fn output_by_time(&self, call: &Call, ended: Instant) -> u64 {
        if call.edits.is_streamed && !self.may_hide_reasoning(call) {
            return 0;
        }
        let each = self.model.experience[self.target]
            .tokens_in(ended.saturating_duration_since(call.sent));
        each.saturating_mul(self.generations).min(self.most_output)
    }
}
