//! The responses that the gateway writes itself, and its own headers.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use serde::Serialize;
use tacho_core::api::endpoint::{Protocol, Route};
use tacho_core::api::error::{ApiError, Code, excerpt};
use tacho_core::api::headers::ANTHROPIC_VERSION;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::Receipt;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-tacho-request-id");
const TTFT_MS: HeaderName = HeaderName::from_static("x-tacho-ttft-ms");
const ITL_MS: HeaderName = HeaderName::from_static("x-tacho-itl-ms");
const TOKENS_PER_SECOND: HeaderName = HeaderName::from_static("x-tacho-tokens-per-second");
const METHOD: HeaderName = HeaderName::from_static("x-tacho-method");
pub const MAX_TOKENS: HeaderName = HeaderName::from_static("x-tacho-max-tokens");
pub const IGNORED: HeaderName = HeaderName::from_static("x-tacho-ignored");
pub const SERVED_MODEL: HeaderName = HeaderName::from_static("x-tacho-served-model");
pub const COUNT: HeaderName = HeaderName::from_static("x-tacho-count");
const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");
const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

/// The headers that a page's script may read, when CORS is on.
pub fn exposed_headers() -> Vec<HeaderName> {
    let own = [
        REQUEST_ID,
        TTFT_MS,
        ITL_MS,
        TOKENS_PER_SECOND,
        METHOD,
        MAX_TOKENS,
        IGNORED,
        SERVED_MODEL,
        COUNT,
        SHOULD_RETRY,
        RETRY_AFTER,
        RETRY_AFTER_MS,
    ];
    own.into_iter().chain(crate::limits::rate_header_names()).collect()
}

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// How a 404 begins, by which the commands know that they have not reached the admin API.
pub const NO_SUCH_ROUTE: &str = "There is no route";

pub fn json(status: StatusCode, value: &impl Serialize) -> http::Response<Bytes> {
    json_bytes(status, serde_json::to_vec(value).expect("replies are plain data"))
}

pub fn json_bytes(status: StatusCode, json: impl Into<Bytes>) -> http::Response<Bytes> {
    let mut response = http::Response::new(json.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response
}

/// The protocol in which a caller is answered. Off the routes, Anthropic's clients are known by a header.
pub fn protocol_of(head: &http::request::Parts) -> Protocol {
    let elsewhere = || {
        if head.headers.contains_key(ANTHROPIC_VERSION) {
            Protocol::Messages
        } else {
            Protocol::Chat
        }
    };
    Route::from_path(head.uri.path()).map_or_else(elsewhere, Route::protocol)
}

/// The response to a request that is refused, in the form that its client reads.
pub fn error_for(head: &http::request::Parts, error: &ApiError, id: &str) -> http::Response<Bytes> {
    let response = error_in(protocol_of(head), error, id);
    let is_ollama = head.uri.path().trim_start_matches("/v1").starts_with("/api/");
    if is_ollama { response.map(|_| error.to_ollama_json().into()) } else { response }
}

/// `id` is empty for a request that has none.
pub fn error_in(protocol: Protocol, error: &ApiError, id: &str) -> http::Response<Bytes> {
    let response = self::error(error);
    if protocol == Protocol::Messages {
        response.map(|_| error.to_anthropic_json(id).into())
    } else {
        response
    }
}

pub fn error(error: &ApiError) -> http::Response<Bytes> {
    let mut response = json_bytes(error.status, error.to_json());
    if let Some(wait) = error.retry_after {
        let ms = u64::try_from(wait.as_millis()).unwrap_or(u64::MAX);
        response
            .headers_mut()
            .extend([(RETRY_AFTER, ms.div_ceil(1000).into()), (RETRY_AFTER_MS, ms.into())]);
    }
    let (name, value) = match error.code {
        // The SDKs retry these statuses, and another try would end the same way.
        Code::InvalidTokenCount
        | Code::StoppedByOperator
        | Code::OutputOverCap
        | Code::UpstreamAccountError
        | Code::InsufficientQuota => (SHOULD_RETRY, "false"),
        Code::Overloaded | Code::LedgerUnavailable | Code::ShuttingDown => (RETRY_AFTER, "1"),
        Code::InvalidApiKey | Code::InvalidAdminToken => (WWW_AUTHENTICATE, "Bearer"),
        _ => return response,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

pub fn no_such_route(method: &Method, path: &str) -> ApiError {
    let hint = match path.strip_prefix("/v1").unwrap_or(path).split('/').nth(1) {
        Some("v1") => " For this client, the base URL must not end in /v1.",
        Some("realtime" | "live") => " Tacho does not serve the Realtime API.",
        Some("batches" | "files" | "uploads") => {
            " Tacho does not serve batches, or the files that they use."
        }
        _ if path.contains("/messages/batches") => " Tacho does not serve batches.",
        _ => "",
    };
    let method = excerpt(method.as_str(), 16);
    let path = excerpt(path, 256);
    ApiError::new(Code::NotFound, format!("{NO_SUCH_ROUTE} {method} {path}.{hint}"))
}

pub fn add_request_id(headers: &mut HeaderMap, id: RequestId, protocol: Protocol) {
    set(headers, REQUEST_ID, id.as_str());
    if protocol == Protocol::Messages && !headers.contains_key(ANTHROPIC_REQUEST_ID) {
        set(headers, ANTHROPIC_REQUEST_ID, id.as_str());
    }
}

/// Adds a blocking reply's measurements, each only if it is known.
pub fn add_measurements(headers: &mut HeaderMap, receipt: &Receipt) {
    let figures = [
        (TTFT_MS, receipt.latency.ttft_ms),
        (ITL_MS, receipt.latency.itl_ms.mean),
        (TOKENS_PER_SECOND, receipt.speed.tokens_per_second),
    ];
    for (name, figure) in figures {
        if let Some(figure) = figure.and_then(serde_json::Number::from_f64) {
            set(headers, name, &figure.to_string());
        }
    }
    if let Some(method) = receipt.speed.method {
        headers.insert(METHOD, HeaderValue::from_static(method.into()));
    }
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        headers.insert(name, value);
    }
}
