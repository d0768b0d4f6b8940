//! Reads what an upstream says in any protocol into the one form that the meter takes.

use super::endpoint::Protocol;
use super::messages::MessageReader;
use super::pattern::ChunkReader;
use super::reply::{Malformed, Reply};
use super::responses;
use crate::wire::sse::Frame;
use crate::wire::text;

/// How a reply begins. Servers label their replies carelessly, so the first byte decides.
#[derive(Clone, Copy)]
pub enum BodyForm {
    Document,
    Markup,
    Other,
}

/// What a frame of a stream says.
#[expect(clippy::large_enum_variant, reason = "a box would cost every event an allocation")]
pub enum Event<'a> {
    Chunk(Reply<'a>),
    Done,
    /// With the upstream's report of it.
    Failure(&'a [u8]),
    /// A comment, or an event that is no part of the protocol.
    NonProtocol,
}

#[expect(clippy::large_enum_variant, reason = "a box would miss the cache for every event")]
pub enum Reader {
    Chat(ChunkReader),
    Messages(MessageReader),
    Responses,
}

impl BodyForm {
    /// `None` if they are all white space.
    pub fn of(bytes: &[u8]) -> Option<BodyForm> {
        Some(match bytes.iter().find(|&&byte| !text::is_padding(byte))? {
            b'{' | b'[' => BodyForm::Document,
            b'<' => BodyForm::Markup,
            _ => BodyForm::Other,
        })
    }
}

impl Reader {
    pub fn new(protocol: Protocol) -> Reader {
        match protocol {
            Protocol::Chat => Reader::Chat(ChunkReader::default()),
            Protocol::Messages => Reader::Messages(MessageReader::default()),
            Protocol::Responses => Reader::Responses,
        }
    }

    /// `data` is the frame's.
    #[inline]
    pub fn frame<'a>(&mut self, frame: &Frame<'a>, data: &'a [u8]) -> Result<Event<'a>, Malformed> {
        match frame.error_line() {
            Some(report) => Ok(Event::Failure(report)),
            None => self.named_event(frame.event_name().unwrap_or(b"message"), data),
        }
    }

    #[inline]
    pub fn named_event<'a>(&mut self, name: &[u8], data: &'a [u8]) -> Result<Event<'a>, Malformed> {
        if name == b"error" {
            return Ok(Event::Failure(data));
        }
        match data.trim_ascii() {
            b"[DONE]" => Ok(Event::Done),
            b"" => Ok(Event::NonProtocol),
            _ => match self.event(data) {
                Ok(chunk) if chunk.error.is_some() => Ok(Event::Failure(data)),
                Ok(chunk) => Ok(Event::Chunk(chunk)),
                Err(_) if name != b"message" && matches!(self, Reader::Chat(_)) => {
                    Ok(Event::NonProtocol)
                }
                Err(why) => Err(why),
            },
        }
    }

    pub fn event<'a>(&mut self, json: &'a [u8]) -> Result<Reply<'a>, Malformed> {
        match self {
            Reader::Chat(reader) => reader.read(json),
            Reader::Messages(reader) => reader.read(json),
            Reader::Responses => responses::read(json),
        }
    }

    pub fn whole(protocol: Protocol, json: &[u8]) -> Result<Reply<'_>, Malformed> {
        if protocol == Protocol::Chat {
            Reply::read(json)
        } else {
            Reader::new(protocol).event(json)
        }
    }
}
