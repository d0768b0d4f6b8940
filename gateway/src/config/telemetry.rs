//! `[telemetry]`, and the `OTEL_*` variables that fill in what it leaves out.

use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use toml::Spanned;

use super::error::Problem;
use super::{Endpoint, Environment, Secret, units};

const MAX_QUEUE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct TelemetrySettings {
    pub scrape_interval: Duration,
    pub otlp: Otlp,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Otlp {
    pub resource: Vec<(String, String)>,
    pub traces: Option<TraceExport>,
    pub metrics: Option<MetricExport>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TraceExport {
    pub to: Collector,
    pub sample_ratio: f64,
    /// Whether a caller's own decision stands in place of the ratio.
    pub follows_parent: bool,
    pub delay: Duration,
    /// Both in requests.
    pub queue: usize,
    pub batch: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MetricExport {
    pub to: Collector,
    pub interval: Duration,
    pub is_delta: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Collector {
    pub endpoint: Endpoint,
    /// Over HTTP. gRPC has paths of its own.
    pub path: String,
    pub transport: Transport,
    pub headers: HeaderMap,
    pub ca_file: Option<PathBuf>,
    pub timeout: Duration,
    pub gzip: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Transport {
    #[serde(rename = "http/protobuf")]
    Http,
    #[serde(rename = "grpc")]
    Grpc,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TelemetryEntry {
    #[serde(deserialize_with = "units::some_duration")]
    scrape_interval: Option<Duration>,
    otlp_endpoint: Option<Spanned<String>>,
    otlp_protocol: Option<Transport>,
    otlp_headers_env: Option<Spanned<String>>,
    service_name: Option<String>,
    sample_ratio: Option<Spanned<f64>>,
    traces: Option<bool>,
    metrics: Option<bool>,
}

/// The specification has an empty variable count as one that is not set.
struct Variables<'a>(Environment<'a>);

/// A variable's name without `OTEL_`, and its value.
struct Variable(String, String);

impl TelemetryEntry {
    pub fn resolve(self, environment: Environment<'_>) -> Result<TelemetrySettings, Problem> {
        let variables = Variables(environment);
        let is_off =
            variables.get("SDK_DISABLED").is_some_and(|it| it.1.eq_ignore_ascii_case("true"));
        Ok(TelemetrySettings {
            scrape_interval: self.scrape_interval.unwrap_or(Duration::from_secs(5)),
            otlp: if is_off { Otlp::default() } else { self.otlp(&variables)? },
        })
    }

    fn otlp(&self, variables: &Variables<'_>) -> Result<Otlp, Problem> {
        let traces = self.collector("TRACES", self.traces, variables)?;
        let metrics = self.collector("METRICS", self.metrics, variables)?;
        if traces.is_none() && metrics.is_none() {
            return Ok(Otlp::default());
        }
        let metrics = metrics.map(|to| {
            let preference = variables.get("EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE");
            let choices = [("cumulative", false), ("delta", true), ("lowmemory", true)];
            Ok::<_, Problem>(MetricExport {
                to,
                interval: milliseconds(variables.get("METRIC_EXPORT_INTERVAL"), 60_000)?,
                is_delta: one_of(preference, &choices)?.unwrap_or(false),
            })
        });
        let mut resource = vec![
            ("service.name".into(), "tacho".into()),
            ("service.version".into(), env!("CARGO_PKG_VERSION").into()),
        ];
        let given = variables.get("RESOURCE_ATTRIBUTES").map(|it| it.pairs()).transpose()?;
        let name = self.service_name.clone().or(variables.get("SERVICE_NAME").map(|it| it.1));
        for (key, value) in
            given.into_iter().flatten().chain(name.map(|it| ("service.name".into(), it)))
        {
            resource.retain(|(earlier, _)| *earlier != key);
            resource.push((key, value));
        }
        let traces = traces.map(|to| self.trace_export(to, variables)).transpose()?;
        Ok(Otlp { resource, traces, metrics: metrics.transpose()? })
    }

    fn trace_export(
        &self,
        to: Collector,
        variables: &Variables<'_>,
    ) -> Result<TraceExport, Problem> {
        const RATIO: &str = "expected a number from 0 to 1";
        let samplers = [
            ("always_on", (false, Some(1.0))),
            ("always_off", (false, Some(0.0))),
            ("traceidratio", (false, None)),
            ("parentbased_always_on", (true, Some(1.0))),
            ("parentbased_always_off", (true, Some(0.0))),
            ("parentbased_traceidratio", (true, None)),
        ];
        let (follows_parent, fixed) =
            one_of(variables.get("TRACES_SAMPLER"), &samplers)?.unwrap_or((true, Some(1.0)));
        let is_ratio = |it: &f64| (0.0..=1.0).contains(it);
        let sample_ratio = match (&self.sample_ratio, fixed, variables.get("TRACES_SAMPLER_ARG")) {
            (Some(own), ..) if is_ratio(own.get_ref()) => *own.get_ref(),
            (Some(own), ..) => {
                return Err(Problem::new(own.span(), format!("`sample_ratio`: {RATIO}")));
            }
            (None, None, Some(it)) => {
                it.1.parse().ok().filter(is_ratio).ok_or_else(|| it.wrong(RATIO))?
            }
            (None, fixed, _) => fixed.unwrap_or(1.0),
        };
        let queue = number(variables.get("BSP_MAX_QUEUE_SIZE"), 2_048, MAX_QUEUE)? as usize;
        let batch = number(variables.get("BSP_MAX_EXPORT_BATCH_SIZE"), 512, MAX_QUEUE)? as usize;
        let delay = milliseconds(variables.get("BSP_SCHEDULE_DELAY"), 5_000)?;
        Ok(TraceExport { to, sample_ratio, follows_parent, delay, queue, batch: batch.min(queue) })
    }

    /// `None` unless something asks for this signal, by name or by saying where to send it.
    fn collector(
        &self,
        signal: &str,
        is_on: Option<bool>,
        variables: &Variables<'_>,
    ) -> Result<Option<Collector>, Problem> {
        let own = |name: &str| variables.get(&format!("EXPORTER_OTLP_{signal}_{name}"));
        let option =
            |name: &str| own(name).or_else(|| variables.get(&format!("EXPORTER_OTLP_{name}")));
        let exporters = variables.get(&format!("{signal}_EXPORTER"));
        let is_on = is_on.or(exporters.map(|it| it.1.split(',').any(|name| name.trim() == "otlp")));
        if !is_on.unwrap_or(self.otlp_endpoint.is_some() || option("ENDPOINT").is_some()) {
            return Ok(None);
        }
        let transports = [("http/protobuf", Transport::Http), ("grpc", Transport::Grpc)];
        let transport = match self.otlp_protocol {
            Some(transport) => transport,
            None => one_of(option("PROTOCOL"), &transports)?.unwrap_or(Transport::Http),
        };
        let suffix = format!("/v1/{}", signal.to_lowercase());
        let (endpoint, path) = match (&self.otlp_endpoint, option("ENDPOINT")) {
            (Some(url), _) => place(url.get_ref(), &suffix)
                .map_err(|why| Problem::new(url.span(), format!("`otlp_endpoint`: {why}")))?,
            (None, Some(mut url)) => {
                if transport == Transport::Grpc && !url.1.contains("://") {
                    let is_plain =
                        option("INSECURE").is_some_and(|it| it.1.eq_ignore_ascii_case("true"));
                    url.1.insert_str(0, if is_plain { "http://" } else { "https://" });
                }
                let suffix = if own("ENDPOINT").is_some() { "" } else { &suffix };
                place(&url.1, suffix).map_err(|why| url.wrong(why))?
            }
            (None, None) => {
                let port = if transport == Transport::Grpc { 4317 } else { 4318 };
                place(&format!("http://localhost:{port}"), &suffix)
                    .map_err(Problem::in_environment)?
            }
        };
        let headers = match &self.otlp_headers_env {
            Some(name) => Secret::from_variable(name.get_ref(), variables.0)
                .and_then(|text| Ok(headers(text.expose())?))
                .map_err(|why| Problem::new(name.span(), format!("`otlp_headers_env`: {why}")))?,
            None => option("HEADERS")
                .map(|it| headers(&it.1).map_err(|why| it.wrong(why)))
                .transpose()?
                .unwrap_or_default(),
        };
        Ok(Some(Collector {
            endpoint,
            path,
            transport,
            headers,
            ca_file: option("CERTIFICATE").map(|it| it.1.into()),
            timeout: milliseconds(option("TIMEOUT"), 10_000)?,
            gzip: one_of(option("COMPRESSION"), &[("none", false), ("gzip", true)])?
                .unwrap_or(false),
        }))
    }
}

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<Variable> {
        let value = self.0(&format!("OTEL_{name}"))?;
        Some(Variable(name.into(), value.trim().into())).filter(|it| !it.1.is_empty())
    }
}

impl Variable {
    /// It does not repeat the value, which may hold a key.
    fn wrong(&self, why: impl std::fmt::Display) -> Problem {
        Problem::in_environment(format!("OTEL_{}: {why}", self.0))
    }

    fn pairs(&self) -> Result<Vec<(String, String)>, Problem> {
        pairs(&self.1).map_err(|why| self.wrong(why))
    }
}

fn one_of<T: Copy>(
    variable: Option<Variable>,
    choices: &[(&str, T)],
) -> Result<Option<T>, Problem> {
    let Some(variable) = variable else { return Ok(None) };
    let found = choices.iter().find(|(name, _)| variable.1.eq_ignore_ascii_case(name));
    let names = || Vec::from_iter(choices.iter().map(|it| it.0)).join(", ");
    found
        .map(|it| Some(it.1))
        .ok_or_else(|| variable.wrong(format_args!("expected one of {}", names())))
}

fn number(variable: Option<Variable>, default: u64, most: u64) -> Result<u64, Problem> {
    let Some(variable) = variable else { return Ok(default) };
    let number = variable.1.parse().ok().filter(|it| (1..=most).contains(it));
    number.ok_or_else(|| variable.wrong(format_args!("expected an integer from 1 to {most}")))
}

fn milliseconds(variable: Option<Variable>, default: u64) -> Result<Duration, Problem> {
    number(variable, default, i32::MAX as u64).map(Duration::from_millis)
}

/// With no `suffix`, the URL is used as it is.
fn place(url: &str, suffix: &str) -> Result<(Endpoint, String), &'static str> {
    let endpoint = url.parse()?;
    let uri: Uri = url.trim().parse().map_err(|_| "expected a URL")?;
    let path = if suffix.is_empty() { uri.path() } else { uri.path().trim_end_matches('/') };
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    Ok((endpoint, format!("{path}{suffix}{query}")))
}

fn pairs(text: &str) -> Result<Vec<(String, String)>, &'static str> {
    let decoded = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let pair =
        |pair: &str| pair.split_once('=').map(|(name, value)| (decoded(name), decoded(value)));
    let all = text.split(',').filter(|it| !it.trim().is_empty()).map(pair);
    all.collect::<Option<_>>().ok_or("expected name=value pairs with commas between them")
}

fn headers(text: &str) -> Result<HeaderMap, &'static str> {
    let header = |(name, value): (String, String)| {
        let mut value = HeaderValue::try_from(value).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::try_from(name).ok()?, value))
    };
    let all = pairs(text)?.into_iter().take(100).map(header);
    all.collect::<Option<_>>().ok_or("it has characters that a header cannot have")
}
