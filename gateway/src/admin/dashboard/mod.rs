//! The dashboard's files. They hold no data, so they need no token: the page asks the admin API.

use axum::response::{IntoResponse, Response};
use http::Method;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

/// Nothing inline and nothing from elsewhere, so that a name can never become code.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!($name))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style.css",
    "account.js",
    "api.js",
    "budgets.js",
    "charts.js",
    "cluster.js",
    "dialog.js",
    "dom.js",
    "end-users.js",
    "engines.js",
    "format.js",
    "keys.js",
    "main.js",
    "overview.js",
    "parts.js",
    "receipt.js",
    "requests.js",
    "route.js",
    "sign-in.js",
    "telemetry.js",
    "tenants.js",
    "timeline.js",
];

pub(super) fn file(method: &Method, path: &str) -> Option<Response> {
    let asked = if path == "/" { "index.html" } else { path.strip_prefix("/dashboard/")? };
    let is_read = method == Method::GET || method == Method::HEAD;
    let &(name, text) = FILES.iter().find(|(name, _)| is_read && *name == asked)?;
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
    ];
    Some((headers, text).into_response())
}
