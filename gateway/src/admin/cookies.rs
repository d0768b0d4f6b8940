//! The admin listener's two cookies. No script can read them, and over TLS no other host can set them.

use std::time::Duration;

use cookie::{Cookie, SameSite};
use http::HeaderMap;
use http::header::COOKIE;

use crate::config::OidcSettings;

pub(super) struct AdminCookie {
    name: &'static str,
    same_site: SameSite,
}

pub(super) const SESSION: AdminCookie =
    AdminCookie { name: "tacho_session", same_site: SameSite::Strict };

/// It must come along when the provider's site sends the browser back.
pub(super) const PENDING_SIGN_IN: AdminCookie =
    AdminCookie { name: "tacho_sign_in", same_site: SameSite::Lax };

impl AdminCookie {
    pub fn read(&self, settings: &OidcSettings, headers: &HeaderMap) -> Option<String> {
        let lists =
            headers.get_all(COOKIE).iter().map(|list| String::from_utf8_lossy(list.as_bytes()));
        let name = self.full_name(settings);
        let cookie =
            lists.flat_map(Cookie::split_parse).flatten().find(|cookie| cookie.name() == name)?;
        Some(cookie.value().into())
    }

    /// The value of a `set-cookie` header.
    pub fn set(&self, settings: &OidcSettings, value: &str, lifetime: Duration) -> String {
        Cookie::build((self.full_name(settings), value))
            .path("/")
            .http_only(true)
            .secure(settings.uses_tls())
            .same_site(self.same_site)
            .max_age(lifetime.try_into().unwrap_or_default())
            .to_string()
    }

    pub fn clear(&self, settings: &OidcSettings) -> String {
        self.set(settings, "", Duration::ZERO)
    }

    fn full_name(&self, settings: &OidcSettings) -> String {
        [if settings.uses_tls() { "__Host-" } else { "" }, self.name].concat()
    }
}
