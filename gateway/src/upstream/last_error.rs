//! The latest failure that an upstream was to blame for. It is for the operator, and is kept only in memory,
//! since an upstream's own message may name the account or quote a prompt.

use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::api::error::Code;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::time::Timestamp;
use tacho_store::wall_clock;

use super::Upstream;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct LastError {
    at: Timestamp,
    request_id: RequestId,
    code: &'static str,
    /// The upstream's own status. Null if it gave none.
    status: Option<u16>,
    /// With the upstream's own words, less its key.
    message: String,
}

impl Upstream {
    pub fn note_error(
        &self,
        request_id: RequestId,
        code: Code,
        status: Option<u16>,
        message: String,
    ) {
        let at = wall_clock::now();
        *self.last_error.lock() =
            Some(LastError { at, request_id, code: code.as_str(), status, message });
    }

    pub fn last_error(&self) -> Option<LastError> {
        self.last_error.lock().clone()
    }
}
