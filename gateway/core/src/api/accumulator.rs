//! Makes a blocking reply of a stream in any protocol.

use super::dialect::Dialect;
use super::endpoint::{Protocol, Route};
use super::messages::MessageAccumulator;
use super::reassemble::{Reassembly, SummedUsage};
use super::reply::{Malformed, Reply};
use super::responses::ResponseAccumulator;

pub enum Accumulator {
    Chat(Box<Reassembly>),
    Messages(Box<MessageAccumulator>),
    Responses(ResponseAccumulator),
}

impl Accumulator {
    pub fn new(route: Route, dialect: &Dialect) -> Accumulator {
        match route.protocol() {
            Protocol::Chat => Accumulator::Chat(Box::new(Reassembly::new(route, dialect))),
            Protocol::Messages => Accumulator::Messages(Box::default()),
            Protocol::Responses => Accumulator::Responses(ResponseAccumulator::default()),
        }
    }

    /// An accumulator for a request whose `tool_choice` names one tool.
    pub fn forcing_one_tool(self, forces_one_tool: bool) -> Accumulator {
        match self {
            Accumulator::Chat(chat) => {
                Accumulator::Chat(Box::new(chat.forcing_one_tool(forces_one_tool)))
            }
            other => other,
        }
    }

    /// Adds the event whose text is `json` and which was read as `event`.
    pub fn add(&mut self, json: &[u8], event: &Reply<'_>) -> Result<(), Malformed> {
        match self {
            Accumulator::Chat(reassembly) => reassembly.add(json, event),
            Accumulator::Messages(message) => message.add(json),
            Accumulator::Responses(_) if event.has_output() => Ok(()),
            Accumulator::Responses(response) => response.add(json),
        }
    }

    /// About how many bytes are held.
    pub fn size(&self) -> usize {
        match self {
            Accumulator::Chat(reassembly) => reassembly.size(),
            Accumulator::Messages(message) => message.size(),
            Accumulator::Responses(response) => response.size(),
        }
    }

    pub fn finish(self, summed: Option<SummedUsage>) -> Vec<u8> {
        match self {
            Accumulator::Chat(reassembly) => reassembly.finish(summed),
            Accumulator::Messages(message) => message.finish(),
            Accumulator::Responses(response) => response.finish(),
        }
    }
}
