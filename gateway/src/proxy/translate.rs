//! Translates a request within the memory for bodies.

use std::sync::Arc;

use tacho_core::api::error::ApiError;
use tacho_core::api::request::Request;
use tacho_core::api::translate::{self, Destination, Translated};

use crate::app::{Gateway, Work};
use crate::limits::Memory;

/// While it works, a translation has about this many copies of a body's text.
const WORKING_COPIES: usize = 3;

/// The translated body counts against `memory` for as long as it lives. It may take seconds.
pub(super) fn translate(
    memory: &Arc<Memory>,
    request: &Request,
    to: Destination<'_>,
) -> Result<Translated, ApiError> {
    let mut reservation = memory.reservation();
    // Under a small limit, asking for more than half would refuse a request that has the gateway to itself.
    reservation.resize((request.body.len() * WORKING_COPIES).min(memory.limit() / 2))?;
    let mut translated = translate::request(request, to)?;
    let body = &mut translated.request.body;
    reservation.resize(body.len())?;
    *body = reservation.attach(std::mem::take(body));
    Ok(translated)
}

/// Translates on another thread if the request is large.
pub(super) async fn translate_on_worker(
    gateway: &Gateway,
    request: &Request,
    to: Destination<'static>,
) -> Result<Translated, ApiError> {
    let work = Work::Translation(request.body.len());
    let (memory, request) = (gateway.memory.clone(), request.clone());
    gateway.workers.run(work, move || translate(&memory, &request, to)).await
}
