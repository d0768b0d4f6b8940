//! Hands a GGUF file's metadata to the reader of its tokeniser.

use super::header::Metadata;
use crate::error::Result;
use crate::text::{GgufMetadata, Vocabulary};

pub(super) fn vocabulary(metadata: &Metadata) -> Result<Vocabulary> {
    Ok(Vocabulary::from_gguf(metadata)?)
}

impl GgufMetadata for Metadata {
    fn number(&self, key: &str) -> Option<f64> {
        self.optional_number(key)
    }

    fn text(&self, key: &str) -> Option<&str> {
        Metadata::text(self, key).ok()
    }

    fn numbers(&self, key: &str) -> Option<&[f64]> {
        Metadata::numbers(self, key).ok()
    }

    fn texts(&self, key: &str) -> Option<&[String]> {
        Metadata::texts(self, key).ok()
    }
}
