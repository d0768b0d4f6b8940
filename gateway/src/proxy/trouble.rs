//! Why an exchange did not end well, and how the client is told.

use bytes::Bytes;
use http::StatusCode;

use super::response;
use crate::meter::id::RequestId;
use crate::meter::receipt::Outcome;
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::fault::Fault;
use crate::protocol::route::Protocol;
use crate::protocol::sse;
use crate::routing::Trigger;
use crate::upstream::Upstream;

/// Anthropic's status for being overloaded, which its clients have an exception for.
const OVERLOADED: u16 = 529;

pub(super) struct Trouble {
    pub error: ApiError,
    /// The upstream's own JSON, which the client gets in place of `error` where it can use it.
    relayed: Option<Box<Relayed>>,
    is_overflow: bool,
}

struct Relayed {
    json: Vec<u8>,
    wire: Protocol,
    has_error_object: bool,
    event: Option<String>,
}

impl From<ApiError> for Trouble {
    fn from(error: ApiError) -> Trouble {
        Trouble { error, relayed: None, is_overflow: false }
    }
}

impl Trouble {
    /// An upstream's report of a failure: a reply with an error status, or an error under 200.
    pub fn reported(
        upstream: &Upstream,
        wire: Protocol,
        status: StatusCode,
        report: &[u8],
    ) -> Trouble {
        let json = upstream.redactor.body(report);
        let fault = Fault::read(&json);
        let (status, what) = match status {
            status if status.is_success() => (fault.status, "reported an error".to_owned()),
            status => (Some(status), format!("answered {status}")),
        };
        let message = fault.message.map(|message| format!(": {message}")).unwrap_or_default();
        let mut error = match status.filter(StatusCode::is_client_error) {
            Some(status) => ApiError {
                status,
                ..upstream.error(Code::UpstreamRefused, format_args!("{what}{message}"))
            },
            None => upstream.error(Code::UpstreamError, format_args!("{what}{message}")),
        };
        error.status = status.filter(|&status| status == OVERLOADED).unwrap_or(error.status);
        let relayed =
            Relayed { json, wire, has_error_object: fault.has_error_object, event: fault.event };
        Trouble {
            error,
            relayed: fault.is_json.then(|| Box::new(relayed)),
            is_overflow: fault.is_overflow,
        }
    }

    /// `None` if going elsewhere would not help.
    pub fn trigger(&self) -> Option<Trigger> {
        match self.error.code {
            code if code.is_lack_of_connection() => Some(Trigger::Unavailable),
            _ if self.error.status == StatusCode::TOO_MANY_REQUESTS => Some(Trigger::RateLimited),
            _ if self.is_overflow => Some(Trigger::ContextOverflow),
            Code::UpstreamError | Code::UpstreamStreamCut | Code::UpstreamInvalidResponse => {
                Some(Trigger::Error)
            }
            Code::FirstTokenTimeout | Code::IdleTimeout => Some(Trigger::Timeout),
            _ => None,
        }
    }

    pub fn outcome(&self) -> Outcome {
        match self.error.code {
            Code::ClientDisconnected
            | Code::ClientStalled
            | Code::ShuttingDown
            | Code::StoppedByOperator => Outcome::Cancelled,
            Code::InvalidTokenCount => Outcome::Rejected,
            _ => Outcome::Failed,
        }
    }

    pub fn into_response(self, client: Protocol, id: RequestId) -> http::Response<Bytes> {
        let is_relayed =
            self.error.code == Code::UpstreamRefused || self.error.status == OVERLOADED;
        let suits = |it: &Relayed| match (client, it.wire) {
            (Protocol::Messages, _) => it.is_anthropic_s(),
            (_, Protocol::Messages) => false,
            (Protocol::Responses, Protocol::Chat) if self.is_overflow => false,
            (_, Protocol::Responses) => it.has_error_object,
            (_, Protocol::Chat) => true,
        };
        match self.relayed.as_ref().filter(|it| is_relayed && suits(it)) {
            Some(relayed) => response::json_bytes(self.error.status, relayed.json.clone()),
            None => response::error_in(client, &self.told_to(client), id.as_str()),
        }
    }

    /// An event that the client's SDK takes for an error.
    pub fn into_event(self, client: Protocol, id: RequestId) -> Vec<u8> {
        let relayed = self.relayed.as_deref().filter(|it| it.wire == client);
        let (name, json) = match (client, relayed, relayed.and_then(|it| it.event.as_deref())) {
            (Protocol::Chat, Some(it), _) if it.has_error_object => (None, it.json.clone()),
            (Protocol::Chat, ..) => (None, self.error.to_json()),
            (Protocol::Messages, Some(it), _) if it.is_anthropic_s() => {
                (Some("error"), it.json.clone())
            }
            (Protocol::Messages, ..) => {
                (Some("error"), self.told_to(client).to_anthropic_json(id.as_str()))
            }
            (Protocol::Responses, Some(it), name @ Some("error" | "response.failed")) => {
                (name, it.json.clone())
            }
            (Protocol::Responses, ..) => (Some("error"), self.told_to(client).to_response_event()),
        };
        let mut event = Vec::new();
        sse::write_event(name, &json, &mut event);
        event
    }

    /// Agents know by these words, or by this code, that they must shorten the conversation.
    fn told_to(&self, client: Protocol) -> ApiError {
        let error = self.error.clone();
        match client {
            Protocol::Messages if self.is_overflow => {
                ApiError { message: format!("prompt is too long: {}", error.message), ..error }
            }
            Protocol::Responses if self.is_overflow => {
                ApiError { code: Code::ContextLengthExceeded, ..error }
            }
            _ => error,
        }
    }
}

impl Relayed {
    fn is_anthropic_s(&self) -> bool {
        self.wire == Protocol::Messages
            && self.has_error_object
            && self.event.as_deref() == Some("error")
    }
}
