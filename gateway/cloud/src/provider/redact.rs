//! Keeps secrets out of error text, since a token service may quote the request that it refuses.

use std::cmp::Reverse;

use bytes::Bytes;
use http::Request;
use serde_json::Value;

const MAX_TEXT_CHARS: usize = 800;

/// Shorter values, such as a token's lifetime, are not secrets and would match ordinary text.
const MIN_SECRET_BYTES: usize = 8;

#[derive(Default)]
pub struct Redactor {
    /// Longest first, so that a secret inside another does not leave the rest of that one showing.
    secrets: Vec<String>,
}

impl Redactor {
    /// Notes the secrets in a request's headers and in its JSON or form.
    pub fn add_secrets(&mut self, request: &Request<Bytes>) {
        for (name, value) in request.headers() {
            let value = value.to_str().unwrap_or_default();
            self.add_field(
                name.as_str(),
                value.trim_start_matches("Bearer ").trim_start_matches("Basic "),
            );
        }
        if let Ok(Value::Object(members)) = serde_json::from_slice(request.body()) {
            for (name, value) in &members {
                self.add_field(name, value.as_str().unwrap_or_default());
            }
        } else {
            for (name, value) in form_urlencoded::parse(request.body()) {
                self.add_field(&name, &value);
            }
            for (name, encoded) in String::from_utf8_lossy(request.body())
                .split('&')
                .flat_map(|pair| pair.split_once('='))
            {
                self.add_field(name, encoded);
            }
        }
        self.secrets.sort_by_key(|secret| Reverse(secret.len()));
    }

    /// Replaces the secrets, joins the lines, and bounds the length.
    pub fn redact(&self, text: &str) -> String {
        let text = self
            .secrets
            .iter()
            .fold(text.to_owned(), |text, secret| text.replace(secret, "[redacted]"));
        let words = text.split(|letter: char| letter.is_whitespace() || letter.is_control());
        let line = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        line.trim_end_matches('.').chars().take(MAX_TEXT_CHARS).collect()
    }

    fn add_field(&mut self, name: &str, value: &str) {
        let name = name.to_ascii_lowercase();
        let endings = ["token", "secret", "assertion", "authorization", "identity-header"];
        if endings.iter().any(|ending| name.ends_with(ending))
            && value.trim().len() >= MIN_SECRET_BYTES
        {
            self.secrets.push(value.trim().to_owned());
        }
    }
}
