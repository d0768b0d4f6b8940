//! `[cluster]`. A URL may hold a password, so no error repeats one.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo};
use serde::Deserialize;
use tokio_postgres::config::{SslMode, TargetSessionAttrs};
use toml::Spanned;

use super::error::{Problem, check_name};
use super::{Environment, Secret, units};

/// With a shorter lease, a hold could run out between two renewals.
const SHORTEST_LEASE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterSettings {
    pub postgres: PostgresSettings,
    pub valkey: ValkeySettings,
    pub budgets_without_valkey: WithoutValkey,
    /// How long the holds of a replica that has fallen silent last.
    pub hold_lease: Duration,
    /// `None` stands for the host's name.
    pub replica: Option<String>,
}

/// Its `Debug` does not show the password.
#[derive(Clone, Debug, PartialEq)]
pub struct PostgresSettings {
    pub client: tokio_postgres::Config,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone)]
pub struct ValkeySettings {
    pub host: String,
    pub port: u16,
    pub uses_tls: bool,
    pub ca_file: Option<PathBuf>,
    pub login: RedisConnectionInfo,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WithoutValkey {
    #[default]
    Refuse,
    Local,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ClusterEntry {
    postgres_url: Option<Spanned<String>>,
    postgres_url_env: Option<Spanned<String>>,
    postgres_password_env: Option<Spanned<String>>,
    postgres_ca_file: Option<PathBuf>,
    valkey_url: Option<Spanned<String>>,
    valkey_url_env: Option<Spanned<String>>,
    valkey_password_env: Option<Spanned<String>>,
    valkey_ca_file: Option<PathBuf>,
    #[serde(default, deserialize_with = "units::some_duration")]
    valkey_timeout: Option<Duration>,
    #[serde(default)]
    budgets_without_valkey: WithoutValkey,
    #[serde(default, deserialize_with = "lease")]
    hold_lease: Option<Duration>,
    replica: Option<Spanned<String>>,
}

/// The three keys that say where one store is.
struct Address<'a> {
    store: &'static str,
    url: &'a Option<Spanned<String>>,
    url_env: &'a Option<Spanned<String>>,
    password_env: &'a Option<Spanned<String>>,
}

pub(super) fn resolve(
    table: Spanned<ClusterEntry>,
    environment: Environment<'_>,
) -> Result<ClusterSettings, Problem> {
    let entry = table.get_ref();
    let url = &entry.postgres_url;
    let url_env = &entry.postgres_url_env;
    let password_env = &entry.postgres_password_env;
    let postgres = Address { store: "postgres", url, url_env, password_env }.read(
        &table,
        environment,
        |url, password| postgres(url, password, entry.postgres_ca_file.clone()),
    )?;
    let url = &entry.valkey_url;
    let url_env = &entry.valkey_url_env;
    let password_env = &entry.valkey_password_env;
    let valkey = Address { store: "valkey", url, url_env, password_env }.read(
        &table,
        environment,
        |url, password| valkey(url, password, entry),
    )?;
    entry.replica.iter().try_for_each(|name| check_name("a replica", name, std::iter::empty()))?;
    Ok(ClusterSettings {
        postgres,
        valkey,
        budgets_without_valkey: entry.budgets_without_valkey,
        hold_lease: entry.hold_lease.unwrap_or(Duration::from_secs(15)),
        replica: entry.replica.as_ref().map(|name| name.get_ref().clone()),
    })
}

/// A URL that is in a variable is taken to be valid.
pub(super) fn resolve_without_secrets(
    table: Spanned<ClusterEntry>,
) -> Result<ClusterSettings, Problem> {
    let entry = table.get_ref();
    let name_in = |key: &Option<Spanned<String>>| key.as_ref().map(|name| name.get_ref().clone());
    let stand_ins = [
        (name_in(&entry.postgres_url_env), "postgres://tacho@localhost/tacho?sslmode=verify-full"),
        (name_in(&entry.valkey_url_env), "rediss://localhost"),
    ];
    let environment = |name: &str| {
        let url = stand_ins.iter().find(|(variable, _)| variable.as_deref() == Some(name));
        Some(url.map_or("unused", |(_, url)| url).into())
    };
    resolve(table, &environment)
}

impl PostgresSettings {
    pub fn from_url(url: &str) -> Result<PostgresSettings, String> {
        postgres(url, None, None)
    }
}

impl Address<'_> {
    fn read<T>(
        &self,
        table: &Spanned<ClusterEntry>,
        environment: Environment<'_>,
        parse: impl FnOnce(&str, Option<&str>) -> Result<T, String>,
    ) -> Result<T, Problem> {
        let store = self.store;
        let problem = |key: &str, at: &Spanned<String>, why: String| {
            Problem::new(at.span(), format!("`{store}_{key}`: {why}"))
        };
        let variable = |key, name: &Spanned<String>| {
            Secret::from_variable(name.get_ref(), environment)
                .map_err(|why| problem(key, name, why))
        };
        let (key, at, url) = match (self.url, self.url_env) {
            (Some(url), None) => ("url", url, url.get_ref().trim().to_owned()),
            (None, Some(name)) => ("url_env", name, variable("url_env", name)?.expose().into()),
            _ => {
                let why = format!("[cluster] needs one of `{store}_url` and `{store}_url_env`");
                return Err(Problem::new(table.span(), why));
            }
        };
        let password = self.password_env.as_ref().map(|name| variable("password_env", name));
        let password = password.transpose()?;
        parse(&url, password.as_ref().map(Secret::expose)).map_err(|why| problem(key, at, why))
    }
}

