//! Why an exchange did not end well, and how the client is told.

use bytes::Bytes;
use http::StatusCode;
use tacho_core::api::dialect::Dialect;
use tacho_core::api::endpoint::Protocol;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::fault::{Cause, Fault};
use tacho_core::api::responses::ResponseProgress;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::Outcome;
use tacho_core::routing::{Trigger, retry};
use tacho_core::wire::sse;

use crate::net::SendError;
use crate::response;
use crate::upstream::Upstream;

/// Anthropic's status for being overloaded, which its clients have an exception for.
const OVERLOADED: u16 = 529;

/// How Anthropic begins its refusal of a long prompt.
const TOO_LONG: &str = "prompt is too long";

pub(super) struct ProxyError {
    pub error: ApiError,
    report: Option<Box<UpstreamReport>>,
    /// What the operator is told in place of the error's own message.
    for_operator: Option<Box<str>>,
    /// Whether the upstream closed a pooled connection without a byte of reply.
    pub is_stale_connection: bool,
}

/// An upstream's own account of a failure.
struct UpstreamReport {
    fault: Fault,
    /// The upstream's JSON, which the client gets in place of `error` where it can use it.
    json: Vec<u8>,
    upstream_protocol: Protocol,
    /// The upstream's full message, for the operator. The client is not shown it if it concerns the provider account.
    description: String,
}

impl From<ApiError> for ProxyError {
    fn from(error: ApiError) -> ProxyError {
        ProxyError { error, report: None, for_operator: None, is_stale_connection: false }
    }
}

impl ProxyError {
    /// The error of a call that got no response.
    pub fn unanswered(upstream: &Upstream, error: &SendError) -> ProxyError {
        let api_error = match error {
            SendError::NotHttp => {
                upstream.error(Code::UpstreamInvalidResponse, "did not answer in HTTP")
            }
            SendError::ProxyAuthentication(_) => upstream
                .error(Code::UpstreamUnreachable, format_args!("cannot be reached: {error}")),
            SendError::Stale(_) | SendError::Failed(_) => {
                upstream.error(Code::UpstreamStreamCut, format_args!("did not answer: {error}"))
            }
        };
        ProxyError { is_stale_connection: matches!(error, SendError::Stale(_)), ..api_error.into() }
    }

    /// `problem` is for the operator alone.
    pub fn without_credentials(upstream: &Upstream, problem: &str) -> ProxyError {
        let error = upstream.redacted_credentials_error();
        let for_operator = upstream.error(Code::UpstreamAccountError, problem).message;
        ProxyError { for_operator: Some(for_operator.into()), ..error.into() }
    }

    /// Why a built-in model is not loaded may name the machine's files and its memory, so only the operator is told.
    pub fn without_model(upstream: &Upstream, cause: ApiError) -> ProxyError {
        let problem = "has not been able to load the model yet. Its operator can see why";
        let error =
            ApiError { retry_after: cause.retry_after, ..upstream.error(cause.code, problem) };
        ProxyError { for_operator: Some(cause.message.into()), ..error.into() }
    }

    /// An upstream's report of a failure: a reply with an error status, or an error under 200.
    pub fn reported(
        upstream: &Upstream,
        dialect: &Dialect,
        upstream_protocol: Protocol,
        status: StatusCode,
        body: &[u8],
    ) -> ProxyError {
        let json = upstream.redactor().body(body);
        let fault = Fault::read(&json, status, dialect);
        let what = if status.is_success() {
            "reported an error".into()
        } else {
            format!("answered {status}")
        };
        let message =
            fault.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
        let mut error = upstream.error(Code::UpstreamError, format_args!("{what}{message}"));
        let description = error.message.clone();
        match fault.cause {
            Cause::Engine => {
                error.status =
                    fault.status.filter(|&status| status == OVERLOADED).unwrap_or(error.status)
            }
            Cause::Account => {
                let problem = "refused this gateway's key, credit, permission or model name. Its operator can see why";
                error = upstream.error(Code::UpstreamAccountError, problem);
            }
            _ => {
                error.code = Code::UpstreamRefused;
                error.status = fault
                    .status
                    .filter(StatusCode::is_client_error)
                    .unwrap_or(StatusCode::BAD_REQUEST);
            }
        }
        ProxyError {
            error,
            report: Some(Box::new(UpstreamReport { fault, json, upstream_protocol, description })),
            for_operator: None,
            is_stale_connection: false,
        }
    }

