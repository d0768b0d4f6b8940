//! Reads what some upstreams did in a period, on every replica, and tells whether that is all that they did.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use tacho_core::api::error::ApiError;
use tacho_core::explain::LOOK_BACK;
use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::time::Timestamp;
use tacho_core::observe::counters::OutputCheck;
use tacho_store::ledger::Running;
use tacho_store::wall_clock;

use crate::app::Gateway;
use crate::upstream::Upstream;

/// One upstream's part of a report, while it is being gathered.
pub(super) struct Gathered<B> {
    pub upstream: Arc<Upstream>,
    pub builder: B,
    /// Why its receipts do not tell all that it did.
    pub unknown: Option<String>,
    check: Option<OutputCheck>,
}

/// Gives each builder the requests that are running at its upstream, and then receipts in order of their start.
pub(super) async fn gather<B: Send + 'static>(
    gateway: &Gateway,
    period: &Range<Timestamp>,
    builders: impl IntoIterator<Item = (Arc<Upstream>, B)>,
    add_running: impl Fn(&mut B, &Running),
    add: impl Fn(&mut B, &Receipt) + Send + 'static,
) -> Result<Vec<Gathered<B>>, ApiError> {
    let begin = |(upstream, builder): (Arc<Upstream>, B)| Gathered {
        check: upstream.output_check(period),
        upstream,
        builder,
        unknown: None,
    };
    let mut all: Vec<Gathered<B>> = builders.into_iter().map(begin).collect();

    let mut running = gateway.running_anywhere(None, None, usize::MAX).await;
    running.retain(|request| request.started_at < period.end);
    for gathered in &mut all {
        for request in
            running.iter().filter(|request| request.upstream == *gathered.upstream.name())
        {
            add_running(&mut gathered.builder, request);
            if let Some(check) = &mut gathered.check {
                // Only a stream shows how much it has generated so far, so any other request may be all that is missing.
                check.add_request(
                    request.started_at..wall_clock::now(),
                    request.output_tokens.unwrap_or(u64::MAX),
                );
            }
        }
    }
    // A request that ends meanwhile must not count twice.
    let counted: HashSet<_> = running.iter().map(|request| request.id).collect();

    let silent = gateway.gather_all_receipts().await?;
    let names = all.iter().map(|gathered| gathered.upstream.name().to_string()).collect();
    let add_to_all = move |all: &mut Vec<Gathered<B>>, receipt: &Receipt| {
        for gathered in all {
            let name = gathered.upstream.name();
            let is_last = receipt.upstream == *name;
            if (is_last || receipt.attempts.iter().any(|attempt| attempt.upstream == *name))
                && !counted.contains(&receipt.id)
            {
                add(&mut gathered.builder, receipt);
            }
            if let Some(check) = gathered.check.as_mut().filter(|_| is_last) {
                check.add_request(
                    receipt.started_at..receipt.ended_at(),
                    receipt.tokens.output.unwrap_or(0),
                );
            }
        }
    };
    let times = period.start.before(LOOK_BACK)..period.end;
    let mut all = gateway.store.ledger.fold_at_upstreams(names, times, all, add_to_all).await?;
    for gathered in &mut all {
        gathered.unknown = if gateway.cluster.is_some() && gathered.upstream.is_in_process() {
            Some("Each replica has a built-in engine of its own, and receipts do not say which one served.".into())
        } else if !silent.is_empty() {
            Some(format!(
                "Receipts may be missing, since these replicas are silent: {}.",
                silent.join(", ")
            ))
        } else {
            gathered.check.as_ref().and_then(OutputCheck::problem)
        };
    }
    Ok(all)
}
