//! The file that `tacho apply` reads.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde_json::Value;
use tacho_store::apply::ApplyError;

use crate::admin::Manifest;
use crate::config::{ConfigError, Document};

/// A file that has no fault but those that only a gateway can find.
pub(super) struct ManifestFile {
    path: PathBuf,
    document: Document,
    pub summary: String,
    pub unlisted_tenants: BTreeSet<String>,
}

impl ManifestFile {
    pub fn read(path: &Path) -> anyhow::Result<ManifestFile> {
        let bytes =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        ManifestFile::parse(path, &bytes)
    }

    pub fn parse(path: &Path, bytes: &[u8]) -> anyhow::Result<ManifestFile> {
        let in_file = |error: ConfigError| anyhow!("{}, {error}", path.display());
        let document = Document::parse(bytes).map_err(in_file)?;
        let manifest: Manifest = document.read().map_err(in_file)?;
        let file = ManifestFile {
            path: path.into(),
            document,
            summary: manifest.summary(),
            unlisted_tenants: manifest.unlisted_tenants(),
        };
        match manifest.check() {
            Err(ApplyError::Entry { field, problem }) => {
                Err(file.error_at(&field, format!("`{field}` {problem}")))
            }
            other => Ok(other.map(|()| file)?),
        }
    }

    pub fn json(&self) -> &Value {
        &self.document.json
    }

    /// `field` is a path such as `keys[2].tenant`.
    pub fn error_at(&self, field: &str, message: String) -> anyhow::Error {
        anyhow!("{}, {}", self.path.display(), self.document.error_at(field, message))
    }
}
