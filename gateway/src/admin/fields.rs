//! Fields of admin requests that are valid by construction. serde names the field in their errors.

use serde::{Deserialize, Deserializer};

use crate::meter::time::Timestamp;
use crate::store::{Digest, Metadata};

const MAX_NAME_BYTES: usize = 256;
const MAX_MODELS: usize = 1_000;
const MAX_METADATA_BYTES: usize = 4_096;

/// Any text will do: every place that shows a name escapes it.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Name(pub String);

#[derive(Deserialize)]
#[serde(try_from = "Vec<Name>")]
pub(super) struct Models(pub Vec<String>);

#[derive(Deserialize)]
#[serde(try_from = "Metadata")]
pub(super) struct Notes(pub Metadata);

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Sha256(pub Digest);

/// An RFC 3339 time, or a date, which stands for its midnight in UTC.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Time(pub Timestamp);

/// For a field that may be left out, to tell that from its being null.
pub(super) fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// Applies a field of a patch: one that was left out changes nothing.
pub(super) fn set<T>(setting: &mut T, given: Option<T>) {
    if let Some(value) = given {
        *setting = value;
    }
}

/// Like [`set`], for a field that null puts back to its default.
pub(super) fn set_or_clear<G, T: Default>(
    setting: &mut T,
    given: Option<Option<G>>,
    value: impl FnOnce(G) -> T,
) {
    set(setting, given.map(|given| given.map(value).unwrap_or_default()));
}

pub(super) fn hex_decoded(hex: &str) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(pair.first()?)? * 16 + digit(pair.get(1)?)?) as u8);
    hex.as_bytes().chunks(2).map(byte).collect()
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        // Clients would resolve the dots as a path, so such a tenant could never be addressed.
        let is_blank = matches!(name.trim(), "" | "." | "..");
        if is_blank || name.len() > MAX_NAME_BYTES || name.contains('\0') {
            return Err(format!(
                "expected up to {MAX_NAME_BYTES} bytes of text that is not blank and has no NUL"
            ));
        }
        Ok(Name(name))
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
        // It is stored and audited inside other objects, and must stay readable at that depth.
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
        let full =
            if text.len() == "2026-01-01".len() { format!("{text}T00:00:00Z") } else { text };
        let time = full.parse::<jiff::Timestamp>();
        let time =
            time.map_err(|_| "expected a date or an RFC 3339 time, such as 2026-01-31T09:00:00Z")?;
        Ok(Time(Timestamp::from_unix_us(time.as_microsecond())))
    }
}
