//! What checks and requests have shown of an upstream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Serialize;

use super::BackendSettings;

const FAILED_CHECKS_UNTIL_DOWN: u32 = 2;
const MAX_EJECTION: Duration = Duration::from_secs(300);

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    JsonSchema,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Up,
    /// The upstream has asked for a pause. It is used only if there is nothing better.
    RateLimited,
    /// Requests have failed in a row. It is used only if there is nothing better.
    Ejected,
    Down,
    Drained,
}

impl State {
    pub fn is_usable(self) -> bool {
        !matches!(self, State::Down | State::Drained)
    }
}

#[derive(Debug)]
pub enum HealthEvent {
    Served,
    Failed {
        cause: String,
        tenant: Arc<str>,
    },
    Unreachable(String),
    AskedForPause(Duration),
    CheckPassed,
    /// `is_sure` is set if the upstream itself says that it is unavailable.
    CheckFailed {
        cause: String,
        is_sure: bool,
    },
    TimePassed,
}

#[derive(Default)]
pub(super) struct Health {
    down: Option<String>,
    ejected: Option<(Instant, String)>,
    paused_until: Option<Instant>,
    failures: u32,
    /// The tenant of all those failures, if they were one tenant's.
    only_failing_tenant: Option<Arc<str>>,
    ejections: u32,
    failed_checks: u32,
    has_passed_a_check: bool,
}

impl Health {
    pub fn state(&self) -> State {
        match self {
            Health { down: Some(_), .. } => State::Down,
            Health { ejected: Some(_), .. } => State::Ejected,
            Health { paused_until: Some(_), .. } => State::RateLimited,
            _ => State::Up,
        }
    }

    pub fn cause(&self) -> Option<&str> {
        self.down.as_deref().or(self.ejected.as_ref().map(|(_, cause)| &**cause))
    }

    /// One tenant's requests may fail by their own fault, which says little of how another's would fare.
    pub fn has_failed_for(&self, tenant: &str) -> bool {
        self.only_failing_tenant.as_deref().is_none_or(|failing| failing == tenant)
    }

    pub fn learn(&mut self, event: HealthEvent, settings: &BackendSettings, now: Instant) {
        match event {
            // A success lifts no ejection: an engine that is shutting down still finishes what it has.
            HealthEvent::Served if self.ejected.is_some() => self.failed_checks = 0,
            HealthEvent::Served => {
                self.failures = 0;
                self.ejections = 0;
                self.failed_checks = 0;
            }
            HealthEvent::Failed { cause, tenant } => {
                let is_alone =
                    self.failures == 0 || self.only_failing_tenant.as_ref() == Some(&tenant);
                self.only_failing_tenant = is_alone.then_some(tenant);
                self.failures = self.failures.saturating_add(1);
                if (1..=self.failures).contains(&settings.eject_after) && self.ejected.is_none() {
                    let ejection = settings.eject_for.saturating_mul(1 << self.ejections.min(16));
                    let until = now + ejection.min(MAX_EJECTION.max(settings.eject_for));
                    self.ejected = Some((until, cause));
                    self.ejections += 1;
                }
            }
            HealthEvent::Unreachable(cause) => self.down = Some(cause),
            HealthEvent::AskedForPause(pause) => {
                self.paused_until = self.paused_until.max(Some(now + pause.min(MAX_EJECTION)));
            }
            // What comes back from being down is likely a new process, and starts with a clean record.
            HealthEvent::CheckPassed if self.down.is_some() => {
                *self = Health { has_passed_a_check: true, ..Health::default() };
            }
            HealthEvent::CheckPassed => {
                self.failed_checks = 0;
                self.has_passed_a_check = true;
            }
            HealthEvent::CheckFailed { cause, is_sure } if is_sure || self.has_passed_a_check => {
                self.failed_checks = self.failed_checks.saturating_add(1);
                if self.failed_checks >= FAILED_CHECKS_UNTIL_DOWN || self.down.is_some() {
                    self.down = Some(cause);
                }
            }
            // A check that has never passed may be at fault itself. All that it shows is a connection.
            HealthEvent::CheckFailed { .. } => self.down = None,
            HealthEvent::TimePassed => {
                self.ejected.take_if(|(until, _)| *until <= now);
                self.paused_until.take_if(|until| *until <= now);
            }
        }
    }
}
