//! Cuts a byte stream into server-sent events (WHATWG HTML, section 9.2), keeping every byte.

use std::borrow::Cow;
use std::ops::Range;

use super::{buffer_pool, text};

pub struct Framer {
    buffer: Vec<u8>,
    frame_start: usize,
    line_start: usize,
    /// No line ends between `line_start` and here, so a long line is searched only once.
    searched_to: usize,
    last_line_ended_in_crlf: bool,
    at_stream_start: bool,
    fields: Fields,
    max_event_bytes: usize,
}

/// Everything up to and including a blank line: an event, a comment, or both.
pub struct Frame<'a> {
    pub raw: &'a [u8],
    fields: Fields,
}

/// Where the fields lie within a frame.
#[derive(Default)]
struct Fields {
    data: Option<Range<usize>>,
    more_data: Vec<Range<usize>>,
    event: Option<Range<usize>>,
    error: Option<Range<usize>>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct EventTooLarge;

/// In valid JSON a line break is only ever white space, and here it would end the event's line.
pub fn write_event(name: Option<&str>, json: &[u8], out: &mut Vec<u8>) {
    out.extend(name.into_iter().flat_map(|name| ["event: ", name, "\n"]).flat_map(str::bytes));
    out.extend(b"data: ");
    out.extend(json.iter().filter(|byte| !matches!(byte, b'\n' | b'\r')));
    out.extend(b"\n\n");
}

impl Framer {
    pub fn new(max_event_bytes: usize) -> Self {
        Framer {
            buffer: Vec::new(),
            frame_start: 0,
            line_start: 0,
            searched_to: 0,
            last_line_ended_in_crlf: false,
            at_stream_start: true,
            fields: Fields::default(),
            max_event_bytes,
        }
    }

    /// Adds bytes. Call [`Framer::next_frame`] until it gives `None` before adding more.
    pub fn push(&mut self, bytes: impl Into<Vec<u8>>) {
        self.forget_frames();
        if self.buffer.is_empty() {
            self.buffer = bytes.into();
        } else {
            self.buffer.append(&mut bytes.into());
        }
    }

    /// Between events it holds nothing, so a stream that waits costs no memory and no miss of the cache.
    fn forget_frames(&mut self) {
        if self.frame_start > 0 {
            let rest = self.buffer[self.frame_start..].into();
            buffer_pool::keep(std::mem::replace(&mut self.buffer, rest));
            self.line_start -= self.frame_start;
            self.searched_to -= self.frame_start;
            self.frame_start = 0;
        }
    }

    /// Completes a last frame that lacks its blank line.
    pub fn close(&mut self) {
        let ending: &[u8] = match &self.buffer[self.line_start..] {
            _ if self.buffered() == 0 => return,
            [] if self.last_line_ended_in_crlf => b"\r\n",
            [] | [b'\r'] => b"\n",
            [.., b'\r'] => b"\r",
            _ => b"\n\n",
        };
        self.last_line_ended_in_crlf = false;
        self.push(ending);
    }

    /// The size of the unfinished frame.
    pub fn buffered(&self) -> usize {
        self.buffer.len() - self.frame_start
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>, EventTooLarge> {
        while let Some(line) = self.next_line() {
            if !line.is_empty() {
                self.note_field(line);
                continue;
            }
            let raw = &self.buffer[self.frame_start..self.line_start];
            if raw.len() > self.max_event_bytes {
                return Err(EventTooLarge);
            }
            self.frame_start = self.line_start;
            return Ok(Some(Frame { raw, fields: std::mem::take(&mut self.fields) }));
        }
        self.forget_frames();
        if self.buffered() > self.max_event_bytes { Err(EventTooLarge) } else { Ok(None) }
    }

    fn next_line(&mut self) -> Option<Range<usize>> {
        let Some(offset) = memchr::memchr2(b'\n', b'\r', &self.buffer[self.searched_to..]) else {
            self.searched_to = self.buffer.len();
            return None;
        };
        let mut line = self.line_start..self.searched_to + offset;
        let ending_len = match self.buffer[line.end..] {
            [b'\r', b'\n', ..] => 2,
            // The LF may be in the next read. Only a blank line in a stream of bare CRs cannot
            // wait to see, because its event is due now.
            [b'\r'] if !line.is_empty() || self.last_line_ended_in_crlf => {
                self.searched_to = line.end;
                return None;
            }
            _ => 1,
        };
        self.last_line_ended_in_crlf = ending_len == 2;
        self.line_start = line.end + ending_len;
        self.searched_to = self.line_start;
        if std::mem::take(&mut self.at_stream_start) {
            line.start = line.end - text::without_bom(&self.buffer[line.clone()]).len();
        }
        Some(line)
    }

    fn note_field(&mut self, line: Range<usize>) {
        let text = &self.buffer[line.clone()];
        let name_len = text.iter().position(|&byte| byte == b':').unwrap_or(text.len());
        let separator_len = match text[name_len..] {
            [] => 0,
            [_, b' ', ..] => 2,
            _ => 1,
        };
        let value =
            line.start + name_len + separator_len - self.frame_start..line.end - self.frame_start;
        match &text[..name_len] {
            b"data" if self.fields.data.is_some() => self.fields.more_data.push(value),
            b"data" => self.fields.data = Some(value),
            b"event" => self.fields.event = Some(value),
            b"error" => self.fields.error = Some(value),
            _ => {}
        }
    }
}

impl<'a> Frame<'a> {
    /// The `data` lines, joined. `None` for a frame that dispatches no event.
    pub fn data(&self) -> Option<Cow<'a, [u8]>> {
        let mut data = Cow::Borrowed(&self.raw[self.fields.data.clone()?]);
        for line in &self.fields.more_data {
            data.to_mut().push(b'\n');
            data.to_mut().extend_from_slice(&self.raw[line.clone()]);
        }
        Some(data)
    }

