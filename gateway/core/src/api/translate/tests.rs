mod agents;
mod replies;
mod requests;

use serde_json::Value;

use super::*;
use crate::api::dialect::{ANTHROPIC, Dialect};
use crate::api::endpoint::Route;
use crate::api::error::ApiError;
use crate::api::request::Request;

fn translated(from: Route, body: impl ToString, dialect: &Dialect) -> Result<Translated, ApiError> {
    let route = if *dialect == ANTHROPIC { Route::Messages } else { Route::Chat };
    let to = Destination::new(route, dialect, 999, 32);
    request(&Request::inspect(from, body.to_string().into(), 32)?, to)
}

fn parsed(json: &[u8]) -> Value {
    serde_json::from_slice(json).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(json)))
}
