//! Tokens whose signatures have lately been checked. That takes longer than all the rest of a request.

use std::time::Duration;

use dashmap::DashMap;
use tacho_core::meter::time::Timestamp;
use tacho_store::wall_clock;

use super::Claims;
use crate::config::sha256_hex;

const CAPACITY: usize = 10_000;
/// A key that the issuer has withdrawn, or a tenant that has been added, takes effect within this time.
const LIFETIME: Duration = Duration::from_secs(30);

/// By a token's digest: until when it is taken as checked, and the tenant and the person that it is for.
#[derive(Default)]
pub struct VerifiedTokens(DashMap<String, (Timestamp, (String, String))>);

impl VerifiedTokens {
    pub fn get(&self, token: &[u8]) -> Option<(String, String)> {
        let entry = self.0.get(&sha256_hex(token))?;
        (wall_clock::now() < entry.0).then(|| entry.1.clone())
    }

    pub fn insert(&self, token: &[u8], claims: &Claims, tenant_and_person: (String, String)) {
        let expiry = claims.get("exp").and_then(|seconds| seconds.as_f64()).unwrap_or_default();
        let until =
            Timestamp::from_unix_us((expiry * 1e6) as i64).min(wall_clock::now().after(LIFETIME));
        if self.0.len() >= CAPACITY {
            self.0.clear();
        }
        self.0.insert(sha256_hex(token), (until, tenant_and_person));
    }
}
