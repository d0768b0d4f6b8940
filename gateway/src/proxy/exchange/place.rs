//! Gets a request a place at one of its model's upstreams, waiting in line if need be.

use std::sync::Arc;
use std::time::Instant;

use tacho_core::api::error::ApiError;
use tacho_core::routing::{Customer, Reason, RouteRequest, Trigger};
use tacho_store::Priority;

use super::{Exchange, ReplayableRequest};
use crate::proxy::{access, affinity};
use crate::upstream::{Entry, QueueEvent, Slot};

/// The bodies in one upstream's queue may take so much of the memory for all bodies.
const QUEUE_ROOM: f64 = 1.0 / 4.0;

pub(super) struct Placed {
    /// A position in the model's targets.
    pub target: usize,
    pub slot: Slot,
    pub reason: Reason,
}

impl Exchange {
    /// The inner error is what stands in the way on this model.
    pub(super) async fn acquire_slot(
        &mut self,
        replayable: &ReplayableRequest,
    ) -> Result<Result<Placed, Trigger>, ApiError> {
        let (setup, request, model_targets) =
            (&self.setup, &replayable.request, self.route_plan.model_targets());
        let (dispatcher, model) = (&setup.catalog.dispatcher, &model_targets.model);
        let policy = affinity::policy(&setup.config, model_targets);
        let prefix_hashes =
            affinity::prefix_hashes(&setup.config, model_targets, &self.key.tenant, request);
        // For the model that was asked for, this was done along with its admission.
        if !Arc::ptr_eq(model, self.route_plan.asked()) {
            Box::pin(affinity::recall(&self.gateway, model_targets, &prefix_hashes)).await;
        }
        let bound = model_targets.upstreams().map(|it| it.config.queue).min().unwrap_or(0).max(1);
        let room = setup.config.limits.bodies_in_memory as f64 * QUEUE_ROOM;
        let customer = Customer {
            tenant: self.key.tenant.clone(),
            weight: self.weight,
            is_batch: self.key.settings.priority == Priority::Batch,
            seats: ((request.body.len() as f64 / room * f64::from(bound)).ceil() as u32)
                .clamp(1, bound),
        };
        let candidates = model_targets.candidates();
        let mut ask = RouteRequest {
            customer: &customer,
            candidates: &candidates,
            policy,
            prompt_tokens: request.mean_context(),
            affinity: dispatcher.affinity_of(&prefix_hashes),
            turns: &model.turns,
            leaves_on: self.route_plan.leaves_on(),
        };
        let began = Instant::now();
        let limit =
            model_targets.upstreams().map(|it| it.config.timeouts.queue).max().unwrap_or_default();
        let (mut ticket, mut has_left_affinity) = (None, false);
        let (slot, reason) = loop {
            let waiting = match dispatcher.enter(&ask, ticket) {
                Entry::Go(slot, reason) => break (slot, reason),
                Entry::Unfit(trigger) => return Ok(Err(trigger)),
                Entry::Wait(waiting) => waiting,
            };
            let (reason, waits_for_affinity) = (waiting.reason, waiting.max_wait.is_some());
            let until = began + waiting.max_wait.map_or(limit, |it| it.min(limit / 2));
            let since = Instant::now();
            ticket = Some(waiting.ticket);
            let queue_event = self
                .deadlines
                .over(&mut self.downstream, Box::pin(waiting.queue_event(until)))
                .await;
            self.queued += since.elapsed();
            match queue_event? {
                Some(QueueEvent::Granted(slot)) => break (slot, reason),
                Some(QueueEvent::Replan) => {}
                None | Some(QueueEvent::Evicted) if waits_for_affinity => {
                    (ask.affinity, has_left_affinity) = (None, true)
                }
                None | Some(QueueEvent::Evicted) => return Ok(Err(Trigger::QueueFull)),
            }
        };
        let reason = if has_left_affinity { Reason::Spill } else { reason };
        let target = model_targets.target_on(slot.place.backend);
        if ticket.is_some() || !self.attempts.is_empty() {
            // After a hand-over, rights are changed through the other process.
            if self.gateway.handover.is_underway() {
                Box::pin(self.gateway.store.catch_up()).await?;
            }
            access::confirm(&self.gateway, &replayable.headers, model, target)?;
        }
        dispatcher.remember(prefix_hashes.left(), slot.place.backend);
        if let Some(cluster) = &self.gateway.cluster {
            cluster
                .affinities
                .remember(prefix_hashes.left().collect(), model.upstreams[target].name().clone());
        }
        Ok(Ok(Placed { target, slot, reason }))
    }
}
