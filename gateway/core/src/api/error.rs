//! Errors that the gateway reports, in the shape of each protocol.

use http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

/// Every cause of an error. Being a closed set, it is safe as a metric label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[cfg_attr(test, derive(strum::VariantArray))]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    InvalidJson,
    JsonTooDeep,
    InvalidType,
    InvalidValue,
    MissingField,
    DuplicateField,
    UnsupportedParameter,
    ContextLengthExceeded,
    IncompleteBody,
    InvalidForm,
    InvalidAudio,
    PreviousResponseNotFound,
    InvalidApiKey,
    InvalidAdminToken,
    ReadOnlyToken,
    NotPermitted,
    EndUserDisabled,
    ModelNotAllowed,
    ExternalNotAllowed,
    ModelNotPriced,
    BenchmarkNotAllowed,
    RateLimitExceeded,
    InsufficientQuota,
    OutputOverCap,
    ModelNotFound,
    NotFound,
    MethodNotAllowed,
    RequestTimeout,
    AlreadyExists,
    KeyRevoked,
    TooManyKeys,
    StoppedByOperator,
    RequestTooLarge,
    UnsupportedEncoding,
    WebsocketNotSupported,
    ClientDisconnected,
    ClientStalled,
    InternalError,
    UpstreamUnreachable,
    UpstreamRefused,
    UpstreamAccountError,
    UpstreamError,
    UpstreamInvalidResponse,
    UpstreamStreamCut,
    UpstreamReplyTooLarge,
    InvalidTokenCount,
    NoUpstreamAvailable,
    ModelNotLoaded,
    QueueFull,
    InvalidConfiguration,
    Overloaded,
    LedgerUnavailable,
    StoreUnavailable,
    QuotaUnavailable,
    IssuerUnavailable,
    ShuttingDown,
    DeviceFailed,
    ClockSkew,
    GatewayDied,
    ConnectTimeout,
    FirstTokenTimeout,
    IdleTimeout,
    TotalTimeout,
}

impl Code {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    pub fn is_lack_of_connection(self) -> bool {
        matches!(self, Code::UpstreamUnreachable | Code::ConnectTimeout)
    }

