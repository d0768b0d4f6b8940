//! `[log]`, and `TACHO_LOG`.

use serde::Deserialize;
use tracing::level_filters::LevelFilter;

use super::Environment;

pub(super) const VARIABLE: &str = "TACHO_LOG";

/// The modules that can have a level of their own, each with the `tracing` target that its lines begin with.
const MODULES: [(&str, &str); 10] = [
    ("app", "tacho_gateway::app"),
    ("cluster", "tacho_gateway::cluster"),
    ("engine", "tacho_engine"),
    ("limits", "tacho_gateway::limits"),
    ("proxy", "tacho_gateway::proxy"),
    ("requests", "tacho_gateway::requests"),
    ("server", "tacho_gateway::server"),
    ("store", "tacho_store"),
    ("telemetry", "tacho_gateway::telemetry"),
    ("upstream", "tacho_gateway::upstream"),
];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub requests: bool,
    pub level: LogLevels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    /// Text on a terminal, JSON anywhere else.
    Auto,
    Json,
    Text,
}

/// Written as `warn,proxy=debug`: a level for all modules, and exceptions to it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct LogLevels {
    pub default: LevelFilter,
    /// The exceptions, by `tracing` target.
    pub targets: Vec<(&'static str, LevelFilter)>,
}

impl Default for Log {
    fn default() -> Self {
        Log { format: LogFormat::Auto, requests: true, level: LogLevels::default() }
    }
}

impl Default for LogLevels {
    fn default() -> Self {
        LogLevels { default: LevelFilter::INFO, targets: Vec::new() }
    }
}

impl LogLevels {
    /// The levels in `TACHO_LOG`, or these if it is not set.
    pub fn or_from(self, environment: Environment<'_>) -> Result<LogLevels, String> {
        match environment(VARIABLE).filter(|value| !value.trim().is_empty()) {
            Some(value) => value.try_into().map_err(|why| format!("{VARIABLE}: {why}")),
            None => Ok(self),
        }
    }
}

impl TryFrom<String> for LogLevels {
    type Error = String;

    fn try_from(text: String) -> Result<LogLevels, String> {
        let mut levels = LogLevels::default();
        for directive in text.split(',').map(str::trim).filter(|directive| !directive.is_empty()) {
            match directive.split_once('=') {
                Some((module, name)) => {
                    levels.targets.push((target(module.trim())?, level(name.trim())?))
                }
                None => levels.default = level(directive)?,
            }
        }
        Ok(levels)
    }
}

fn target(module: &str) -> Result<&'static str, String> {
    let found = MODULES.iter().find(|(name, _)| name.eq_ignore_ascii_case(module));
    found.map(|&(_, target)| target).ok_or_else(|| {
        format!(
            "`{module}` is not a module; expected one of {}",
            MODULES.map(|(name, _)| name).join(", ")
        )
    })
}

fn level(name: &str) -> Result<LevelFilter, String> {
    let level = name.parse().ok().filter(|_| name.starts_with(char::is_alphabetic));
    level
        .ok_or_else(|| format!("`{name}` is not a level; expected off, error, warn, info or debug"))
}
