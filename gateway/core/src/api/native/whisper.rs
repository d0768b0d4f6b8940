//! The fields of a transcription for whisper.cpp.
//!
//! Its server resets its settings only after a request that succeeds. Whatever a failed one set, a prompt included,
//! would be used for the next client. So every field that a client can set is sent with every request.

use crate::api::endpoint::Route;
use crate::api::error::{ApiError, Code};
use crate::api::presets::Presets;
use crate::wire::json::{Fields, quoted};

/// OpenAI's defaults, in whisper.cpp's words.
const DEFAULTS: [(&str, &str); 4] =
    [("language", "auto"), ("prompt", ""), ("response_format", "json"), ("temperature", "0")];

/// Whisper's languages. The server takes any other, and fails when it comes to name it.
const LANGUAGES: &str = "auto af am ar as az ba be bg bn bo br bs ca cs cy da de el en es et eu fa fi fo fr gl gu ha haw \
    he hi hr ht hu hy id is it ja jw ka kk km kn ko la lb ln lo lt lv mg mi mk ml mn mr ms mt my ne nl nn no oc pa pl ps \
    pt ro ru sa sd si sk sl sn so sq sr su sv sw ta te tg th tk tl tr tt uk ur uz vi yi yo yue zh";

/// Returns the names of the client's other fields, which must be left out. The model's presets are in every request,
/// so they stay.
pub(super) fn set_every_field(
    fields: &mut Fields<'_>,
    route: Route,
    presets: &Presets,
) -> Result<Vec<String>, ApiError> {
    for (name, default) in DEFAULTS {
        if !fields.get(name).is_truthy() {
            fields.set(name, quoted(default));
        }
    }
    // Browsers give a region too, as in `en-US`.
    let language = fields.get("language").as_str().unwrap_or_default().to_ascii_lowercase();
    let language = language.split(['-', '_']).next().unwrap_or_default();
    if !LANGUAGES.split(' ').any(|known| known == language) {
        return Err(ApiError::in_field(
            Code::InvalidValue,
            "language",
            "must be the code of a language that Whisper has, such as 'en'",
        ));
    }
    fields.set("language", quoted(language));
    fields.set("translate", (route == Route::Translations).to_string());

    let is_always_sent = |name: &str| {
        matches!(name, "model" | "stream" | "translate")
            || DEFAULTS.iter().any(|(known, _)| *known == name)
            || presets.defaults.contains_key(name)
            || presets.overrides.contains_key(name)
    };
    Ok(fields
        .iter()
        .map(|(name, _)| name)
        .filter(|name| !is_always_sent(name))
        .map(str::to_owned)
        .collect())
}
