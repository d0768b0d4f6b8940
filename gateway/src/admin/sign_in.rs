//! Signing in and out: the browser's routes below `/auth`, and `/admin/v1/sign-out`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::header::{REFERRER_POLICY, SET_COOKIE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tacho_core::api::error::{ApiError, Code, excerpt};

use super::access::Principal;
use super::cookies::{PENDING_SIGN_IN, SESSION};
use super::error::AdminError;
use super::extract::Query;
use super::openapi::{Describe, Operation};
use super::reply::NoContent;
use crate::app::Gateway;
use crate::config::{CALLBACK_PATH, OidcSettings};
use crate::oidc::{PendingSignIn, SignIn};

const TIME_TO_SIGN_IN: Duration = Duration::from_secs(600);

/// What the provider sends the browser back with.
#[derive(Deserialize)]
struct Callback {
    state: Option<String>,
    code: Option<String>,
    error: Option<String>,
}

/// The `set-cookie` header that removes the session's cookie, if there can be one.
pub(super) struct SignedOut(Option<String>);

/// These need no credentials.
pub(super) fn browser_routes() -> Router<Arc<Gateway>> {
    Router::new()
        .route("/auth/status", get(status))
        .route("/auth/sign-in", get(begin))
        .route(CALLBACK_PATH, get(finish))
}

pub(super) async fn sign_out(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
) -> Result<SignedOut, AdminError> {
    let setup = gateway.setup();
    let Some(settings) = &setup.config.oidc else { return Ok(SignedOut(None)) };
    if let Some(secret) = SESSION.read(settings, &headers) {
        gateway.store.sessions.end(&secret).await?;
    }
    Ok(SignedOut(Some(SESSION.clear(settings))))
}

/// Tells the dashboard what to offer, since its script cannot see the cookie.
async fn status(State(gateway): State<Arc<Gateway>>, headers: HeaderMap) -> Json<Value> {
    let setup = gateway.setup();
    let settings = setup.config.oidc.as_ref();
    let has_session = settings.is_some_and(|settings| SESSION.read(settings, &headers).is_some());
    Json(json!({"single_sign_on": settings.is_some(), "has_session": has_session}))
}

async fn begin(State(gateway): State<Arc<Gateway>>) -> Result<Response, AdminError> {
    let setup = gateway.setup();
    let settings = setup.config.oidc.as_ref().ok_or_else(not_configured)?;
    Ok(match flow(&gateway, settings).begin().await {
        Ok((url, pending)) => {
            let cookie = PENDING_SIGN_IN.set(settings, &pending.to_cookie_value(), TIME_TO_SIGN_IN);
            ([(SET_COOKIE, cookie)], Redirect::to(&url)).into_response()
        }
        Err(error) => failure_page(StatusCode::SERVICE_UNAVAILABLE, settings, &error),
    })
}

async fn finish(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    Query(callback): Query<Callback>,
) -> Result<Response, AdminError> {
    let setup = gateway.setup();
    let settings = setup.config.oidc.as_ref().ok_or_else(not_configured)?;
    Ok(match start_session(&gateway, settings, &headers, callback).await {
        Ok(secret) => {
            let cookies = [
                SESSION.set(settings, &secret, settings.session_lifetime),
                PENDING_SIGN_IN.clear(settings),
            ];
            (
                AppendHeaders(cookies.map(|cookie| (SET_COOKIE, cookie))),
                Redirect::to(&settings.dashboard_url()),
            )
                .into_response()
        }
        Err(error) => failure_page(StatusCode::UNAUTHORIZED, settings, &error),
    })
}

async fn start_session(
    gateway: &Gateway,
    settings: &OidcSettings,
    headers: &HeaderMap,
    callback: Callback,
) -> anyhow::Result<String> {
    let pending = PENDING_SIGN_IN
        .read(settings, headers)
        .and_then(|value| PendingSignIn::from_cookie_value(&value));
    let pending = pending.filter(|pending| callback.state.as_ref() == Some(&pending.state));
    let pending = pending
        .context("it was not begun in this browser and at this address, or it took too long")?;
    let code = callback.code.with_context(|| {
        format!("the provider answered {:?}", excerpt(&callback.error.unwrap_or_default(), 64))
    })?;
    let person = flow(gateway, settings).finish(pending, code).await?;
    ensure!(
        Principal::of_person(person.clone(), settings).has_a_role(),
        "none of the groups of {:?} has a role here",
        person.name
    );
    Ok(gateway.store.sessions.start(person, settings.session_lifetime).await?)
}

fn flow<'a>(gateway: &Gateway, settings: &'a OidcSettings) -> SignIn<'a> {
    SignIn { settings, issuer: gateway.issuers.get(&settings.issuer) }
}

/// Plain text, since parts of the cause come from elsewhere.
fn failure_page(status: StatusCode, settings: &OidcSettings, cause: &anyhow::Error) -> Response {
    let text =
        format!("The sign-in failed: {cause:#}.\n\nStart again at {}\n", settings.dashboard_url());
    (status, [(X_CONTENT_TYPE_OPTIONS, "nosniff"), (REFERRER_POLICY, "no-referrer")], text)
        .into_response()
}

fn not_configured() -> ApiError {
    ApiError::new(Code::NotFound, "Single sign-on is not set up. It needs [admin.oidc].")
}

impl IntoResponse for SignedOut {
    fn into_response(self) -> Response {
        (AppendHeaders(self.0.map(|cookie| (SET_COOKIE, cookie))), NoContent).into_response()
    }
}

impl Describe for SignedOut {
    fn describe(operation: &mut Operation<'_>) {
        NoContent::describe(operation);
    }
}
