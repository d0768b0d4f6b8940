//! Where reads fall changes nothing.

use tacho_core::wire::sse::{Frame, Framer};

use super::Choices;

pub(super) fn each_frame(stream: &[u8], read: usize, mut visit: impl FnMut(&Frame<'_>)) {
    let mut framer = Framer::new(usize::MAX);
    for bytes in stream.chunks(read).map(Some).chain([None]) {
        match bytes {
            Some(bytes) => framer.push(bytes),
            None => framer.close(),
        }
        while let Some(frame) = framer.next_frame().expect("there is no limit") {
            visit(&frame);
        }
    }
}

pub(super) fn events(input: &[u8]) {
    let (mut choices, stream) = Choices::take(input);
    let read_in = |size| {
        let mut events = Vec::new();
        let mut raw = Vec::new();
        each_frame(stream, size, |frame| {
            let fields = [
                frame.data().map(Vec::from),
                frame.event_name().map(Vec::from),
                frame.error_line().map(Vec::from),
            ];
            events.extend(fields.iter().any(Option::is_some).then_some(fields));
            raw.extend_from_slice(frame.raw);
        });
        assert!(
            raw.starts_with(stream) && raw.len() <= stream.len() + 2,
            "bytes were lost or added"
        );
        events
    };
    assert_eq!(read_in(choices.one_of(&[1, 2, 3, 5, 17, 64, 301])), read_in(usize::MAX));
}
