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
    "main.js",
    "forms/billing.js",
    "forms/dialog.js",
    "forms/edits.js",
    "forms/end-users.js",
    "forms/fields.js",
    "forms/keys.js",
    "forms/limits.js",
    "forms/operating.js",
    "forms/tenants.js",
    "lib/api.js",
    "lib/caller.js",
    "lib/chat.js",
    "lib/dom.js",
    "lib/format.js",
    "lib/numbers.js",
    "lib/operations.js",
    "lib/period.js",
    "lib/phases.js",
    "lib/places.js",
    "lib/reports.js",
    "lib/resources.js",
    "lib/route.js",
    "lib/zones.js",
    "pages/account.js",
    "pages/adjustments.js",
    "pages/audit.js",
    "pages/benchmarks.js",
    "pages/cache-misses.js",
    "pages/capacity.js",
    "pages/end-users.js",
    "pages/engine-costs.js",
    "pages/engines.js",
    "pages/index.js",
    "pages/keys.js",
    "pages/overview.js",
    "pages/playground.js",
    "pages/prices.js",
    "pages/refusals.js",
    "pages/request.js",
    "pages/requests.js",
    "pages/running.js",
    "pages/sign-in.js",
    "pages/stalls.js",
    "pages/start.js",
    "pages/statements.js",
    "pages/system.js",
    "pages/tenants.js",
    "pages/usage.js",
    "pages/warnings.js",
    "style/base.css",
    "style/charts.css",
    "style/controls.css",
    "style/dialogs.css",
    "style/figures.css",
    "style/layout.css",
    "style/tables.css",
    "ui/amounts.js",
    "ui/changes.js",
    "ui/charts.js",
    "ui/download.js",
    "ui/filters.js",
    "ui/groupings.js",
    "ui/health.js",
    "ui/keys.js",
    "ui/limits.js",
    "ui/links.js",
    "ui/pager.js",
    "ui/parts.js",
    "ui/receipts.js",
    "ui/sidebar.js",
    "ui/snippets.js",
    "ui/spending.js",
    "ui/suggestions.js",
    "ui/table.js",
    "ui/telemetry.js",
    "ui/timeline.js",
    "ui/toast.js",
    "ui/waits.js",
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

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn every_script_and_style_sheet_is_served() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/admin/dashboard");
        for folder in ["forms", "lib", "pages", "style", "ui"] {
            for entry in std::fs::read_dir(root.join(folder)).unwrap() {
                let path = format!("/dashboard/{folder}/{}", entry.unwrap().file_name().display());
                assert!(file(&Method::GET, &path).is_some(), "{path}");
            }
        }
    }
}
