//! Takes an upstream's credentials out of what it says, since some repeat the key that they refuse.

use http::HeaderMap;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tacho_core::wire::json::escaped;

/// A shorter value would be found by chance in ordinary words.
const SHORTEST_SECRET: usize = 6;

pub struct Redactor {
    /// Each secret as it is sent, and as it reads when decoded, encoded for a URL, or put in JSON.
    spellings: Vec<String>,
}

impl Redactor {
    pub(super) fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Redactor {
        let spell = |secret: &str| {
            let decoded = percent_decode_str(secret).decode_utf8_lossy().into_owned();
            let in_json = escaped(&decoded);
            let in_a_url = utf8_percent_encode(&decoded, NON_ALPHANUMERIC).to_string();
            [secret.to_owned(), secret.replace('+', " "), decoded, in_json, in_a_url]
        };
        let mut spellings: Vec<_> =
            secrets.flat_map(spell).filter(|text| text.len() >= SHORTEST_SECRET).collect();
        spellings.sort_unstable();
        spellings.dedup();
        Redactor { spellings }
    }

    /// A body that holds no secret comes back as it was.
    pub fn body(&self, said: &[u8]) -> Vec<u8> {
        let said = self.replace(said);
        // JSON may escape any character, so it is also looked at in its plainest spelling.
        let json = (!self.spellings.is_empty())
            .then(|| serde_json::from_slice::<serde_json::Value>(&said).ok());
        let plain = json
            .flatten()
            .map(|json| json.to_string())
            .filter(|plain| self.finds(plain.as_bytes()));
        plain.map_or(said, |plain| self.replace(plain.as_bytes()))
    }

    pub fn headers(&self, headers: &mut HeaderMap) {
        let telling = headers.iter().filter(|(_, value)| self.finds(value.as_bytes()));
        for name in telling.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            headers.remove(name);
        }
    }

    fn finds(&self, text: &[u8]) -> bool {
        self.spellings.iter().any(|secret| memchr::memmem::find(text, secret.as_bytes()).is_some())
    }

    fn replace(&self, text: &[u8]) -> Vec<u8> {
        self.spellings.iter().fold(text.to_vec(), |text, secret| {
            let mut clean = Vec::with_capacity(text.len());
            let mut kept_from = 0;
            for found in memchr::memmem::find_iter(&text, secret) {
                clean.extend_from_slice(&text[kept_from..found]);
                clean.extend_from_slice(b"[redacted]");
                kept_from = found + secret.len();
            }
            clean.extend_from_slice(&text[kept_from..]);
            clean
        })
    }
}
