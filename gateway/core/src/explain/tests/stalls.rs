use std::time::{Duration, Instant};

use super::id;
use crate::api::dialect::COMPATIBLE;
use crate::api::endpoint::Protocol;
use crate::api::reader::Reader;
use crate::explain::timeline::Timeline;
use crate::explain::{PrefillCounts, StallMeter};
use crate::meter::inference::Stalls;
use crate::meter::{Expected, Meter};

const MS: i64 = 1_000;

struct Stream {
    stalls: StallMeter,
    meter: Meter,
    origin: Instant,
}

impl Stream {
    fn send(timeline: &mut Timeline, number: u32, at_ms: i64, estimated_tokens: u64) -> Stream {
        let expected = Expected {
            generates: true,
            choices: 1,
            choices_per_prompt: 1,
            estimated_input_tokens: estimated_tokens,
            is_all_text: true,
        };
        Stream {
            stalls: StallMeter::begin(timeline, id(number), at_ms * MS, estimated_tokens, true),
            meter: Meter::new(expected, &COMPATIBLE),
            origin: Instant::now(),
        }
    }

    fn outputs(&mut self, timeline: &mut Timeline, times_ms: impl IntoIterator<Item = i64>) {
        let chunk =
            Reader::whole(Protocol::Chat, br#"{"choices":[{"index":0,"delta":{"content":"a"}}]}"#)
                .unwrap();
        for ms in times_ms {
            self.meter.observe_chunk(&chunk, self.origin + Duration::from_millis(ms as u64));
            self.stalls.output(ms * MS, &self.meter, || &mut *timeline);
        }
    }

    fn finish(mut self, timeline: &mut Timeline, at_ms: i64, computed_tokens: u64) -> Stalls {
        let counts = PrefillCounts { computed_tokens: Some(computed_tokens), ms: None };
        self.stalls.finish(timeline, &self.meter, counts, at_ms * MS)
    }
}

/// A stream with a token every 20 ms until 1,000 ms.
fn flowing(timeline: &mut Timeline, number: u32) -> Stream {
    let mut stream = Stream::send(timeline, number, 0, 10);
    stream.outputs(timeline, (20..=1_000).step_by(20));
    stream
}

/// A request whose only token ends its prefill.
fn prefill(
    timeline: &mut Timeline,
    number: u32,
    times_ms: std::ops::Range<i64>,
    computed_tokens: u64,
) -> Stalls {
    let mut request = Stream::send(timeline, number, times_ms.start, 90_000);
    request.outputs(timeline, [times_ms.end]);
    request.finish(timeline, times_ms.end, computed_tokens)
}

/// It tells the stalled time, the unexplained time, and the number and time of each cause, in whole milliseconds.
fn resume(timeline: &mut Timeline, mut stream: Stream, at_ms: i64) -> (f64, f64, Vec<(u32, f64)>) {
    stream.outputs(timeline, [at_ms, at_ms + 20]);
    let stalls = stream.finish(timeline, at_ms + 20, 10);
    let number = |request| (0..10).find(|&number| id(number) == request).unwrap();
    (
        stalls.ms.unwrap().round(),
        stalls.unexplained_ms.unwrap().round(),
        stalls.by.iter().map(|cause| (number(cause.request), cause.ms.round())).collect(),
    )
}

#[test]
fn a_prefill_that_ends_before_its_victims_go_on_is_charged_for_each() {
    let timeline = &mut Timeline::default();
    let victims = [flowing(timeline, 1), flowing(timeline, 2)];
    assert_eq!(prefill(timeline, 3, 1_000..3_020, 9_000).caused_ms, Some(4_000.0));
    for victim in victims {
        assert_eq!(resume(timeline, victim, 3_021), (2_000.0, 0.0, vec![(3, 2_000.0)]));
    }
}

#[test]
fn only_the_part_of_a_gap_that_a_prefill_covers_is_explained() {
    let timeline = &mut Timeline::default();
    let victim = flowing(timeline, 1);
    prefill(timeline, 2, 100..900, 9_000);
    prefill(timeline, 3, 2_500..3_000, 5_000);
    assert_eq!(resume(timeline, victim, 3_000), (500.0, 1_480.0, vec![(3, 500.0)]));
}

#[test]
fn a_hit_that_waits_behind_a_cold_prompt_is_not_its_cause() {
    let timeline = &mut Timeline::default();
    let victim = flowing(timeline, 1);
    prefill(timeline, 2, 1_000..3_020, 9_000);
    prefill(timeline, 3, 1_000..3_020, 1_000);
    assert_eq!(prefill(timeline, 4, 1_000..3_020, 8).caused_ms, Some(0.0));
    assert_eq!(resume(timeline, victim, 3_020), (2_000.0, 0.0, vec![(2, 1_800.0), (3, 200.0)]));
}

#[test]
fn a_short_prompt_that_a_freeze_held_up_too_explains_nothing() {
    let timeline = &mut Timeline::default();
    prefill(timeline, 2, 0..900, 9_000);
    let victim = flowing(timeline, 1);
    assert_eq!(prefill(timeline, 3, 1_000..6_020, 100).caused_ms, Some(0.0));
    assert_eq!(resume(timeline, victim, 6_020), (0.0, 5_000.0, vec![]));
}

#[test]
fn a_prefill_in_many_chunks_is_counted_whole_and_a_slow_engine_has_no_stalls() {
    let timeline = &mut Timeline::default();
    let mut victim = Stream::send(timeline, 1, 0, 10);
    victim.outputs(timeline, (0..=4_000).step_by(20));
    let _cold = Stream::send(timeline, 2, 4_000, 90_000);
    victim.outputs(timeline, (4_200..=64_000).step_by(200));
    // The usual gap is known to within 1.6%.
    let (stalled_ms, unexplained_ms, causes) = resume(timeline, victim, 64_020);
    assert!((stalled_ms - 54_000.0).abs() <= 300.0 * 20.0 * 0.016, "{stalled_ms}");
    assert_eq!((unexplained_ms, causes), (0.0, vec![(2, stalled_ms)]));

    // Draft tokens come three at once, every half second.
    let mut slow = Stream::send(timeline, 3, 70_000, 10);
    slow.outputs(timeline, (70_000..80_000).step_by(500).flat_map(|ms| [ms; 3]));
    assert_eq!(resume(timeline, slow, 80_000), (0.0, 0.0, vec![]));
}

#[test]
fn replicas_with_clocks_of_their_own_trace_each_others_stalls() {
    const AHEAD_MS: i64 = 500_000;
    let (first, second) = (&mut Timeline::default(), &mut Timeline::default());
    let victim = flowing(first, 1);
    let mut cold = Stream::send(second, 2, AHEAD_MS + 1_000, 9_000);
    let exchange = |first: &mut Timeline, second: &mut Timeline, ms: i64| {
        let (at_first, at_second) = (ms * MS, (ms + AHEAD_MS) * MS);
        let updates = (first.take_update(at_first), second.take_update(at_second));
        second.merge(updates.0.unwrap_or_default(), at_second);
        first.merge(updates.1.unwrap_or_default(), at_first);
    };
    for ms in (1_020..=3_020).step_by(50) {
        exchange(first, second, ms);
    }
    cold.outputs(second, [AHEAD_MS + 3_020]);
    assert_eq!(cold.finish(second, AHEAD_MS + 3_020, 9_000).caused_ms, Some(2_000.0));
    assert_eq!(resume(first, victim, 3_020), (2_000.0, 0.0, vec![(2, 2_000.0)]));
    assert_eq!(first.take_update(4_000 * MS), None);
}

#[test]
fn what_a_prefill_cost_is_unknown_once_the_timeline_has_dropped_its_gaps() {
    let timeline = &mut Timeline::default();
    let mut victim = flowing(timeline, 1);
    let mut cold = Stream::send(timeline, 2, 1_000, 9_000);
    cold.outputs(timeline, [2_000]);
    victim.outputs(
        timeline,
        (0..33_000).flat_map(|round| [2_000 + round * 200, 2_020 + round * 200]),
    );
    assert_eq!(cold.finish(timeline, 7_000_000, 9_000).caused_ms, None);
}

#[test]
fn one_long_gap_is_too_few_to_judge() {
    let timeline = &mut Timeline::default();
    let mut stream = Stream::send(timeline, 1, 0, 10);
    stream.outputs(timeline, [20, 1_300]);
    let stalls = stream.finish(timeline, 1_300, 10);
    assert_eq!((stalls.ms, stalls.unexplained_ms), (None, None));
}
