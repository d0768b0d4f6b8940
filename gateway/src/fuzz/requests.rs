//! A request is refused, or reaches the engine as valid JSON with nothing changed but what was meant to be.

use bytes::Bytes;
use serde::de::IgnoredAny;
use tacho_core::api::dialect::{self, Dialect};
use tacho_core::api::endpoint::{Protocol, Route};
use tacho_core::api::error::Code;
use tacho_core::api::request::Request;
use tacho_core::api::rewrite::{CapInputs, Rewrite, RewriteOptions, RewriteTarget};
use tacho_core::api::translate::{self, Destination};
use tacho_core::wire::json::Value;

use super::Choices;

const DEPTH: u32 = 32;
const MODEL: &str = "another \"name\"";
const CAP: u64 = 50;

/// The fields that a plan may touch, beside the foreign reasoning that some dialects leave out of a conversation.
const OURS: [&str; 11] = [
    "cache_salt",
    "thinking",
    "model",
    "stream",
    "stream_options",
    "timings_per_token",
    "store",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n_predict",
];

pub(super) fn inspection(input: &[u8]) {
    let (mut choices, body) = Choices::take(input);
    // The seeds meet the first seven, which have the most fields. The rest are left to mutations.
    let route = choices.one_of(&Route::ALL[..7]);
    let opaque: Vec<_> =
        Route::ALL.iter().copied().filter(|route| route.has_opaque_reply()).collect();
    let route =
        if route == Route::CountTokens && choices.flag() { choices.one_of(&opaque) } else { route };
    match Request::inspect(route, Bytes::copy_from_slice(body), DEPTH) {
        Ok(request) if request.model.is_empty() && route == Route::Tokenize => {}
        Ok(request) => {
            assert!(is_json(body), "it took what is not JSON");
            request.message_boundaries.prefix_hashes(
                body,
                &["tenant", "model"],
                request.estimated_input_tokens,
            );
            check_plan(&request, false, choices.one_of(&dialect::ALL), choices);
        }
        Err(error)
            if error.code == Code::InvalidJson && body.trim_ascii_start().starts_with(b"{") =>
        {
            assert!(!is_json(body), "it refused JSON: {}", error.message);
        }
        Err(_) => {}
    }
}

pub(super) fn translation(input: &[u8]) {
    let (mut choices, body) = Choices::take(input);
    let from =
        choices.one_of(&[Route::Chat, Route::Messages, Route::Responses, Route::CountTokens]);
    let Ok(request) = Request::inspect(from, Bytes::copy_from_slice(body), DEPTH) else { return };
    let dialect = choices.one_of(&dialect::ALL);
    let route = from.upstream_route(choices.one_of(&[dialect.protocols, &[Protocol::Responses]]));
    if route == from {
        return;
    }
    let to = Destination::new(route, dialect, 999, DEPTH);
    match translate::request(&request, to) {
        Ok(translated) => {
            assert_eq!(translated.request.model, request.model);
            // A request to count goes where `stream` means nothing.
            assert!(translated.request.stream == request.stream || !from.generates());
            check_plan(&translated.request, true, dialect, choices);
        }
        Err(error) => assert_ne!(error.code, Code::InvalidJson, "{}", error.message),
    }
}

pub(super) fn check_plan(
    request: &Request,
    is_translated: bool,
    dialect: &Dialect,
    mut choices: Choices,
) {
    let [stream_blocking, include_usage, running_counts, forbid_storing, has_budget] =
        [(); 5].map(|()| !choices.flag());
    let rewrite_options =
        RewriteOptions { stream_blocking, include_usage, running_counts, forbid_storing };
    let cap = CapInputs { held: has_budget.then_some(CAP), is_translated, ..CapInputs::default() };
    let target = RewriteTarget {
        cap,
        cache_owner: Some("tenant"),
        ..RewriteTarget::new(MODEL, dialect, rewrite_options)
    };
    let Ok(rewrite) = Rewrite::new(request, &target) else { return };
    let body = rewrite.body.concat();
    assert!(is_json(&body), "{}", String::from_utf8_lossy(&body));
    let sent = Request::inspect(request.route, body.into(), DEPTH * 2)
        .expect("what is sent would be taken");
    assert_eq!(sent.model, MODEL);
    if has_budget && request.route.generates() {
        let default =
            dialect.default_completions_cap.filter(|_| request.route == Route::Completions);
        assert!(sent.cap().or(default).is_some_and(|cap| cap <= CAP), "it got round the cap");
    }
    let is_ours = |name: &[u8]| {
        OURS.iter().any(|ours| ours.as_bytes() == name)
            || (dialect.signs_thinking && matches!(name, b"messages" | b"input"))
    };
    let others = |body| {
        Value::object_in(body)
            .expect("it is an object")
            .members()
            .filter(|(name, _)| !is_ours(name))
    };
    assert!(others(&request.body).eq(others(&sent.body)), "a member of the client's was changed");
}

pub(super) fn is_json(bytes: &[u8]) -> bool {
    // serde_json would decode a name, and refuse half a surrogate pair there. Skipping, it does not.
    std::str::from_utf8(bytes).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}
