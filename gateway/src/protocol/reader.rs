//! Reads what an upstream says in any protocol into the one form that the meter takes.

use super::messages::MessageReader;
use super::pattern::ChunkReader;
use super::reply::{Malformed, Reply};
use super::responses;
use super::route::Protocol;

#[expect(clippy::large_enum_variant, reason = "a box would miss the cache for every event")]
pub enum Reader {
    Chat(ChunkReader),
    Messages(MessageReader),
    Responses,
}

impl Reader {
    pub fn new(protocol: Protocol) -> Reader {
        match protocol {
            Protocol::Chat => Reader::Chat(ChunkReader::default()),
            Protocol::Messages => Reader::Messages(MessageReader::default()),
            Protocol::Responses => Reader::Responses,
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
