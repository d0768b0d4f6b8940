//! Every route of the admin listener that needs a token or a session.
//!
//! The second argument is the OpenAPI `operationId`. Generated clients name their methods by it, so it never changes.
//! The third says who may use the route.

use super::access::Access::{Everyone, Members, Operators, TenantAdmins};
use super::access::Subject::{
    AdjustmentInPath, AnyRequestInPath, EndUserInPath, KeyInBody, KeyInPath, KeysInQuery,
    ReceiptInPath, RunningRequestInPath, TenantInPath, TenantList, UsageInQuery,
};
use super::openapi::Api;
use super::{
    activity, adjustments, apply, benchmarks, catalog, cluster, end_users, explain, keys, me,
    metrics, models, performance, playground, requests, sign_in, statements, tenants, upstreams,
    usage,
};

#[rustfmt::skip]
pub(super) fn all() -> Api {
    Api::default()
        .route("POST /admin/v1/tenants", "tenants_create", Operators, tenants::create, "Create a tenant")
        .route("GET /admin/v1/tenants", "tenants_list", TenantAdmins(TenantList), tenants::list, "List tenants, in order of name")
        .route("GET /admin/v1/tenants/{name}", "tenants_read", TenantAdmins(TenantInPath), tenants::read, "Read a tenant")
        .route("PATCH /admin/v1/tenants/{name}", "tenants_update", Operators, tenants::update, "Change a tenant")
        .route("DELETE /admin/v1/tenants/{name}", "tenants_delete", Operators, tenants::delete, "Delete a tenant and revoke its keys")
        .route("GET /admin/v1/tenants/{name}/quota", "tenants_quota", TenantAdmins(TenantInPath), tenants::quota, "What a tenant has spent and holds")
        .route("GET /admin/v1/tenants/{name}/status", "tenants_status", TenantAdmins(TenantInPath), tenants::status, "A tenant's quota, its month, and whether it is being refused")
        .route("GET /admin/v1/tenants/{name}/end-users", "people_list", TenantAdmins(TenantInPath), end_users::list, "List a tenant's end users with what each has spent, in order of id")
        .route("GET /admin/v1/tenants/{name}/end-users/{id}", "people_read", Members(EndUserInPath), end_users::read, "Read an end user")
        .route("PUT /admin/v1/tenants/{name}/end-users/{id}", "people_set", TenantAdmins(EndUserInPath), end_users::set, "Give an end user limits of their own, or disable them")
        .route("DELETE /admin/v1/tenants/{name}/end-users/{id}", "people_erase", TenantAdmins(EndUserInPath), end_users::erase, "Erase an end user's name, and keep the totals")
        .route("GET /admin/v1/tenants/{name}/end-users/{id}/quota", "people_quota", Members(EndUserInPath), end_users::quota, "What an end user has spent and holds")
        .route("GET /admin/v1/tenants/{name}/end-users/{id}/status", "people_status", Members(EndUserInPath), end_users::status, "An end user's quota, and whether they are being refused")
        .route("POST /admin/v1/apply", "tenants_apply", Operators, apply::apply, "Bring tenants, keys and end users in line with a manifest")
        .route("POST /admin/v1/keys", "keys_create", Members(KeyInBody), keys::create, "Create or adopt a key")
        .route("GET /admin/v1/keys", "keys_list", Members(KeysInQuery), keys::list, "List keys, oldest first unless `order` says otherwise")
        .route("GET /admin/v1/keys/{id}", "keys_read", Members(KeyInPath), keys::read, "Read a key")
        .route("PATCH /admin/v1/keys/{id}", "keys_update", TenantAdmins(KeyInPath), keys::update, "Change a key")
        .route("DELETE /admin/v1/keys/{id}", "keys_revoke", Members(KeyInPath), keys::revoke, "Revoke a key, which stays in the list")
        .route("POST /admin/v1/keys/{id}/rotate", "keys_rotate", Members(KeyInPath), keys::rotate, "Give a key a new secret")
        .route("GET /admin/v1/keys/{id}/quota", "keys_quota", Members(KeyInPath), keys::quota, "What a key has spent and holds")
        .route("GET /admin/v1/keys/{id}/models", "keys_models", Members(KeyInPath), models::of_key, "The models that a key may use")
        .route("POST /admin/v1/keys/{id}/chat", "keys_chat", Members(KeyInPath), playground::chat, "Stream a chat that is charged to a key")
        .route("GET /admin/v1/models", "upstreams_models", Members(TenantList), models::list, "List models, and whether each is in service")
        .route("GET /admin/v1/requests", "requests_list", Members(UsageInQuery), requests::list, "List receipts, newest first")
        .route("GET /admin/v1/requests/{id}", "requests_read", Members(ReceiptInPath), requests::read, "Read a receipt")
        .route("GET /admin/v1/requests/{id}/explanation", "requests_explain", Members(AnyRequestInPath), explain::request::explanation, "Where a request's time and money went, in sentences")
        .route("GET /admin/v1/feed", "requests_feed", Members(UsageInQuery), requests::feed, "Follow receipts as requests end")
        .route("GET /admin/v1/usage", "usage_report", Members(UsageInQuery), usage::report, "Totals by group")
        .route("POST /admin/v1/adjustments", "adjustments_create", Operators, adjustments::create, "Correct tokens or cost")
        .route("GET /admin/v1/adjustments", "adjustments_list", TenantAdmins(UsageInQuery), adjustments::list, "List adjustments, newest first")
        .route("GET /admin/v1/adjustments/{id}", "adjustments_read", TenantAdmins(AdjustmentInPath), adjustments::read, "Read an adjustment")
        .route("POST /admin/v1/statements", "statements_create", Operators, statements::create, "Close a month")
        .route("GET /admin/v1/statements", "statements_list", Operators, statements::list, "List statements, latest month first")
        .route("GET /admin/v1/statements/{id}", "statements_read", Operators, statements::read, "Read a statement, by its id or its month")
        .route("GET /admin/v1/catalog", "catalog_read", Operators, catalog::read, "The catalogue, and every model's price")
        .route("POST /admin/v1/catalog/update", "catalog_update", Operators, catalog::update, "Read the catalogue's source again")
        .route("GET /admin/v1/active", "activity_active", TenantAdmins(UsageInQuery), activity::active, "List running requests, oldest first")
        .route("DELETE /admin/v1/active/{id}", "activity_stop", TenantAdmins(RunningRequestInPath), activity::stop, "Stop a running request")
        .route("GET /admin/v1/upstreams", "upstreams_list", Operators, upstreams::list, "List upstreams with their health and load, in order of name")
        .route("GET /admin/v1/upstreams/{name}", "upstreams_read", Operators, upstreams::read, "Read an upstream")
        .route("POST /admin/v1/upstreams/{name}/drain", "upstreams_drain", Operators, upstreams::drain, "Send an upstream no new requests")
        .route("POST /admin/v1/upstreams/{name}/resume", "upstreams_resume", Operators, upstreams::resume, "End an upstream's drain")
        .route("GET /admin/v1/envelope", "performance_envelope", Operators, performance::envelope, "How each model has performed on each upstream")
        .route("GET /admin/v1/traffic", "performance_traffic", TenantAdmins(UsageInQuery), performance::traffic, "Requests, errors and latencies over time")
        .route("GET /admin/v1/cache-misses", "performance_cache_misses", Members(UsageInQuery), explain::cache_misses::report, "The causes of cache misses, ranked by what they lost")
        .route("GET /admin/v1/stalls", "performance_stalls", Members(UsageInQuery), explain::stalls::report, "The streams that stood still longest, and the prompts that held up the most")
        .route("GET /admin/v1/costs", "performance_costs", Operators, explain::costs::report, "Each upstream's hourly cost, shared by measured time")
        .route("GET /admin/v1/capacity", "performance_capacity", Operators, explain::capacity::report, "Goodput at each concurrency, and the concurrency to set")
        .route("POST /admin/v1/benchmarks", "benchmarks_run", Operators, benchmarks::run, "Measure one request, and store the result")
        .route("GET /admin/v1/benchmarks", "benchmarks_list", Operators, benchmarks::list, "List benchmarks, newest first")
        .route("GET /admin/v1/cluster", "cluster_read", Operators, cluster::read, "The replicas, and whether the two stores can be reached")
        .route("POST /admin/v1/reload", "upstreams_reload", Operators, upstreams::reload, "Read the configuration and the certificates again")
        .route("GET /admin/v1/refusals", "activity_refusals", TenantAdmins(UsageInQuery), activity::refusals, "List the latest refusals, newest first")
        .route("GET /admin/v1/warnings", "activity_warnings", TenantAdmins(UsageInQuery), activity::warnings, "List warnings of budgets, newest first")
        .route("GET /admin/v1/audit", "activity_audit", Operators, activity::audit, "List changes, newest first")
        .route("GET /admin/v1/me", "session_read", Everyone, me::read, "Who is calling, and in which roles")
        .route("POST /admin/v1/sign-out", "session_end", Everyone, sign_in::sign_out, "End the caller's session")
        .route("GET /metrics", "metrics_exposition", Operators, metrics::exposition, "Prometheus metrics")
        .route("GET /metrics/cache", "metrics_cache", Operators, metrics::cache, "Cache hits and the latest latencies")
}
