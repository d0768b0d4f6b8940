//! Reads an upstream's account of a failure, which comes in as many shapes as there are engines.

use http::StatusCode;
use serde_json::Value;

use super::api_error::excerpt;

const MAX_MESSAGE_BYTES: usize = 1_000;

/// A larger account is not worth building a tree for.
const MAX_PARSED_BYTES: usize = 1 << 20;

/// How llama.cpp, OpenAI, vLLM, SGLang and others say that a prompt is too long, in lower case.
const OVERFLOW_WORDINGS: [&str; 8] = [
    "exceed_context_size",
    "context_length_exceeded",
    "context length",
    "context size",
    "context window",
    "maximum model length",
    "maximum allowed length",
    "prompt is too long",
];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Fault {
    pub message: Option<String>,
    /// The HTTP status that the upstream put in the body, having already sent 200.
    pub status: Option<StatusCode>,
    pub is_json: bool,
    pub is_overflow: bool,
    /// Whether it is `{"error": {…}}`, which OpenAI's SDKs raise as it stands.
    pub has_error_object: bool,
    /// Its own `type`, which Messages and Responses give an error.
    pub event: Option<String>,
}

impl Fault {
    pub fn read(body: &[u8]) -> Fault {
        let parsed =
            (body.len() <= MAX_PARSED_BYTES).then(|| serde_json::from_slice::<Value>(body).ok());
        let Some(json) = parsed.flatten().filter(Value::is_object) else {
            let text = std::str::from_utf8(body).unwrap_or_default().trim();
            let is_prose = !text.is_empty() && !text.starts_with(['<', '{']);
            return Fault {
                message: is_prose.then(|| excerpt(text, MAX_MESSAGE_BYTES)),
                is_overflow: tells_of_overflow(text),
                ..Fault::default()
            };
        };
        let places = ["/error", "/response/error", "/x_groq/error", "/choices/0/error"];
        let details =
            places.iter().find_map(|place| json.pointer(place).filter(|error| !error.is_null()));
        let details = details.unwrap_or(&json);
        let message =
            [details, &details["message"], &details["detail"]].into_iter().find_map(Value::as_str);
        let status = ["code", "http_status_code", "status"]
            .into_iter()
            .find_map(|name| StatusCode::from_u16(details[name].as_u64()?.try_into().ok()?).ok());
        let by_name =
            ["type", "code"].into_iter().find_map(|name| match details[name].as_str()? {
                "rate_limit_error" | "rate_limit_exceeded" => Some(StatusCode::TOO_MANY_REQUESTS),
                "invalid_request_error" | "context_length_exceeded" => {
                    Some(StatusCode::BAD_REQUEST)
                }
                _ => None,
            });
        Fault {
            message: message.map(|message| excerpt(message, MAX_MESSAGE_BYTES)),
            status: status.or(by_name),
            event: json["type"].as_str().map(|it| excerpt(it, 64)),
            is_json: true,
            is_overflow: [details["type"].as_str(), details["code"].as_str(), message]
                .into_iter()
                .flatten()
                .any(tells_of_overflow),
            has_error_object: json["error"].as_object().is_some_and(|error| !error.is_empty()),
        }
    }
}

fn tells_of_overflow(text: &str) -> bool {
    let text = excerpt(text, MAX_MESSAGE_BYTES).to_ascii_lowercase();
    OVERFLOW_WORDINGS.iter().any(|wording| text.contains(wording))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_and_status_are_found_in_every_shape() {
        let cases = [
            (r#"{"error":{"message":"busy","code":503}}"#, Some("busy"), Some(503)),
            (r#"{"error":{"message":"busy","http_status_code":422}}"#, Some("busy"), Some(422)),
            (r#"{"error":{"message":"busy","code":"overloaded"}}"#, Some("busy"), None),
            (r#"{"object":"error","message":"busy","code":400}"#, Some("busy"), Some(400)),
            (r#"{"error":"busy"}"#, Some("busy"), None),
            (r#"{"detail":"busy"}"#, Some("busy"), None),
            (r#"{"x_groq":{"error":"busy"}}"#, Some("busy"), None),
            ("busy\n", Some("busy"), None),
            ("<html>busy</html>", None, None),
        ];
        for (body, message, status) in cases {
            let fault = Fault::read(body.as_bytes());
            assert_eq!(
                (fault.message.as_deref(), fault.status.map(u16::from)),
                (message, status),
                "{body}"
            );
        }
    }
}
