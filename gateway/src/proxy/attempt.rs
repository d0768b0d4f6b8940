//! One try of a request at one upstream.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use http::StatusCode;
use tacho_core::api::dialect::Dialect;
use tacho_core::api::endpoint::Route;
use tacho_core::api::fit_check::PromptFit;
use tacho_core::api::native::Transcoder;
use tacho_core::api::rewrite::InjectedFields;
use tacho_core::api::translate::Translation;
use tacho_core::api::workarounds::AppliedEdits;
use tacho_core::meter::{Clock, Meter};
use tacho_core::pricing::PaidOptions;

use crate::upstream::{Lease, Quirks, Slot, Target, Upstream};

/// An attempt exists once its request is written and has a connection, so the upstream may have seen it.
pub(super) struct Attempt {
    pub placement: Placement,
    pub dialect: &'static Dialect,
    /// The route that the upstream is called on.
    pub upstream_route: Route,
    pub conversion: Conversion,
    /// Set if the upstream answers a completion in a form of its own.
    pub transcoder: Option<Box<Transcoder>>,
    /// The request's fields that the upstream's protocol or route has no place for.
    pub ignored: Vec<Cow<'static, str>>,
    /// What the gateway changed in the request.
    pub edits: AppliedEdits,
    /// What the request, as it was sent, asks for that may cost more.
    pub paid_options: PaidOptions,
    pub meter: Meter,
    pub sent: Instant,
    /// `None` until the upstream answers.
    pub status: Option<StatusCode>,
}

/// A slot at a target. It passes from one attempt to the next when a request is sent to the same upstream again.
pub(super) struct Placement {
    pub target: Target,
    pub slot: Slot,
    /// Keeps the model in memory, if its engine runs in this process.
    pub lease: Option<Lease>,
    /// The target's known quirks, from earlier requests and from this request's earlier attempts.
    pub quirks: Quirks,
    /// Whether the prompt fits the target's context. `None` unless the engine truncates prompts silently and was checked.
    pub prompt_fit: Option<PromptFit>,
    /// Whether the engine did not have the model in memory.
    pub is_cold: bool,
}

/// How the upstream's reply becomes the client's.
pub(super) enum Conversion {
    /// The client and the upstream speak the same protocol. Only the fields that the gateway asked for are taken out.
    Passthrough(InjectedFields),
    Translated(Box<Translation>),
}

impl Placement {
    /// Lets the next request in. The model may then be unloaded too, as this request's fallback may need.
    pub fn release(&mut self) {
        self.slot.release();
        self.lease = None;
    }
}

impl Attempt {
    pub fn target(&self) -> &Target {
        &self.placement.target
    }

    pub fn upstream(&self) -> &Arc<Upstream> {
        self.placement.target.upstream()
    }

    /// The instants that the meter computes latencies from, for a request that began at `started`.
    pub fn clock(&self, started: Instant, ended: Instant) -> Clock {
        Clock { started, sent: self.sent, ended }
    }
}
