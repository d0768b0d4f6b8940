//! The tokens that guard the admin API.

use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::secrets::{Digest, random_name, sha256};
use super::{StoreError, at};

/// Looks up an environment variable.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// One token may do everything. The other may only read, which suits dashboards and scrapers.
pub struct AdminTokens {
    pub full: AdminToken,
    pub read_only: AdminToken,
}

pub struct AdminToken {
    digest: Digest,
    /// Where it is kept, unless it came from the environment.
    pub file: Option<PathBuf>,
}

impl AdminTokens {
    pub const VARIABLE: &str = "TACHO_ADMIN_TOKEN";
    const READ_ONLY_VARIABLE: &str = "TACHO_ADMIN_READ_TOKEN";
    const FILE: &str = "admin-token";

    /// For a client: the full token if it is there, or else the one that may only read.
    pub fn in_environment(environment: Environment<'_>) -> Option<String> {
        let tokens = [Self::VARIABLE, Self::READ_ONLY_VARIABLE].into_iter().filter_map(environment);
        tokens.map(|token| token.trim().to_owned()).find(|token| !token.is_empty())
    }

    /// The full token from its file, for a client on the gateway's own machine.
    pub fn in_folder(folder: &Path) -> Result<String, StoreError> {
        let path = folder.join(Self::FILE);
        Ok(std::fs::read_to_string(&path).map_err(at(&path))?.trim().into())
    }

    /// Each token is taken from the environment if it is there; else from `folder`, where it is made at first start.
    pub fn load(folder: &Path, environment: Environment<'_>) -> Result<AdminTokens, StoreError> {
        Ok(AdminTokens {
            full: AdminToken::load(folder.join(Self::FILE), environment(Self::VARIABLE))?,
            read_only: AdminToken::load(
                folder.join("admin-read-token"),
                environment(Self::READ_ONLY_VARIABLE),
            )?,
        })
    }
}

impl AdminToken {
    fn load(path: PathBuf, from_environment: Option<String>) -> Result<AdminToken, StoreError> {
        if let Some(token) =
            from_environment.as_deref().map(str::trim).filter(|token| !token.is_empty())
        {
            return Ok(AdminToken { digest: sha256(token.as_bytes()), file: None });
        }
        let token = read_or_make(&path).map_err(at(&path))?;
        Ok(AdminToken { digest: sha256(token.trim().as_bytes()), file: Some(path) })
    }

    /// Digests are compared, so the time taken says nothing about the token.
    pub fn matches(&self, presented: &[u8]) -> bool {
        sha256(presented) == self.digest
    }
}

fn read_or_make(path: &Path) -> io::Result<String> {
    if !path.try_exists()? {
        // Written whole under another name, so that no crash or second process can see half of it.
        let draft = path.with_extension(random_name::<4>("new-"));
        let mut file =
            std::fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        writeln!(file, "{}", random_name::<32>("tacho_admin_"))?;
        file.sync_all()?;
        let linked = std::fs::hard_link(&draft, path);
        match linked {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                std::fs::rename(&draft, path)?
            }
            _ => std::fs::remove_file(&draft)?,
        }
    }
    let token = std::fs::read_to_string(path)?;
    if token.trim().is_empty() {
        return Err(io::Error::other("the file is empty; delete it to have a new token made"));
    }
    Ok(token)
}
