//! Errors in OpenAI's shape.

use std::fmt::Display;

use http::StatusCode;
use serde_json::{Value, json};

#[derive(Debug)]
pub(super) struct Refusal {
    pub status: StatusCode,
    code: &'static str,
    message: String,
    param: Option<String>,
}

pub(super) type Result<T> = std::result::Result<T, Refusal>;

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Refusal {
        Refusal { status, code, message: message.into(), param: None }
    }

    pub fn invalid(param: &str, problem: impl Display) -> Refusal {
        Refusal::in_field("invalid_value", param, problem)
    }

    pub fn unsupported(param: &str, problem: impl Display) -> Refusal {
        Refusal::in_field("unsupported_parameter", param, problem)
    }

    pub fn in_field(code: &'static str, param: &str, problem: impl Display) -> Refusal {
        // The message and the parameter may quote the request, which may be huge.
        let cut = |text: &str| text[..text.floor_char_boundary(500)].to_owned();
        let message =
            format!("'{}' {}.", cut(param), cut(problem.to_string().trim_end_matches('.')));
        Refusal { param: Some(cut(param)), ..Refusal::new(StatusCode::BAD_REQUEST, code, message) }
    }

    pub fn internal(cause: impl Display) -> Refusal {
        Refusal::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "internal_error",
            format!("The engine failed: {cause}."),
        )
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status.as_u16() {
            429 => "rate_limit_error",
            ..500 => "invalid_request_error",
            _ => "server_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}
