//! Outbound proxies: which one a connection goes through, and the tunnel through it.

use std::net::IpAddr;
use std::{fmt, io};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::uri::Scheme;
use http::{HeaderValue, Uri};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tower::ServiceExt;

use super::transport::Stamped;

/// The `proxy` key of an upstream.
#[derive(Clone, Debug, Default)]
pub enum ProxyChoice {
    /// `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` decide. A server on loopback is always called directly.
    #[default]
    FromEnvironment,
    Direct,
    Via(Proxy),
}

/// A proxy's address and credentials. Neither `Debug` nor `Display` shows the credentials.
#[derive(Clone, Debug)]
pub struct Proxy(Intercept);

impl ProxyChoice {
    /// The proxy for `origin`, if any. The error names a variable whose value is not a proxy's URL.
    pub(super) fn resolve(&self, origin: &Uri) -> Result<Option<Proxy>, String> {
        match self {
            ProxyChoice::FromEnvironment => {
                from_environment(origin, |name| std::env::var(name).ok())
            }
            ProxyChoice::Direct => Ok(None),
            ProxyChoice::Via(proxy) => Ok(Some(proxy.clone())),
        }
    }
}

pub(super) fn from_environment(
    origin: &Uri,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>, String> {
    // The lower-case name wins, as it does for curl and Python.
    let variable = |name: &str| {
        [name.to_lowercase(), name.to_owned()].into_iter().find_map(|name| {
            let value = environment(&name).filter(|value| !value.trim().is_empty())?;
            Some((name, value))
        })
    };
    let for_scheme =
        if origin.scheme() == Some(&Scheme::HTTPS) { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let Some((name, url)) = variable(for_scheme).or_else(|| variable("ALL_PROXY")) else {
        return Ok(None);
    };
    let (_, exceptions) = variable("NO_PROXY").unwrap_or_default();
    // To a proxy, loopback is its own machine.
    if is_loopback(origin) || is_excepted(origin, &exceptions) {
        return Ok(None);
    }
    url.parse().map(Some).map_err(|why| format!("{name}: {why}"))
}

/// Whether a `NO_PROXY` list names `origin`. hyper's matcher knows domains and networks, but not the ports and
/// stars that people also write.
fn is_excepted(origin: &Uri, list: &str) -> bool {
    let default_port = if origin.scheme() == Some(&Scheme::HTTPS) { 443 } else { 80 };
    let own_port = format!(":{}", origin.port_u16().unwrap_or(default_port));
    list.split([',', ' ']).map(str::trim).any(|entry| {
        let names = |host: &str| {
            let host = host.trim_start_matches('*').trim_matches(['[', ']']);
            Matcher::builder().all("proxy.invalid").no(host).build().intercept(origin).is_none()
        };
        entry == "*" || names(entry) || entry.strip_suffix(&own_port).is_some_and(names)
    })
}

pub fn is_loopback(url: &Uri) -> bool {
    url.host().is_some_and(|host| {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
    })
}

impl std::str::FromStr for Proxy {
    /// The error does not repeat the URL, which may hold a password.
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Proxy, Self::Err> {
        const EXPECTED: &str = "expected a proxy's URL that starts with http://, https:// or socks5://, with any `/`, `?` or `#` in a password written as %2F, %3F or %23";

        // The credentials end at the last `@`. A piece of them must never be taken for the host, which errors show.
        let url = match url.trim().rsplit_once('@') {
            Some((before_host, host)) => {
                let credentials =
                    before_host.split_once("://").map_or(before_host, |(_, rest)| rest);
                if credentials.contains(['/', '?', '#']) {
                    return Err(EXPECTED);
                }
                format!("{}@{host}", before_host.replace('@', "%40"))
            }
            None => url.trim().to_owned(),
        };
        let matcher = Matcher::builder().all(url).build();
        let is_supported = |proxy: &Intercept| {
            let uri = proxy.uri();
            let has_valid_port =
                uri.port().is_some() || uri.host() == uri.authority().map(|all| all.as_str());
            matches!(uri.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))
                && has_valid_port
        };
        let proxy = matcher.intercept(&Uri::from_static("http://any.invalid"));
        proxy.filter(is_supported).map(Proxy).ok_or(EXPECTED)
    }
}

impl Proxy {
    pub(super) fn uri(&self) -> &Uri {
        self.0.uri()
    }

    pub(super) fn authorization(&self) -> Option<&HeaderValue> {
        self.0.basic_auth()
    }

    pub(super) fn is_socks(&self) -> bool {
        matches!(self.uri().scheme_str(), Some("socks5" | "socks5h"))
    }

    /// Has the proxy at the other end of `socket` connect it to `origin`. The proxy resolves the name.
    pub(super) fn tunnel(
        &self,
        socket: Box<dyn Stamped>,
        origin: &Uri,
    ) -> BoxFuture<'static, io::Result<Box<dyn Stamped>>> {
        let mut socket = Some(TokioIo::new(socket));
        let connected = tower::service_fn(move |_: Uri| {
            std::future::ready(socket.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
        });
        if self.is_socks() {
            let mut socks = SocksV5::new(self.uri().clone(), connected);
            if let Some((user, password)) = self.0.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            socks
                .oneshot(origin.clone())
                .map_ok(TokioIo::into_inner)
                .map_err(io::Error::other)
                .boxed()
        } else {
            let mut connect = Tunnel::new(self.uri().clone(), connected);
            if let Some(authorization) = self.authorization() {
                connect = connect.with_auth(authorization.clone());
            }
            connect
                .oneshot(origin.clone())
                .map_ok(TokioIo::into_inner)
                .map_err(io::Error::other)
                .boxed()
        }
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.uri().authority().map_or("", |authority| authority.as_str()))
    }
}