    pub fn status(self) -> StatusCode {
        use Code::*;
        match self {
            InvalidJson
            | JsonTooDeep
            | InvalidType
            | InvalidValue
            | MissingField
            | DuplicateField
            | UnsupportedParameter
            | ContextLengthExceeded
            | IncompleteBody
            | InvalidForm
            | InvalidAudio
            | PreviousResponseNotFound
            | UpstreamRefused => StatusCode::BAD_REQUEST,
            InvalidApiKey | InvalidAdminToken => StatusCode::UNAUTHORIZED,
            ModelNotFound | NotFound => StatusCode::NOT_FOUND,
            MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            RequestTimeout => StatusCode::REQUEST_TIMEOUT,
            AlreadyExists | KeyRevoked | TooManyKeys | StoppedByOperator | InvalidConfiguration => {
                StatusCode::CONFLICT
            }
            ReadOnlyToken | NotPermitted | EndUserDisabled | ModelNotAllowed
            | ExternalNotAllowed | ModelNotPriced | BenchmarkNotAllowed => StatusCode::FORBIDDEN,
            RateLimitExceeded | InsufficientQuota | QueueFull => StatusCode::TOO_MANY_REQUESTS,
            RequestTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            UnsupportedEncoding => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            WebsocketNotSupported => StatusCode::UPGRADE_REQUIRED,
            // nginx's status for a client that left; it is recorded but has no one to be sent to.
            ClientDisconnected | ClientStalled => StatusCode::from_u16(499).unwrap_or_default(),
            InternalError | GatewayDied => StatusCode::INTERNAL_SERVER_ERROR,
            UpstreamUnreachable
            | UpstreamAccountError
            | UpstreamError
            | UpstreamInvalidResponse
            | UpstreamStreamCut
            | UpstreamReplyTooLarge
            | InvalidTokenCount
            | OutputOverCap => StatusCode::BAD_GATEWAY,
            NoUpstreamAvailable | ModelNotLoaded | Overloaded | LedgerUnavailable
            | StoreUnavailable | QuotaUnavailable | IssuerUnavailable | ShuttingDown
            | DeviceFailed | ClockSkew => StatusCode::SERVICE_UNAVAILABLE,
            ConnectTimeout | FirstTokenTimeout | IdleTimeout | TotalTimeout => {
                StatusCode::GATEWAY_TIMEOUT
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: Code,
    pub status: StatusCode,
    pub message: String,
    pub param: Option<Box<str>>,
    pub retry_after: Option<std::time::Duration>,
    pub budget: Option<Box<RefusingBudget>>,
}

/// The budget that had no room for a request. It is for the operator, and is no part of a reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct RefusingBudget {
    /// Whose it is, within the tenant.
    pub scope: String,
    pub is_of_an_end_user: bool,
    /// As limits have it.
    pub budget: serde_json::Value,
    /// In tokens, or in billionths.
    pub unspent: u64,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct Envelope<'a> {
    error: Details<'a>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Details<'a> {
    message: &'a str,
    r#type: &'static str,
    param: Option<&'a str>,
    code: &'static str,
}

impl ApiError {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        ApiError {
            code,
            status: code.status(),
            message: message.into(),
            param: None,
            retry_after: None,
            budget: None,
        }
    }

    /// An error that one field of the request caused.
    pub fn in_field(code: Code, param: &'static str, problem: impl std::fmt::Display) -> Self {
        ApiError {
            param: Some(param.into()),
            ..ApiError::new(code, format!("'{param}' {problem}."))
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(&Envelope { error: self.details() }).expect("strings always serialise")
    }

    pub fn to_anthropic_json(&self, request_id: &str) -> Vec<u8> {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            408 | 504 => "timeout_error",
            400..500 => "invalid_request_error",
            503 | 529 => "overloaded_error",
            _ => "api_error",
        };
        let error = Details { r#type: kind, ..self.details() };
        json!({"type": "error", "error": error, "request_id": request_id}).to_string().into()
    }

    pub fn to_ollama_json(&self) -> Vec<u8> {
        json!({"error": self.message}).to_string().into()
    }

    /// OpenAI's event is flat. Open Responses, and clients that also read chat, look for `error`.
    pub fn to_response_event(&self, sequence_number: u64) -> Vec<u8> {
        let error @ Details { message, param, code, .. } = self.details();
        let event = json!({
            "type": "error", "sequence_number": sequence_number,
            "code": code, "message": message, "param": param, "error": error,
        });
        event.to_string().into()
    }

    fn details(&self) -> Details<'_> {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            429 if self.code == Code::InsufficientQuota => "insufficient_quota",
            429 => "rate_limit_error",
            400..500 => "invalid_request_error",
            502 | 504 => "upstream_error",
            _ => "server_error",
        };
        Details {
            message: &self.message,
            r#type: kind,
            param: self.param.as_deref(),
            code: self.code.as_str(),
        }
    }
}

/// The start of a text that someone else wrote, short enough to quote in a message.
pub fn excerpt(text: &str, max_bytes: usize) -> String {
    let kept = &text[..text.floor_char_boundary(max_bytes)];
    if kept.len() < text.len() { format!("{kept}…") } else { kept.to_owned() }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn the_manual_has_every_code_under_its_status() {
        let manual = include_str!("../../../../docs/api.md");
        for code in Code::VARIANTS {
            let line = manual.lines().rfind(|line| line.contains(&format!("`{}`", code.as_str())));
            let line = line.unwrap_or_else(|| panic!("{code:?} is not documented"));
            let is_placed = line.starts_with(&format!("| {} |", code.status().as_u16()));
            assert!(
                is_placed || line.starts_with("| 4xx") || line.ends_with("only in receipts."),
                "{line}"
            );
        }
    }
}
