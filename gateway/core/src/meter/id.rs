//! Request ids.

use std::fmt;
use std::str::FromStr;

use schemars::json_schema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::time::Timestamp;
use crate::schema;

const PREFIX: &str = "req_";
const LENGTH: usize = PREFIX.len() + 32;

/// `req_` and 32 hex digits: 56 bits of start time, then 72 random bits.
///
/// Ids made later sort later, so the ledger's index on them grows at one end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId([u8; LENGTH]);

#[derive(Debug, thiserror::Error)]
#[error("not a request id")]
pub struct NotARequestId;

impl RequestId {
    pub fn new(started_at: Timestamp, random: u128) -> RequestId {
        let bits = (started_at.unix_us() as u128) << 72 | random >> 56;
        let mut text = [0; LENGTH];
        text[..PREFIX.len()].copy_from_slice(PREFIX.as_bytes());
        for (place, digit) in text[PREFIX.len()..].iter_mut().rev().enumerate() {
            *digit = b"0123456789abcdef"[(bits >> (4 * place)) as usize & 0xf];
        }
        RequestId(text)
    }

    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).unwrap_or_default()
    }
}

impl FromStr for RequestId {
    type Err = NotARequestId;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.strip_prefix(PREFIX).ok_or(NotARequestId)?;
        let bytes = text
            .as_bytes()
            .try_into()
            .ok()
            .filter(|_| digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
        bytes.map(RequestId).ok_or(NotARequestId)
    }
}

impl fmt::Debug for RequestId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl Serialize for RequestId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for RequestId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

schema!(RequestId, |_| json_schema!({"type": "string", "pattern": "^req_[0-9a-fA-F]{32}$"}));