    pub fn event_name(&self) -> Option<&'a [u8]> {
        self.fields.event.clone().map(|name| &self.raw[name])
    }

    /// The value of an `error:` line, which is how llama.cpp reported failures in 2025.
    pub fn error_line(&self) -> Option<&'a [u8]> {
        self.fields.error.clone().map(|value| &self.raw[value])
    }

    /// Appends this frame with other data in it, keeping its fields and line endings.
    pub fn copy_with_data(&self, out: &mut Vec<u8>, write_data: impl FnOnce(&mut Vec<u8>)) {
        let Some(first) = &self.fields.data else { return out.extend_from_slice(self.raw) };
        out.extend_from_slice(&self.raw[..first.start]);
        let data_start = out.len();
        write_data(out);
        let last = self.fields.more_data.last().map_or(first, |last| {
            // Between JSON tokens a line break is white space, so the data fits on one line.
            for byte in out[data_start..].iter_mut().filter(|byte| **byte == b'\n') {
                *byte = b' ';
            }
            last
        });
        out.extend_from_slice(&self.raw[last.end..]);
    }
}

#[cfg(test)]
mod tests {
    use eventsource_stream::Eventsource;
    use futures_util::{FutureExt, StreamExt};

    use super::*;

    /// The data of each event, and all the bytes that the frames covered.
    fn frames<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> (Vec<String>, Vec<u8>) {
        let (mut events, mut raw) = (Vec::new(), Vec::new());
        let mut framer = Framer::new(1 << 20);
        let mut drain = |framer: &mut Framer| {
            while let Some(frame) = framer.next_frame().unwrap() {
                raw.extend_from_slice(frame.raw);
                events.extend(frame.data().map(|data| String::from_utf8(data.to_vec()).unwrap()));
            }
        };
        for read in reads {
            framer.push(read);
            drain(&mut framer);
        }
        framer.close();
        drain(&mut framer);
        (events, raw)
    }

    #[test]
    fn every_line_ending_gives_the_same_events_wherever_reads_fall() {
        let stream = "\u{feff}data: 日本🙂\n\n: hello\n\n:\n\ndata:\n\nevent: e\ndata:a\ndata:  b\n\ndata: [DONE]\n\n";
        for ending in ["\n", "\r\n", "\r"] {
            let bytes = stream.replace('\n', ending).into_bytes();
            let expected =
                (["日本🙂", "", "a\n b", "[DONE]"].map(String::from).to_vec(), bytes.clone());
            for cut in 0..=bytes.len() {
                assert_eq!(frames([&bytes[..cut], &bytes[cut..]]), expected, "{ending:?} at {cut}");
            }
            assert_eq!(frames(bytes.chunks(1)), expected);
        }
    }

    #[test]
    fn a_last_payload_without_its_blank_line_is_still_an_event() {
        for tail in ["", "\n", "\r", "\r\n", "\r\n\r"] {
            let stream = format!("data: 1\n\ndata: 2{tail}");
            assert_eq!(frames([stream.as_bytes()]).0, ["1", "2"], "{tail:?}");
        }
    }

    #[test]
    fn a_bare_cr_event_is_not_held_back() {
        let mut framer = Framer::new(100);
        framer.push(b"data: 1\r\r");
        assert_eq!(framer.next_frame().unwrap().unwrap().data().unwrap().as_ref(), b"1");
    }

    #[test]
    fn agrees_with_an_independent_parser() {
        let lines = [
            "data: x",
            "data:é",
            "data",
            "data:  y:z",
            ": c",
            "event: e",
            "id: 1",
            "odd",
            "",
            "",
            "",
        ];
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2_000 {
            let mut stream = String::new();
            for _ in 0..random.usize(..20) {
                stream += lines[random.usize(..lines.len())];
                stream += ["\n", "\r\n", "\r"][random.usize(..3)];
            }
            stream += "data: end\n\n";
            let source = futures_util::stream::iter([Ok::<_, ()>(stream.clone())]);
            let theirs = source.eventsource().map(|event| event.unwrap().data).collect::<Vec<_>>();
            let (ours, raw) = frames(stream.as_bytes().chunks(random.usize(1..9)));
            assert_eq!(ours, theirs.now_or_never().unwrap(), "{stream:?}");
            assert_eq!(raw, stream.as_bytes());
        }
    }

    #[test]
    fn an_event_over_the_limit_is_an_error_whether_or_not_it_is_finished() {
        for event in ["data: 0123456789", "data: 0123456789\n\n"] {
            let mut framer = Framer::new(15);
            framer.push(event.as_bytes());
            assert_eq!(framer.next_frame().err(), Some(EventTooLarge));
        }
    }

    #[test]
    fn replacing_data_keeps_the_other_fields() {
        let mut framer = Framer::new(100);
        framer.push(b"id: 7\r\ndata: {\r\ndata: }\r\n\r\n");
        let frame = framer.next_frame().unwrap().unwrap();
        let mut out = Vec::new();
        frame.copy_with_data(&mut out, |out| out.extend_from_slice(&frame.data().unwrap()));
        assert_eq!(out, b"id: 7\r\ndata: { }\r\n\r\n");
    }
}
