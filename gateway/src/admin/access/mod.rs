//! Who may do what on the admin listener. Every request passes [`guard`], and no handler checks rights itself.

mod principal;
mod rules;

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::Method;
use tacho_store::AdminTokens;

pub(super) use self::principal::{CSRF_HEADER, Principal};
pub(super) use self::rules::{Access, Subject, VisibleTenants};
use super::error::AdminError;
use crate::app::Gateway;

pub(super) struct Policy {
    pub gateway: Arc<Gateway>,
    pub tokens: AdminTokens,
    /// By a route's method and path, as `routes` has them.
    pub rules: Vec<((&'static str, &'static str), Access)>,
}

pub(super) async fn guard(
    State(policy): State<Arc<Policy>>,
    request: Request,
    next: Next,
) -> Response {
    match policy.admit(request).await {
        Ok(request) => next.run(request).await,
        Err(error) => error.into_response(),
    }
}

impl Policy {
    /// Returns the request as its handler is to see it: narrowed to what its caller may reach, and with the caller in it.
    async fn admit(&self, request: Request) -> Result<Request, AdminError> {
        let gateway = &self.gateway;
        let principal =
            Principal::authenticate(gateway, &self.tokens, request.method(), request.headers())
                .await?;
        // What was changed through another replica a moment ago counts here too.
        if let Some(membership) = &gateway.store.membership
            && request.uri().path().starts_with("/admin/")
        {
            membership.refresh().await;
        }
        let method =
            if request.method() == Method::HEAD { "GET" } else { request.method().as_str() };
        let path = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
        let rule = self.rules.iter().find(|(route, _)| *route == (method, path));
        let access = rule.map_or(Access::Operators, |(_, access)| *access);
        let mut request = access.enforce(gateway, &principal, request).await?;
        request.extensions_mut().insert(principal);
        Ok(request)
    }
}
