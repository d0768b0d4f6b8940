//! Translates a request.

mod chat;
mod from_messages;
mod from_responses;
mod node;
mod to_messages;

use self::node::{Members, Result};
use super::reply::Form;
use super::write::Object;
use crate::protocol::dialect::Dialect;
use crate::protocol::request::Request;
use crate::protocol::route::{Protocol, Route};

/// What a translation adds to the depth of a body.
const MORE_DEPTH: u32 = 4;

#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// Chat or Messages.
    pub route: Route,
    pub dialect: &'a Dialect,
    /// Messages needs a cap, and this one stands in if the request has none.
    pub max_output_tokens: u32,
    pub max_depth: u32,
}

pub struct Translated {
    pub request: Request,
    /// Fields that only advise, and that the upstream has no place for.
    pub ignored: Vec<&'static str>,
    pub(super) form: Form,
}

/// A request's top level as it is being written.
#[derive(Default)]
struct Draft {
    body: Object,
    ignored: Vec<&'static str>,
}

pub fn request(request: &Request, to: Destination<'_>) -> Result<Translated> {
    let mut draft = Draft::default();
    let form = match request.route.protocol() {
        Protocol::Chat => {
            Form::Chat { wants_usage: !request.stream || request.stream_options.include_usage }
        }
        Protocol::Messages => from_messages::translate(&request.body, to, &mut draft)?,
        Protocol::Responses => from_responses::translate(&request.body, to, &mut draft)?,
    };
    if to.route == Route::Messages {
        let written =
            (request.route != Route::Chat).then(|| std::mem::take(&mut draft.body).to_string());
        to_messages::translate(
            written.as_ref().map_or(&request.body, |it| it.as_bytes()),
            to,
            &mut draft,
        )?;
    }
    let body = draft.body.to_string().into();
    let request = Request::inspect(to.route, body, to.max_depth + MORE_DEPTH)?;
    Ok(Translated { request, ignored: draft.ignored, form })
}

impl Draft {
    fn ignore(&mut self, fields: &mut Members<'_>, names: &[&'static str]) {
        let is_given = |name: &&str| fields.take(name).is_some_and(|node| node.value.is_truthy());
        self.ignored.extend(names.iter().copied().filter(is_given));
    }

    /// What is not known here may be the engine's own, and is for it to judge.
    fn pass_on(&mut self, fields: Members<'_>) {
        fields.rest().for_each(|(name, value)| self.body.add(&name, value));
    }
}
