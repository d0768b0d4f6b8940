//! Fields of admin requests that are valid by construction. serde names the field in their errors.

use schemars::json_schema;
use serde::Deserialize;
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::Zone;
use tacho_core::schema;
use tacho_store::{Digest, Directory, Metadata, trimmed_name};

use super::paging::hex_decoded;

pub(super) const MAX_NAME_LENGTH: usize = 256;
const MAX_MODELS: usize = 1_000;
const MAX_METADATA_BYTES: usize = 4_096;

/// Any text will do, since every place that shows a name escapes it. Blanks around it are dropped.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Name(pub String);

/// The name of a tenant that may exist already, as it was written.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct TenantName(String);

impl TenantName {
    pub fn stored_in(&self, directory: &Directory) -> String {
        directory.tenant_name(&self.0)
    }

    pub fn trimmed(&self) -> &str {
        trimmed_name(&self.0)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Vec<Name>")]
pub(super) struct Models(pub Vec<String>);

#[derive(Deserialize)]
#[serde(try_from = "Metadata")]
pub(super) struct Notes(pub Metadata);

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Sha256(pub Digest);

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) enum Time {
    Instant(Timestamp),
    Date(jiff::civil::Date),
}

impl Time {
    /// A date stands for its start.
    pub fn in_zone(self, zone: &Zone) -> Timestamp {
        match self {
            Time::Instant(instant) => instant,
            Time::Date(date) => zone.start_of_day(date).unwrap_or(jiff::Timestamp::MAX.into()),
        }
    }
}

schema!(Name, |_| json_schema!({
    "type": "string", "minLength": 1, "maxLength": MAX_NAME_LENGTH,
    "pattern": r"^[^\x00]*[^\x00\t\n\x0c\r .][^\x00]*$",
}));

schema!(TenantName, |generator| generator.subschema_for::<Name>());

schema!(Models, |generator| json_schema!({
    "type": "array", "items": generator.subschema_for::<Name>(), "maxItems": MAX_MODELS,
}));

schema!(
    Notes,
    |_| json_schema!({"type": "object", "description": "Of at most 4 KiB and 16 levels"})
);

schema!(Sha256, |_| json_schema!({"type": "string", "pattern": "^[0-9a-fA-F]{64}$"}));

schema!(Time, |_| json_schema!({
    "anyOf": [{"type": "string", "format": "date-time"}, {"type": "string", "format": "date"}],
}));

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        // Clients would resolve the dots as a path, so such a tenant could never be addressed.
        let is_blank = name.bytes().all(|byte| byte == b'.' || byte.is_ascii_whitespace());
        if is_blank || name.chars().count() > MAX_NAME_LENGTH || name.contains('\0') {
            return Err(format!(
                "expected up to {MAX_NAME_LENGTH} characters that are more than dots and blanks, and no NUL"
            ));
        }
        Ok(Name(trimmed_name(&name).into()))
    }
}

impl TryFrom<String> for TenantName {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        Name::try_from(written.clone()).map(|_| TenantName(written))
    }
}

impl TryFrom<Vec<Name>> for Models {
    type Error = String;

    fn try_from(names: Vec<Name>) -> Result<Self, String> {
        if names.len() > MAX_MODELS {
            return Err(format!("expected at most {MAX_MODELS} models"));
        }
        Ok(Models(names.into_iter().map(|name| name.0).collect()))
    }
}

impl TryFrom<Metadata> for Notes {
    type Error = String;

    fn try_from(metadata: Metadata) -> Result<Self, String> {
        // Metadata is stored and audited inside other objects, and must stay readable at that depth.
        fn depth(value: &serde_json::Value) -> usize {
            let items = value.as_array().into_iter().flatten();
            let members = value.as_object().into_iter().flat_map(|members| members.values());
            1 + items.chain(members).map(depth).max().unwrap_or(0)
        }
        let fits = serde_json::to_vec(&metadata).is_ok_and(|json| json.len() <= MAX_METADATA_BYTES);
        if !fits || metadata.values().any(|value| depth(value) > 16) {
            return Err(format!(
                "expected an object of at most {MAX_METADATA_BYTES} bytes and 16 levels"
            ));
        }
        Ok(Notes(metadata))
    }
}

impl TryFrom<String> for Sha256 {
    type Error = &'static str;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        hex_decoded(&hex)
            .and_then(|bytes| bytes.try_into().ok())
            .map(Sha256)
            .ok_or("expected 64 hex digits")
    }
}

impl TryFrom<String> for Time {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // jiff takes more forms than these two, such as a time with no seconds.
        let time = match text.as_bytes() {
            [_, _, _, _, b'-', _, _, b'-', _, _] => text.parse().map(Time::Date).ok(),
            [_, _, _, _, b'-', _, _, b'-', _, _, _, _, _, b':', _, _, b':', ..] => {
                // The last days of the year 9999, which often stand for "never", are beyond jiff's range.
                let is_never = text.starts_with("9999-12-3")
                    && text.replacen("9999", "2000", 1).parse::<jiff::Timestamp>().is_ok();
                let never = || is_never.then_some(jiff::Timestamp::MAX);
                text.parse().ok().or_else(never).map(|time| Time::Instant(time.into()))
            }
            _ => None,
        };
        time.ok_or("expected a date or an RFC 3339 time, such as 2026-01-31T09:00:00Z (in a query, write + as %2B)")
    }
}
