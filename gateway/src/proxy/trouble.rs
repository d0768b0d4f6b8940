//! Why an exchange did not end well, and how the client is told.

use bytes::Bytes;
use http::StatusCode;

use super::response;
use crate::meter::receipt::Outcome;
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::fault::Fault;
use crate::routing::Trigger;
use crate::upstream::Upstream;

pub(super) struct Trouble {
    pub error: ApiError,
    /// The upstream's own JSON, which the client gets in place of `error` where it can use it.
    relayed: Option<Box<Relayed>>,
    is_overflow: bool,
}

struct Relayed {
    json: Vec<u8>,
    has_openai_shape: bool,
}

impl From<ApiError> for Trouble {
    fn from(error: ApiError) -> Trouble {
        Trouble { error, relayed: None, is_overflow: false }
    }
}

impl Trouble {
    /// An upstream's report of a failure: a reply with an error status, or an error under 200.
    pub fn reported(upstream: &Upstream, status: StatusCode, report: &[u8]) -> Trouble {
        let json = upstream.redactor.body(report);
        let fault = Fault::read(&json);
        let (status, what) = match status {
            status if status.is_success() => (fault.status, "reported an error".to_owned()),
            status => (Some(status), format!("answered {status}")),
        };
        let message = fault.message.map(|message| format!(": {message}")).unwrap_or_default();
        let error = match status.filter(StatusCode::is_client_error) {
            Some(status) => ApiError {
                status,
                ..upstream.error(Code::UpstreamRefused, format_args!("{what}{message}"))
            },
            None => upstream.error(Code::UpstreamError, format_args!("{what}{message}")),
        };
        let relayed = Relayed { json, has_openai_shape: fault.has_openai_shape };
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

    pub fn into_response(self) -> http::Response<Bytes> {
        match self.relayed {
            Some(relayed) if self.error.code == Code::UpstreamRefused => {
                response::json_bytes(self.error.status, relayed.json)
            }
            _ => response::error(&self.error),
        }
    }

    /// An event that OpenAI's SDKs raise as an error.
    pub fn into_event(self) -> Vec<u8> {
        let mut json = match self.relayed {
            Some(relayed) if relayed.has_openai_shape => relayed.json,
            _ => self.error.to_json(),
        };
        // In valid JSON a line break is only ever white space.
        json.retain(|byte| !matches!(byte, b'\n' | b'\r'));
        [b"data: ", &json[..], b"\n\n"].concat()
    }
}
