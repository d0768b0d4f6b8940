//! An upstream's timeline of prefills and stalls, with the lock and the clock that the core leaves out.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tacho_core::explain::timeline::{Timeline, Update};
use tacho_core::explain::{PrefillCounts, StallMeter};
use tacho_core::meter::Meter;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::inference::Stalls;

use crate::clock;

pub struct SharedTimeline {
    origin: Instant,
    timeline: Mutex<Timeline>,
}

/// An attempt that is in a timeline. Dropping it takes the attempt out.
pub struct TimelineEntry {
    shared: Arc<SharedTimeline>,
    meter: StallMeter,
}

impl Default for SharedTimeline {
    fn default() -> Self {
        SharedTimeline { origin: clock::now(), timeline: Mutex::default() }
    }
}

impl SharedTimeline {
    /// The arguments are those of [`StallMeter::begin`].
    pub fn enter(
        self: &Arc<Self>,
        request: RequestId,
        sent: Instant,
        estimated_tokens: u64,
        shows_prefill: bool,
    ) -> TimelineEntry {
        let meter = StallMeter::begin(
            &mut self.timeline.lock(),
            request,
            self.time_of(sent),
            estimated_tokens,
            shows_prefill,
        );
        TimelineEntry { shared: self.clone(), meter }
    }

    pub fn take_update(&self) -> Option<Update> {
        self.timeline.lock().take_update(self.time_of(clock::now()))
    }

    pub fn merge(&self, update: Update) {
        self.timeline.lock().merge(update, self.time_of(clock::now()));
    }

    fn time_of(&self, instant: Instant) -> i64 {
        instant.saturating_duration_since(self.origin).as_micros() as i64
    }
}

impl TimelineEntry {
    pub fn output(&mut self, at: Instant, meter: &Meter) {
        self.meter.output(self.shared.time_of(at), meter, || self.shared.timeline.lock());
    }

    pub fn stop_timing(&mut self) {
        self.meter.stop_timing(&mut self.shared.timeline.lock());
    }

    pub fn finish(&mut self, meter: &Meter, counts: PrefillCounts, ended: Instant) -> Stalls {
        self.meter.finish(
            &mut self.shared.timeline.lock(),
            meter,
            counts,
            self.shared.time_of(ended),
        )
    }
}

impl Drop for TimelineEntry {
    fn drop(&mut self) {
        self.shared.timeline.lock().leave(self.meter.request());
    }
}
