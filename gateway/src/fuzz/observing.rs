//! What engines say of themselves gives finite figures or none.

use std::time::{Duration, Instant};

use serde_json::json;
use tacho_core::meter::time::Timestamp;
use tacho_core::observe::counters::{Figures, Trend};
use tacho_core::observe::logs::Log;
use tacho_core::observe::logs::pcie::{Dmon, Link};

use super::Choices;

pub(super) fn logs(input: &[u8]) {
    let (mut choices, text) = Choices::take(input);
    let read_in = |size| {
        let mut log = Log::default();
        for bytes in text.chunks(size) {
            log.feed(bytes);
        }
        log.end_line();
        json!(log.report())["runs"].take()
    };
    assert_eq!(read_in(choices.one_of(&[1, 7, 301])), read_in(usize::MAX));

    let mut pcie = Dmon::default();
    pcie.feed(text);
    pcie.end_line();
    pcie.report(|_| Link::new(4, 16, "flags"));
}

/// The input's halves are two readings of one engine.
pub(super) fn metrics(input: &[u8]) {
    let (mut choices, text) = Choices::take(input);
    let engine = choices.one_of(&[None, Some("0")]);
    let mut trend = Trend::default();
    let mut now = Instant::now();
    for reading in [&text[..text.len() / 2], text, &text[text.len() / 2..]] {
        let Some(figures) = Figures::read(&String::from_utf8_lossy(reading), engine) else {
            continue;
        };
        let shown = format!("{figures:?}");
        assert!(!shown.contains("inf") && !shown.contains("NaN"), "{shown}");
        now += Duration::from_secs(5);
        trend.add(figures, 7, Timestamp::from_unix_us(0), now);
        trend.compare(trend.generated(), Timestamp::from_unix_us(0), 7);
    }
}
