//! Which headers cross the gateway.

use std::time::{Duration, SystemTime};

use http::header::{AUTHORIZATION, CONNECTION, COOKIE, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderName};

pub const X_API_KEY: HeaderName = HeaderName::from_static("x-api-key");
pub const ANTHROPIC_VERSION: HeaderName = HeaderName::from_static("anthropic-version");
pub const API_KEY: HeaderName = HeaderName::from_static("api-key");

pub static CREDENTIALS: [HeaderName; 5] =
    [AUTHORIZATION, X_API_KEY, API_KEY, COOKIE, PROXY_AUTHORIZATION];

/// The key that a client presented, in whichever header its SDK uses.
pub fn presented_key(headers: &HeaderMap) -> Option<&[u8]> {
    let plain = |name| {
        headers.get(name).map(|value| value.as_bytes().trim_ascii()).filter(|key| !key.is_empty())
    };
    bearer_token(headers).or_else(|| plain(X_API_KEY)).or_else(|| plain(API_KEY))
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) =
        headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("bearer ".len())?;
    Some(token.trim_ascii())
        .filter(|token| scheme.eq_ignore_ascii_case(b"bearer ") && !token.is_empty())
}

/// Why a header cannot be in `forward_headers`, if it cannot.
pub fn obstacle_to_forwarding(name: &HeaderName) -> Option<&'static str> {
    let is_the_gateways = matches!(
        name.as_str(),
        "host"
            | "expect"
            | "accept"
            | "accept-encoding"
            | "content-type"
            | "content-md5"
            | "content-digest"
    );
    if CREDENTIALS.contains(name) {
        Some("carries the client's credentials, which never reach an upstream")
    } else if is_the_gateways || stops_at_the_gateway(name.as_str(), &HeaderMap::new()) {
        Some("is about the connection or the body, or is Tacho's own, so it cannot be passed on")
    } else {
        None
    }
}

/// The headers of a client's request that an upstream may see: a short fixed list, and those in `forwarded`.
///
/// Only a short list of headers is forwarded. Any other may be a front proxy's token, name a person, or choose whom a
/// shared account bills.
pub fn for_upstream(client: &HeaderMap, forwarded: &[HeaderName], is_messages: bool) -> HeaderMap {
    let key = presented_key(client).unwrap_or_default();
    let holds_key = |value: &[u8]| {
        !key.is_empty() && value.len() >= key.len() && memchr::memmem::find(value, key).is_some()
    };
    let passes = |name: &HeaderName| match name.as_str() {
        "user-agent" | "traceparent" | "tracestate" => true,
        "anthropic-version" | "anthropic-beta" if is_messages => true,
        text => forwarded.contains(name) && !stops_at_the_gateway(text, client),
    };
    let mut kept = HeaderMap::with_capacity(client.len() + 4);
    for (name, value) in
        client.iter().filter(|(name, value)| passes(name) && !holds_key(value.as_bytes()))
    {
        kept.append(name, value.clone());
    }
    kept
}

/// The headers of an upstream's reply that a client may see.
///
/// Left out are those about the upstream's own site, and the state of the account that all
/// tenants share there. Anthropic's rate limits pass, since its clients pace themselves by them.
pub fn for_client(upstream: &HeaderMap) -> HeaderMap {
    let passes = |name: &str| match name {
        "server"
        | "date"
        | "set-cookie"
        | "alt-svc"
        | "strict-transport-security"
        | "location"
        | "etag"
        | "www-authenticate"
        | "vary"
        | "content-md5"
        | "content-digest" => false,
        "openai-processing-ms" | "openai-version" | "openai-model" => true,
        _ if name.starts_with("anthropic-") => name.starts_with("anthropic-ratelimit-"),
        _ => {
            !name.starts_with("access-control-")
                && !name.starts_with("x-ratelimit-")
                && !name.starts_with("openai-")
                && !stops_at_the_gateway(name, upstream)
        }
    };
    let mut kept = HeaderMap::with_capacity(upstream.len() + 6);
    for (name, value) in upstream.iter().filter(|(name, _)| passes(name.as_str())) {
        kept.append(name, value.clone());
    }
    kept
}

/// How long an upstream asks to be left alone, read as OpenAI's SDKs read it. A day is the most.
pub fn retry_after(reply: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(reply.get(name)?.to_str().ok()?.trim());
    let number = |name, per_second: f64| {
        let seconds =
            text(name)?.parse::<f64>().ok().filter(|seconds| *seconds >= 0.0)? / per_second;
        Some(Duration::from_secs_f64(seconds.min(86_400.0)))
    };
    let date = || {
        let wait = httpdate::parse_http_date(text("retry-after")?).ok()?.duration_since(now);
        Some(wait.unwrap_or_default().min(Duration::from_secs(86_400)))
    };
    number("retry-after-ms", 1_000.0).or_else(|| number("retry-after", 1.0)).or_else(date)
}

fn stops_at_the_gateway(name: &str, all: &HeaderMap) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authenticate"
            | "te"
            | "trailer"
            | "upgrade"
            | "transfer-encoding"
            | "content-length"
            | "content-encoding"
    ) || name.starts_with("x-tacho-")
        || listed(all, CONNECTION).any(|option| option.eq_ignore_ascii_case(name.as_bytes()))
}

/// The items of a header that holds a list.
fn listed(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}
