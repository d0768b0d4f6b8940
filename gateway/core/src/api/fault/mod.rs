//! Reads an upstream's account of a failure, which comes in as many shapes as there are engines,
//! and decides whose fault it is.

mod cause;

use http::StatusCode;
use serde_json::Value;

pub use self::cause::Cause;
use super::dialect::Dialect;
use super::error::excerpt;

const MAX_MESSAGE_BYTES: usize = 1_000;

/// A larger account is not worth building a tree for.
const MAX_PARSED_BYTES: usize = 1 << 20;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Fault {
    pub cause: Cause,
    pub message: Option<String>,
    /// The reply's status or, where that was 200, the one that the body names.
    pub status: Option<StatusCode>,
    /// The request field that the upstream blames.
    pub param: Option<String>,
    pub is_json: bool,
    /// Whether it is `{"error": {…}}`, which OpenAI's SDKs raise as it stands.
    pub has_error_object: bool,
    /// The event's own `type`, which Messages and Responses give an error.
    pub event: Option<String>,
    /// The error's `type` and `code`, in lower case.
    names: Vec<String>,
    /// The message, with what a router quotes of its provider's, in lower case.
    text: String,
}

impl Fault {
    /// `status` is that of the reply.
    pub fn read(body: &[u8], status: StatusCode, dialect: &Dialect) -> Fault {
        let parsed =
            (body.len() <= MAX_PARSED_BYTES).then(|| serde_json::from_slice::<Value>(body).ok());
        let mut fault = match parsed.flatten() {
            Some(json @ Value::Object(_)) => Fault::in_json(&json),
            // Gemini wraps its error in a list.
            Some(Value::Array(list)) if list.first().is_some_and(Value::is_object) => {
                Fault { has_error_object: false, ..Fault::in_json(&list[0]) }
            }
            _ => Fault::in_prose(std::str::from_utf8(body).unwrap_or_default().trim()),
        };
        if !status.is_success() {
            fault.status = Some(status);
        }
        fault.cause = cause::classify(&fault, dialect);
        fault
    }

    /// Whether an overflow leaves it open that the prompt would fit without the output cap.
    pub fn may_count_the_cap(&self) -> bool {
        !cause::is_about_the_prompt_alone(self)
    }

    /// Whether its `type` or its `code` is this.
    pub fn is_named(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    /// Whether its message or its `param` has any of these words, which are in lower case.
    pub fn mentions(&self, words: &[&str]) -> bool {
        let param = self.param.as_deref().unwrap_or_default();
        words.iter().any(|word| self.text.contains(word) || param.contains(word))
    }

    /// Whether a word of its message, or its `param`, begins so. "upstream" does not name a stream.
    pub fn has_word_starting_with(&self, start: &str) -> bool {
        let texts = [&*self.text, self.param.as_deref().unwrap_or_default()];
        let mut words = texts.into_iter().flat_map(|text| text.split(|c: char| !c.is_alphabetic()));
        words.any(|word| word.starts_with(start))
    }

    /// The whole numbers in its message. One that is part of a name, such as a model's date, is left out.
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        let words = self.text.split(|c: char| !c.is_alphanumeric() && !"-_,".contains(c));
        words.filter_map(|word| word.replace(',', "").parse().ok())
    }

    pub fn number_after(&self, words: &str) -> Option<u64> {
        let rest = self.text.split_once(words)?.1;
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    fn in_prose(text: &str) -> Fault {
        let is_prose = !text.is_empty() && !text.starts_with(['<', '{']);
        let message = is_prose.then(|| excerpt(text, MAX_MESSAGE_BYTES));
        Fault {
            text: before_any_url(message.as_deref().unwrap_or_default()).to_lowercase(),
            message,
            ..Fault::default()
        }
    }

    fn in_json(json: &Value) -> Fault {
        let places = ["/error", "/response/error", "/x_groq/error", "/choices/0/error"];
        let details =
            places.iter().find_map(|place| json.pointer(place).filter(|error| !error.is_null()));
        let details = details.unwrap_or(json);
        let message = message_in(details).or_else(|| interruption_in(json));
        let message = message.map(|message| excerpt(&message, MAX_MESSAGE_BYTES));
        let quoted = excerpt(details["metadata"]["raw"].as_str().unwrap_or(""), MAX_MESSAGE_BYTES);
        let names = [&details["type"], &details["code"], &json["code"]];
        let names = names
            .into_iter()
            .filter_map(Value::as_str)
            .map(|name| excerpt(name, 64).to_lowercase())
            .collect::<Vec<_>>();
        let number = |name| StatusCode::from_u16(details[name].as_u64()?.try_into().ok()?).ok();
        let status = ["code", "http_status_code", "status"].into_iter().find_map(number);
        Fault {
            cause: Cause::default(),
            text: [message.as_deref().unwrap_or_default(), &quoted]
                .map(before_any_url)
                .join(" ")
                .to_lowercase(),
            message,
            status: status.or_else(|| names.iter().find_map(|name| status_named(name))),
            param: details["param"].as_str().map(|param| excerpt(param, 64)),
            is_json: true,
            has_error_object: json["error"].as_object().is_some_and(|error| !error.is_empty()),
            event: json["type"].as_str().map(|event| excerpt(event, 64)),
            names,
        }
    }
}

/// An engine that fails to fetch an image quotes its URL, and the client's words must not pass for the engine's.
fn before_any_url(message: &str) -> &str {
    message.split_once("://").map_or(message, |(before, _)| before)
}

fn message_in(details: &Value) -> Option<String> {
    let text =
        [details, &details["message"], &details["detail"]].into_iter().find_map(Value::as_str);
    // Pydantic's list of problems, as FastAPI and Mistral send it. Their `input` would quote the request.
    let problems = || {
        let list = [&details["detail"], &details["message"]["detail"]];
        let list = list.into_iter().find_map(Value::as_array)?;
        let describe = |problem: &Value| format!("{}: {}", problem["loc"], problem["msg"]);
        Some(list.iter().take(8).map(describe).collect::<Vec<_>>().join("; "))
    };
    text.map(str::to_owned).or_else(problems)
}

/// A chunk or a reply whose only account of the failure is its finish reason.
fn interruption_in(json: &Value) -> Option<String> {
    let reason =
        json["choices"].as_array()?.iter().find_map(|choice| choice["finish_reason"].as_str())?;
    Some(format!("the reply ended early, with the finish reason '{reason}'"))
}

/// The status that an error's `type` or `code` stands for, when it comes inside a stream.
fn status_named(name: &str) -> Option<StatusCode> {
    Some(match name {
        "rate_limit_error" | "rate_limit_exceeded" => StatusCode::TOO_MANY_REQUESTS,
        "authentication_error" => StatusCode::UNAUTHORIZED,
        "permission_error" => StatusCode::FORBIDDEN,
        "not_found_error" => StatusCode::NOT_FOUND,
        "context_length_exceeded" | "failed_to_download_image" => StatusCode::BAD_REQUEST,
        _ if name.starts_with("invalid_") || name.starts_with("image_") => StatusCode::BAD_REQUEST,
        _ if name.ends_with("_policy") || name.ends_with("_policy_violation") => {
            StatusCode::BAD_REQUEST
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests;
