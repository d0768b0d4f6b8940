//! A request that was turned away, as the admin API shows it.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::Word;
use tacho_core::meter::time::Timestamp;

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Refused {
    pub id: RequestId,
    pub at: Timestamp,
    pub tenant: Option<Arc<str>>,
    pub key_id: Option<Arc<str>>,
    pub end_user: Option<String>,
    pub model: Option<Arc<str>>,
    pub route: Option<Word>,
    pub status: u16,
    pub code: Word,
    /// Left out for a path that is not a route, since it quotes the path and that may hold a key.
    pub message: Option<String>,
}
