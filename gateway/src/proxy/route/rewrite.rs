//! A request's body in an upstream's protocol, with the gateway's own edits.

use std::sync::Arc;

use bytes::Bytes;
use tacho_core::api::endpoint::Route;
use tacho_core::api::error::ApiError;
use tacho_core::api::request::Request;
use tacho_core::api::rewrite::{CapInputs, Rewrite, RewriteTarget};
use tacho_core::api::translate::{Destination, Translated, Translation};
use tacho_core::api::workarounds::AppliedEdits;
use tacho_core::meter::Meter;
use tacho_core::meter::id::RequestId;
use tacho_core::pricing::PaidOptions;

use crate::clock;
use crate::limits::Memory;
use crate::proxy::admit::wanted_cap;
use crate::proxy::attempt::Conversion;
use crate::proxy::translate::translate;
use crate::upstream::Target;

/// It owns all that it needs, so that it can run on another thread.
pub(super) struct Rewriter {
    pub id: RequestId,
    pub tenant: Arc<str>,
    pub target: Target,
    pub to: Destination<'static>,
    pub held_cap: Option<u64>,
    pub memory: Arc<Memory>,
}

/// The body to send, and what will read the reply.
pub(super) struct Rewritten {
    pub upstream_route: Route,
    pub body: Vec<Bytes>,
    pub edits: AppliedEdits,
    pub conversion: Conversion,
    pub paid_options: PaidOptions,
    pub meter: Meter,
}

impl Rewriter {
    /// The result is boxed to keep the task small, since spawning copies it.
    pub fn rewrite(&self, request: &Request) -> Result<Box<Rewritten>, ApiError> {
        let Destination { route: upstream_route, dialect, workarounds, .. } = self.to;
        let upstream = self.target.upstream();
        let upstream_model = &self.target.config().upstream_model;
        let translated =
            (upstream_route != request.route).then(|| self.translate(request)).transpose()?;
        // A fallback model may have a lower output cap than the model that the budget hold was computed for.
        let held = self.held_cap.map(|cap| cap.min(wanted_cap(request, &self.target.model)));
        let mut cap =
            CapInputs { held, is_translated: translated.is_some(), ..CapInputs::default() };
        if held.is_some() || cap.is_translated {
            cap.context = self.target.engine_context();
            cap.engine_default = upstream.default_cap_of(upstream_model);
        }
        let rewrite_target = RewriteTarget {
            workarounds,
            cap,
            cache_owner: (!upstream.config.share_cache).then_some(&self.tenant),
            ..RewriteTarget::new(upstream_model, dialect, upstream.rewrite_options())
        };
        let outgoing = translated.as_ref().map_or(request, |translated| &translated.request);
        let paid_options = outgoing.paid_options();
        let Rewrite { body, injected, sent: mut edits } = Rewrite::new(outgoing, &rewrite_target)?;
        let conversion = match translated {
            None => Conversion::Passthrough(injected),
            Some(mut translated) => {
                edits.edits.add_all(translated.edits);
                edits.reasoning_step = translated.reasoning_step;
                let ignored = std::mem::take(&mut translated.ignored);
                let id = self.id.as_str().trim_start_matches("req_");
                let translation =
                    Translation::new(translated, request.route, dialect, id, clock::unix_seconds());
                Conversion::Translated { translation: Box::new(translation), ignored }
            }
        };
        let meter = Meter::new(request.into(), dialect.on(upstream_route));
        Ok(Box::new(Rewritten { upstream_route, body, edits, conversion, paid_options, meter }))
    }

    fn translate(&self, request: &Request) -> Result<Translated, ApiError> {
        let translated = translate(&self.memory, request, self.to)?;
        // A field that was passed on may mean something only in the upstream's protocol.
        let Target { model, index } = &self.target;
        let forbidden = translated
            .request
            .extras()
            .find(|asked| !model.accepts(*index, &translated.request, *asked));
        forbidden.map_or(Ok(translated), |asked| Err(asked.refusal()))
    }
}