    /// Whether the upstream has said that it has no model of the name that it was sent.
    pub fn is_of_an_unknown_model(&self) -> bool {
        self.fault().is_some_and(|fault| {
            fault.cause == Cause::Account
                && (fault.status == Some(StatusCode::NOT_FOUND)
                    || (fault.status == Some(StatusCode::BAD_REQUEST)
                        && fault.has_word_starting_with("model")))
        })
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.report.as_ref().map(|report| &report.fault)
    }

    /// What went wrong, for the operator.
    pub fn description(&self) -> &str {
        let reported = self.report.as_ref().map(|report| &*report.description);
        reported.or(self.for_operator.as_deref()).unwrap_or(&self.error.message)
    }

    /// The class of failure that retries and fallbacks are decided by. `None` if another upstream would not help.
    pub fn trigger(&self) -> Option<Trigger> {
        retry::trigger(self.error.code, self.cause())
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
        let is_usable = |report: &&UpstreamReport| {
            // The body of a 500 that is passed on as a 400 would contradict its status.
            let is_as_it_came = report.fault.status == Some(self.error.status)
                && (self.error.code == Code::UpstreamRefused || self.error.status == OVERLOADED);
            is_as_it_came
                && match (client, report.upstream_protocol) {
                    (Protocol::Messages, _) => report.is_anthropic_error(),
                    (_, Protocol::Messages) => false,
                    (_, Protocol::Responses) => report.fault.has_error_object,
                    (_, Protocol::Chat) => true,
                }
        };
        match self.relayable(client).filter(is_usable) {
            Some(report) => response::json_bytes(self.error.status, report.json.clone()),
            None => response::error_in(client, &self.worded_for(client), id.as_str()),
        }
    }

    /// Events that the client's SDK takes for an error.
    pub fn into_event(
        self,
        client: Protocol,
        id: RequestId,
        progress: Option<&ResponseProgress>,
    ) -> Vec<u8> {
        let report = self.relayable(client).filter(|report| report.upstream_protocol == client);
        let (name, json) = match (client, report) {
            (Protocol::Chat, Some(report)) if report.fault.has_error_object => {
                (None, report.json.clone())
            }
            (Protocol::Chat, _) => (None, self.error.to_json()),
            (Protocol::Messages, Some(report)) if report.is_anthropic_error() => {
                (Some("error"), report.json.clone())
            }
            (Protocol::Messages, _) => {
                (Some("error"), self.worded_for(client).to_anthropic_json(id.as_str()))
            }
            (Protocol::Responses, Some(report))
                if report.fault.event.as_deref() == Some("response.failed") =>
            {
                (Some("response.failed"), report.json.clone())
            }
            (Protocol::Responses, _) => {
                let unbegun = || ResponseProgress {
                    id: id.as_str().replace("req_", "resp_"),
                    ..Default::default()
                };
                let progress = progress.cloned().unwrap_or_else(unbegun);
                return progress.failure_events(&self.worded_for(client));
            }
        };
        let mut event = Vec::new();
        sse::write_event(name, &json, &mut event);
        event
    }

    fn cause(&self) -> Option<Cause> {
        self.fault().map(|fault| fault.cause)
    }

    fn is_overflow(&self) -> bool {
        self.error.code == Code::ContextLengthExceeded || self.cause() == Some(Cause::Overflow)
    }

    /// The upstream's own JSON, unless it is about the account, or tells of an overflow in words that the
    /// client would not know.
    fn relayable(&self, client: Protocol) -> Option<&UpstreamReport> {
        let report = self.report.as_deref().filter(|report| report.fault.is_json)?;
        let is_understood = match client {
            _ if !self.is_overflow() => true,
            Protocol::Chat => true,
            Protocol::Messages => {
                report.fault.message.as_ref().is_some_and(|text| text.starts_with(TOO_LONG))
            }
            Protocol::Responses => report.fault.is_named(Code::ContextLengthExceeded.as_str()),
        };
        (is_understood && report.fault.cause != Cause::Account).then_some(report)
    }

    /// Rewords a context overflow as the client's protocol does, since agents match on that to shorten the conversation.
    fn worded_for(&self, client: Protocol) -> ApiError {
        let error = self.error.clone();
        match client {
            Protocol::Messages if self.is_overflow() => {
                ApiError { message: format!("{TOO_LONG}: {}", error.message), ..error }
            }
            Protocol::Responses if self.is_overflow() => {
                ApiError { code: Code::ContextLengthExceeded, ..error }
            }
            _ => error,
        }
    }
}

impl UpstreamReport {
    fn is_anthropic_error(&self) -> bool {
        self.upstream_protocol == Protocol::Messages
            && self.fault.has_error_object
            && self.fault.event.as_deref() == Some("error")
    }
}
