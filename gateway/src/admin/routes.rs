//! Every route of the admin listener that needs a token.
//!
//! The second argument is the OpenAPI `operationId`. Generated clients name their methods by it, so it never changes.

use super::openapi::Api;
use super::{
    activity, adjustments, benchmarks, catalog, cluster, keys, metrics, performance, requests,
    statements, tenants, upstreams, usage,
};

#[rustfmt::skip]
pub(super) fn all() -> Api {
    Api::default()
        .route("POST /admin/v1/tenants", "tenants_create", tenants::create, "Create a tenant")
        .route("GET /admin/v1/tenants", "tenants_list", tenants::list, "List tenants, in order of name")
        .route("GET /admin/v1/tenants/{name}", "tenants_read", tenants::read, "Read a tenant")
        .route("PATCH /admin/v1/tenants/{name}", "tenants_update", tenants::update, "Change a tenant")
        .route("DELETE /admin/v1/tenants/{name}", "tenants_delete", tenants::delete, "Delete a tenant and revoke its keys")
        .route("GET /admin/v1/tenants/{name}/quota", "tenants_quota", tenants::quota, "What a tenant has spent and holds")
        .route("POST /admin/v1/keys", "keys_create", keys::create, "Create or adopt a key")
        .route("GET /admin/v1/keys", "keys_list", keys::list, "List keys, oldest first")
        .route("GET /admin/v1/keys/{id}", "keys_read", keys::read, "Read a key")
        .route("PATCH /admin/v1/keys/{id}", "keys_update", keys::update, "Change a key")
        .route("DELETE /admin/v1/keys/{id}", "keys_revoke", keys::revoke, "Revoke a key, which stays in the list")
        .route("POST /admin/v1/keys/{id}/rotate", "keys_rotate", keys::rotate, "Give a key a new secret")
        .route("GET /admin/v1/keys/{id}/quota", "keys_quota", keys::quota, "What a key has spent and holds")
        .route("GET /admin/v1/requests", "requests_list", requests::list, "List receipts, newest first")
        .route("GET /admin/v1/requests/{id}", "requests_read", requests::read, "Read a receipt")
        .route("GET /admin/v1/feed", "requests_feed", requests::feed, "Follow receipts as requests end")
        .route("GET /admin/v1/usage", "usage_report", usage::report, "Totals by group")
        .route("POST /admin/v1/adjustments", "adjustments_create", adjustments::create, "Correct tokens or cost")
        .route("GET /admin/v1/adjustments", "adjustments_list", adjustments::list, "List adjustments, newest first")
        .route("GET /admin/v1/adjustments/{id}", "adjustments_read", adjustments::read, "Read an adjustment")
        .route("POST /admin/v1/statements", "statements_create", statements::create, "Close a month")
        .route("GET /admin/v1/statements", "statements_list", statements::list, "List statements, latest month first")
        .route("GET /admin/v1/statements/{id}", "statements_read", statements::read, "Read a statement, by its id or its month")
        .route("GET /admin/v1/catalog", "catalog_read", catalog::read, "The catalogue, and every model's price")
        .route("POST /admin/v1/catalog/update", "catalog_update", catalog::update, "Read the catalogue's source again")
        .route("GET /admin/v1/active", "activity_active", activity::active, "List running requests, oldest first")
        .route("DELETE /admin/v1/active/{id}", "activity_stop", activity::stop, "Stop a running request")
        .route("GET /admin/v1/upstreams", "upstreams_list", upstreams::list, "List upstreams with their health and load, in order of name")
        .route("GET /admin/v1/upstreams/{name}", "upstreams_read", upstreams::read, "Read an upstream")
        .route("POST /admin/v1/upstreams/{name}/drain", "upstreams_drain", upstreams::drain, "Send an upstream no new requests")
        .route("POST /admin/v1/upstreams/{name}/resume", "upstreams_resume", upstreams::resume, "End an upstream's drain")
        .route("GET /admin/v1/envelope", "performance_envelope", performance::envelope, "How each model has performed on each upstream")
        .route("GET /admin/v1/traffic", "performance_traffic", performance::traffic, "Requests, errors and latencies over time")
        .route("POST /admin/v1/benchmarks", "benchmarks_run", benchmarks::run, "Measure one request, and store the result")
        .route("GET /admin/v1/benchmarks", "benchmarks_list", benchmarks::list, "List benchmarks, newest first")
        .route("GET /admin/v1/cluster", "cluster_read", cluster::read, "The replicas, and whether the two stores can be reached")
        .route("POST /admin/v1/reload", "upstreams_reload", upstreams::reload, "Read the configuration and the certificates again")
        .route("GET /admin/v1/refusals", "activity_refusals", activity::refusals, "List the latest refusals, newest first")
        .route("GET /admin/v1/warnings", "activity_warnings", activity::warnings, "List warnings of budgets, newest first")
        .route("GET /admin/v1/audit", "activity_audit", activity::audit, "List changes, newest first")
        .route("GET /metrics", "metrics_exposition", metrics::exposition, "Prometheus metrics")
        .route("GET /metrics/cache", "metrics_cache", metrics::cache, "Cache hits and the latest latencies")
}
