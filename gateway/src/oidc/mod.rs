//! OpenID Connect: identity providers' published keys, the tokens that they sign, and sign-in through a browser.

mod cache;
mod claims;
mod issuer;
mod sign_in;
mod token;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dashmap::DashMap;
use futures_util::future::join_all;

pub use self::cache::VerifiedTokens;
pub use self::claims::Claims;
pub use self::issuer::Issuer;
pub use self::sign_in::{PendingSignIn, SignIn};
pub use self::token::{TokenError, looks_like_a_jwt};
use crate::config::{Config, IssuerSettings};

/// The identity providers that are in use. Their keys outlast a reload.
pub struct Issuers {
    folder: PathBuf,
    known: DashMap<IssuerSettings, Arc<Issuer>>,
}

impl Issuers {
    pub fn new(data_dir: &Path) -> Issuers {
        Issuers { folder: data_dir.join("issuers"), known: DashMap::new() }
    }

    pub fn get(&self, settings: &IssuerSettings) -> Arc<Issuer> {
        let new = || Issuer::new(settings.clone(), &self.folder);
        self.known.entry(settings.clone()).or_insert_with(new).clone()
    }

    /// Fetches the keys of the configuration's providers where that is due, and forgets any others.
    pub async fn maintain(&self, config: &Config) {
        self.known.retain(|settings, _| config.issuers().any(|named| named == settings));
        join_all(config.issuers().map(|settings| self.get(settings).refresh_if_due())).await;
    }
}
