//! Makes a blocking reply of a stream in any protocol.

use super::dialect::Dialect;
use super::messages::MessageGatherer;
use super::reassemble::{Reassembly, SummedUsage};
use super::reply::{Malformed, Reply};
use super::responses;
use super::route::{Protocol, Route};

pub enum Gatherer {
    Chat(Box<Reassembly>),
    Messages(Box<MessageGatherer>),
    /// The last event has it all.
    Responses(Vec<u8>),
}

impl Gatherer {
    pub fn new(route: Route, dialect: &Dialect) -> Gatherer {
        match route.protocol() {
            Protocol::Chat => Gatherer::Chat(Box::new(Reassembly::new(route, dialect))),
            Protocol::Messages => Gatherer::Messages(Box::default()),
            Protocol::Responses => Gatherer::Responses(Vec::new()),
        }
    }

    /// Adds the event whose text is `json` and which was read as `event`.
    pub fn add(&mut self, json: &[u8], event: &Reply<'_>) -> Result<(), Malformed> {
        match self {
            Gatherer::Chat(reassembly) => return reassembly.add(json, event),
            Gatherer::Messages(message) => return message.add(json),
            Gatherer::Responses(whole) if event.is_last => {
                *whole = responses::whole_in(json).unwrap_or_default().into();
            }
            Gatherer::Responses(_) => {}
        }
        Ok(())
    }

    /// About how many bytes are held.
    pub fn size(&self) -> usize {
        match self {
            Gatherer::Chat(reassembly) => reassembly.size(),
            Gatherer::Messages(message) => message.size(),
            Gatherer::Responses(whole) => whole.len(),
        }
    }

    pub fn finish(self, summed: Option<SummedUsage>) -> Vec<u8> {
        match self {
            Gatherer::Chat(reassembly) => reassembly.finish(summed),
            Gatherer::Messages(message) => message.finish(),
            Gatherer::Responses(whole) => whole,
        }
    }
}
