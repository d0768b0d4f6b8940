//! Makes a blocking reply of a stream in any protocol.

use super::dialect::Dialect;
use super::endpoint::{Protocol, Route};
use super::messages::MessageGatherer;
use super::reassemble::{Reassembly, SummedUsage};
use super::reply::{Malformed, Reply};
use super::responses::ResponseGatherer;

pub enum Gatherer {
    Chat(Box<Reassembly>),
    Messages(Box<MessageGatherer>),
    Responses(ResponseGatherer),
}

impl Gatherer {
    pub fn new(route: Route, dialect: &Dialect) -> Gatherer {
        match route.protocol() {
            Protocol::Chat => Gatherer::Chat(Box::new(Reassembly::new(route, dialect))),
            Protocol::Messages => Gatherer::Messages(Box::default()),
            Protocol::Responses => Gatherer::Responses(ResponseGatherer::default()),
        }
    }

    /// For a request whose `tool_choice` names one tool.
    pub fn forcing_one_tool(self, forces_one_tool: bool) -> Gatherer {
        match self {
            Gatherer::Chat(chat) => {
                Gatherer::Chat(Box::new(chat.forcing_one_tool(forces_one_tool)))
            }
            other => other,
        }
    }

    /// Adds the event whose text is `json` and which was read as `event`.
    pub fn add(&mut self, json: &[u8], event: &Reply<'_>) -> Result<(), Malformed> {
        match self {
            Gatherer::Chat(reassembly) => reassembly.add(json, event),
            Gatherer::Messages(message) => message.add(json),
            Gatherer::Responses(_) if event.has_output() => Ok(()),
            Gatherer::Responses(response) => response.add(json),
        }
    }

    /// About how many bytes are held.
    pub fn size(&self) -> usize {
        match self {
            Gatherer::Chat(reassembly) => reassembly.size(),
            Gatherer::Messages(message) => message.size(),
            Gatherer::Responses(response) => response.size(),
        }
    }

    pub fn finish(self, summed: Option<SummedUsage>) -> Vec<u8> {
        match self {
            Gatherer::Chat(reassembly) => reassembly.finish(summed),
            Gatherer::Messages(message) => message.finish(),
            Gatherer::Responses(response) => response.finish(),
        }
    }
}