/// TLS is always verified, so libpq's modes that would not verify it either do or are refused.
fn postgres(
    url: &str,
    password: Option<&str>,
    mut ca_file: Option<PathBuf>,
) -> Result<PostgresSettings, String> {
    const FORM: &str = "expected postgres://USER@HOST:PORT/DATABASE, with any `/`, `?` or `@` in a password written as %2F, %3F or %40";
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let mut mode = None;
    let mut others = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=').unwrap_or_default() {
            ("sslmode", "disable") => mode = Some(SslMode::Disable),
            ("sslmode", "require" | "verify-ca" | "verify-full") => mode = Some(SslMode::Require),
            ("sslmode", _) => return Err("`sslmode` must be `verify-full` or `disable`".into()),
            ("sslrootcert", "system") => mode = mode.or(Some(SslMode::Require)),
            ("sslrootcert", path) => {
                ca_file =
                    ca_file.or(Some(percent_decode_str(path).decode_utf8_lossy().as_ref().into()))
            }
            _ => others.push(pair),
        }
    }
    let is_url = ["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme));
    let parse = |url: &str| url.parse::<tokio_postgres::Config>().ok().filter(|_| is_url);
    parse(address).filter(|_| address.matches('@').count() < 2).ok_or(FORM)?;
    let mut client = parse(&format!("{address}?{}", others.join("&")))
        .ok_or("what follows the `?` has a parameter that is unknown or wrong")?;
    if client.get_hosts().is_empty() || client.get_user().is_none() {
        return Err(FORM.into());
    }
    let implied = if ca_file.is_some() { SslMode::Require } else { SslMode::Disable };
    client.ssl_mode(mode.unwrap_or(implied));
    if client.get_hosts().len() > 1 {
        client.target_session_attrs(TargetSessionAttrs::ReadWrite);
        // Without a time-out for each host, a first one that is silent would use up the time for all.
        let max_wait = client.get_connect_timeout().copied().unwrap_or(Duration::from_secs(1));
        client.connect_timeout(max_wait);
    }
    // The usual two hours are longer than a NAT remembers a connection.
    client.keepalives_idle(client.get_keepalives_idle().min(Duration::from_secs(30)));
    let unacknowledged = client.get_tcp_user_timeout().copied().unwrap_or(Duration::from_secs(15));
    client.tcp_user_timeout(unacknowledged);
    if client.get_application_name().is_none() {
        client.application_name("tacho");
    }
    if let Some(password) = password {
        client.password(password);
    }
    Ok(PostgresSettings { client, ca_file })
}

fn valkey(
    url: &str,
    password: Option<&str>,
    entry: &ClusterEntry,
) -> Result<ValkeySettings, String> {
    const FORM: &str = "expected redis://HOST:PORT, or rediss:// for TLS, with any `/`, `?` or `#` in a password written as %2F, %3F or %23";
    let (uses_tls, rest) = match url.split_once("://").ok_or(FORM)? {
        ("redis" | "valkey", rest) => (false, rest),
        ("rediss" | "valkeys", rest) => (true, rest),
        _ => return Err(FORM.into()),
    };
    if entry.valkey_ca_file.is_some() && !uses_tls {
        return Err("`valkey_ca_file` is for TLS, so begin the URL with rediss://".into());
    }
    let parsed = format!("redis://{rest}").into_connection_info().map_err(|_| FORM)?;
    let ConnectionAddr::Tcp(host, port) = parsed.addr().clone() else { return Err(FORM.into()) };
    let login = parsed.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
    Ok(ValkeySettings {
        host,
        port,
        uses_tls,
        ca_file: entry.valkey_ca_file.clone(),
        login: password.into_iter().fold(login, RedisConnectionInfo::set_password),
        timeout: entry.valkey_timeout.unwrap_or(Duration::from_secs(1)),
    })
}

fn lease<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    Some(units::duration(deserializer)?)
        .filter(|lease| *lease >= SHORTEST_LEASE)
        .map(Some)
        .ok_or_else(|| serde::de::Error::custom(format!("expected at least {SHORTEST_LEASE:?}")))
}

impl PostgresSettings {
    pub fn uses_tls(&self) -> bool {
        self.client.get_ssl_mode() != SslMode::Disable
    }
}

impl PartialEq for ValkeySettings {
    fn eq(&self, other: &Self) -> bool {
        fn parts(settings: &ValkeySettings) -> impl PartialEq {
            let login = (settings.login.username(), settings.login.password(), settings.login.db());
            (
                &settings.host,
                settings.port,
                settings.uses_tls,
                &settings.ca_file,
                login,
                settings.timeout,
            )
        }
        parts(self) == parts(other)
    }
}

impl fmt::Debug for ValkeySettings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}
