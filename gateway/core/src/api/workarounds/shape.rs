//! The features of a request that decide what an upstream takes with it.

use crate::api::endpoint::Route;
use crate::api::request::{Field, Request};

const EFFORTS: [&[u8]; 8] =
    [b"", b"none", b"minimal", b"low", b"medium", b"high", b"xhigh", b"max"];

/// A provider may stream everything but a JSON schema, or take tools only without reasoning. What is learnt
/// from one shape must not cost the others their timing. There are few shapes, so they bound what is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    route: Route,
    is_stream: bool,
    has_tools: bool,
    has_format: bool,
    has_several_choices: bool,
    has_logprobs: bool,
    /// A position in [`EFFORTS`], or the one after them for any other.
    effort: Option<u8>,
}

impl Shape {
    pub fn of(request: &Request) -> Shape {
        let position =
            |effort| EFFORTS.iter().position(|known| *known == effort).unwrap_or(EFFORTS.len());
        Shape {
            route: request.route,
            is_stream: request.stream,
            has_tools: request.enables(Field::Tools),
            has_format: request.enables(Field::ResponseFormat),
            has_several_choices: request.choices() > 1,
            has_logprobs: request.enables(Field::Logprobs),
            effort: request.reasoning_effort().map(|effort| position(effort) as u8),
        }
    }

    pub fn asks_for_reasoning(&self) -> Option<bool> {
        self.effort.map(|position| EFFORTS.get(usize::from(position)) != Some(&&b"none"[..]))
    }
}
