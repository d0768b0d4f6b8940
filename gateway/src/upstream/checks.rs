//! Active health checks.

use std::time::{Duration, Instant};

use http::StatusCode;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::routing::{HealthEvent, State};

use super::Upstream;
use super::addresses::NO_ADDRESS;
use crate::clock;

const INTERVAL_WHILE_DOWN: Duration = Duration::from_secs(1);

/// When the last one ended. It is held during a check, so that many requests share one.
#[derive(Default)]
pub(super) struct Checker(tokio::sync::Mutex<Option<Instant>>);

impl Upstream {
    /// Checks the upstream's health at intervals, and never returns. One that is not to be checked still is while it is
    /// down, or it could not come back.
    pub(super) async fn keep_checking(&self) {
        let mut last = clock::now();
        loop {
            let interval = self.routing.check_interval;
            tokio::time::sleep(interval.min(INTERVAL_WHILE_DOWN)).await;
            let is_due = self.is_health_checked() && clock::since(last) >= interval;
            if is_due || self.is_down() {
                self.check().await;
                last = clock::now();
            }
        }
    }

    pub async fn check(&self) {
        let wanted_at = clock::now();
        let mut ended = self.checker.0.lock().await;
        if ended.is_some_and(|ended| ended >= wanted_at) {
            return;
        }
        let Some(event) = self.run_check().await else { return };
        if matches!(event, HealthEvent::CheckPassed) && self.is_down() && self.needs_discovery() {
            // The upstream may have come back as another engine, or with other slots.
            self.discover(Duration::ZERO).await;
        }
        self.learn(event);
        *ended = Some(clock::now());
    }

    /// Marks the placeholder of a DNS host with no address as down, or it would be listed as up until its first check.
    pub(super) fn mark_down_if_without_address(&self) {
        if self.config.has_no_address() {
            let cause = format_args!("cannot be reached: {NO_ADDRESS}");
            let error = self.error(Code::UpstreamUnreachable, cause);
            self.learn(HealthEvent::Unreachable(error.message));
        }
    }

    /// A drained one may be down too.
    pub(super) fn is_down(&self) -> bool {
        let view = self.view();
        view.state == State::Down || (view.state == State::Drained && view.cause.is_some())
    }

    /// `None` if it gives no answer.
    async fn health_status(&self) -> Result<Option<StatusCode>, ApiError> {
        let endpoint = &self.config.endpoint;
        let status_at =
            async |target| Ok(self.fetch_bytes(target).await?.map(|fetched| fetched.status));
        let paths = self.known_dialect().map_or(&[][..], |dialect| dialect.health_paths);
        let Some((last, earlier)) = paths.split_last() else {
            return status_at(endpoint.target("/models")).await;
        };
        for path in earlier {
            match status_at(endpoint.native_target(path)).await? {
                Some(StatusCode::NOT_FOUND) => {}
                status => return Ok(status),
            }
        }
        status_at(endpoint.native_target(last)).await
    }

    /// `None` if the gateway itself could not make the call.
    async fn run_check(&self) -> Option<HealthEvent> {
        let status = if self.is_health_checked() {
            self.health_status().await
        } else {
            self.connect().await.map(|_| Some(StatusCode::OK))
        };
        let failed = |what: &str, is_sure| HealthEvent::CheckFailed {
            cause: self.error(Code::UpstreamError, format_args!("{what} its health check")).message,
            is_sure,
        };
        Some(match status {
            // A refusal shows a server that is alive.
            Ok(Some(status)) if !status.is_server_error() => HealthEvent::CheckPassed,
            Ok(Some(status)) => {
                failed(&format!("answered {status} to"), status == StatusCode::SERVICE_UNAVAILABLE)
            }
            Ok(None) => failed("did not answer", false),
            Err(error) if error.code == Code::Overloaded => return None,
            Err(error) => HealthEvent::Unreachable(error.message),
        })
    }
}
