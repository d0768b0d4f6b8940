//! `[telemetry]`, and the `OTEL_*` variables that fill in what it leaves out.

use std::cell::RefCell;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use toml::Spanned;

use super::error::Problem;
use super::{BaseUrl, Environment, Secret, units};

const MAX_QUEUE: u64 = 1 << 20;

const BOOLEANS: [(&str, bool); 2] = [("true", true), ("false", false)];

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
    /// A warning for each variable that cannot be used.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TraceExport {
    pub to: CollectorSettings,
    pub sample_ratio: f64,
    /// Whether a caller's own decision stands in place of the ratio.
    pub follows_parent: bool,
    pub delay: Duration,
    /// The queue and the batch are counted in requests, not spans.
    pub queue: usize,
    pub batch: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MetricExport {
    pub to: CollectorSettings,
    pub interval: Duration,
    pub is_delta: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CollectorSettings {
    pub base_url: BaseUrl,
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

/// Reads `OTEL_*`. As the specification asks, an empty variable counts as not set, and so does one whose value
/// cannot be used, with a warning.
struct Variables<'a> {
    environment: Environment<'a>,
    warnings: RefCell<Vec<String>>,
}

impl TelemetryEntry {
    pub fn resolve(self, environment: Environment<'_>) -> Result<TelemetrySettings, Problem> {
        let variables = Variables { environment, warnings: RefCell::default() };
        let is_disabled = variables.one_of("SDK_DISABLED", &BOOLEANS).unwrap_or(false);
        let otlp = if is_disabled { Otlp::default() } else { self.otlp(&variables)? };
        Ok(TelemetrySettings {
            scrape_interval: self.scrape_interval.unwrap_or(Duration::from_secs(5)),
            otlp: Otlp { warnings: variables.warnings.into_inner(), ..otlp },
        })
    }

    fn otlp(&self, variables: &Variables<'_>) -> Result<Otlp, Problem> {
        let traces = self.collector("TRACES", self.traces, variables)?;
        let metrics = self.collector("METRICS", self.metrics, variables)?;
        if traces.is_none() && metrics.is_none() {
            return Ok(Otlp::default());
        }
        let is_delta = [("cumulative", false), ("delta", true), ("lowmemory", true)];
        let metrics = metrics.map(|to| MetricExport {
            to,
            interval: variables.milliseconds("METRIC_EXPORT_INTERVAL", 60_000),
            is_delta: variables
                .one_of("EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", &is_delta)
                .unwrap_or(false),
        });
        // Of attributes with the same key, the last one counts.
        let mut resource = vec![
            ("service.name".into(), "tacho".into()),
            ("service.version".into(), env!("CARGO_PKG_VERSION").into()),
        ];
        resource.extend(variables.parse("RESOURCE_ATTRIBUTES", pairs).unwrap_or_default());
        let name = self.service_name.clone().or_else(|| variables.get("SERVICE_NAME"));
        resource.extend(name.map(|name| ("service.name".into(), name)));
        let traces = traces.map(|to| self.trace_export(to, variables)).transpose()?;
        Ok(Otlp { resource, traces, metrics, warnings: Vec::new() })
    }

    fn trace_export(
        &self,
        to: CollectorSettings,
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
        let (follows_parent, fixed_ratio) =
            variables.one_of("TRACES_SAMPLER", &samplers).unwrap_or((true, Some(1.0)));
        let is_ratio = |ratio: &f64| (0.0..=1.0).contains(ratio);
        let sample_ratio = match &self.sample_ratio {
            Some(ratio) if is_ratio(ratio.get_ref()) => *ratio.get_ref(),
            Some(ratio) => {
                return Err(Problem::new(ratio.span(), format!("`sample_ratio`: {RATIO}")));
            }
            None => fixed_ratio
                .or_else(|| {
                    variables.parse("TRACES_SAMPLER_ARG", |text| {
                        text.parse().ok().filter(is_ratio).ok_or(RATIO)
                    })
                })
                .unwrap_or(1.0),
        };
        let queue = variables.number("BSP_MAX_QUEUE_SIZE", MAX_QUEUE).unwrap_or(2_048) as usize;
        let batch =
            variables.number("BSP_MAX_EXPORT_BATCH_SIZE", MAX_QUEUE).unwrap_or(512) as usize;
        let delay = variables.milliseconds("BSP_SCHEDULE_DELAY", 5_000);
        Ok(TraceExport { to, sample_ratio, follows_parent, delay, queue, batch: batch.min(queue) })
    }

    /// `None` unless something asks for this signal, by name or by saying where to send it.
    fn collector(
        &self,
        signal: &str,
        is_on: Option<bool>,
        variables: &Variables<'_>,
    ) -> Result<Option<CollectorSettings>, Problem> {
        // The name of an option's variable: the signal's own if that is set, or else the general one.
        let option = |name: &str| {
            let own = format!("EXPORTER_OTLP_{signal}_{name}");
            if variables.get(&own).is_some() { own } else { format!("EXPORTER_OTLP_{name}") }
        };
        let endpoint_variable = option("ENDPOINT");
        let has_endpoint =
            self.otlp_endpoint.is_some() || variables.get(&endpoint_variable).is_some();
        if !is_on
            .or_else(|| variables.names_otlp(&format!("{signal}_EXPORTER")))
            .unwrap_or(has_endpoint)
        {
            return Ok(None);
        }
        let transports = [("http/protobuf", Transport::Http), ("grpc", Transport::Grpc)];
        let transport = self
            .otlp_protocol
            .or_else(|| variables.one_of(&option("PROTOCOL"), &transports))
            .unwrap_or(Transport::Http);
        let suffix = format!("/v1/{}", signal.to_lowercase());
        let address = if let Some(url) = &self.otlp_endpoint {
            let problem = |why| Problem::new(url.span(), format!("`otlp_endpoint`: {why}"));
            Some(split_url(url.get_ref(), &suffix).map_err(problem)?)
        } else if has_endpoint {
            let suffix = if endpoint_variable.contains(signal) { "" } else { &suffix };
            let is_plain = variables.one_of(&option("INSECURE"), &BOOLEANS).unwrap_or(false);
            variables.parse(&endpoint_variable, |url| match transport {
                Transport::Grpc if !url.contains("://") => split_url(
                    &format!("{}://{url}", if is_plain { "http" } else { "https" }),
                    suffix,
                ),
                _ => split_url(url, suffix),
            })
        } else {
            let port = if transport == Transport::Grpc { 4317 } else { 4318 };
            split_url(&format!("http://localhost:{port}"), &suffix).ok()
        };
        // With an endpoint that cannot be used, nothing is sent: `localhost` is not where it was meant to go.
        let Some((base_url, path)) = address else { return Ok(None) };
        let headers = match &self.otlp_headers_env {
            Some(name) => Secret::from_variable(name.get_ref(), variables.environment)
                .and_then(|text| Ok(headers(text.expose())?))
                .map_err(|why| Problem::new(name.span(), format!("`otlp_headers_env`: {why}")))?,
            None => variables.parse(&option("HEADERS"), headers).unwrap_or_default(),
        };
        Ok(Some(CollectorSettings {
            base_url,
            path,
            transport,
            headers,
            ca_file: variables.get(&option("CERTIFICATE")).map(PathBuf::from),
            timeout: variables.milliseconds(&option("TIMEOUT"), 10_000),
            gzip: variables
                .one_of(&option("COMPRESSION"), &[("none", false), ("gzip", true)])
                .unwrap_or(false),
        }))
    }
}

impl Variables<'_> {
    /// `name` is without `OTEL_`.
    fn get(&self, name: &str) -> Option<String> {
        let value = (self.environment)(&format!("OTEL_{name}"))?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// The warning does not repeat the value, which may hold a key.
    fn parse<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        let warn = |why: &E| {
            let warning = format!("OTEL_{name} cannot be used: {why}");
            let mut warnings = self.warnings.borrow_mut();
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        };
        parse(&self.get(name)?).inspect_err(warn).ok()
    }

    fn one_of<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Option<T> {
        self.parse(name, |value| {
            let found = choices.iter().find(|(word, _)| value.eq_ignore_ascii_case(word));
            found.map(|&(_, choice)| choice).ok_or_else(|| {
                let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
                format!("expected one of {}", words.join(", "))
            })
        })
    }

    /// Whether a list of exporters has `otlp`. One that names only others turns the signal off.
    fn names_otlp(&self, name: &str) -> Option<bool> {
        let has_otlp = self.parse(name, |list| match list.to_lowercase() {
            list if list.split(',').any(|exporter| exporter.trim() == "otlp") => Ok(true),
            list if list == "none" => Ok(false),
            _ => Err("expected otlp or none, so this signal is not sent"),
        });
        self.get(name).map(|_| has_otlp == Some(true))
    }

    fn number(&self, name: &str, most: u64) -> Option<u64> {
        self.parse(name, |text| {
            let number = text.parse().ok().filter(|number| (1..=most).contains(number));
            number.ok_or_else(|| format!("expected an integer from 1 to {most}"))
        })
    }

    fn milliseconds(&self, name: &str, default: u64) -> Duration {
        Duration::from_millis(self.number(name, i32::MAX as u64).unwrap_or(default))
    }
}

/// The server, and the path with `suffix` added. With no `suffix`, the path is used as it is.
fn split_url(url: &str, suffix: &str) -> Result<(BaseUrl, String), &'static str> {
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
    let all = text.split(',').filter(|pair| !pair.trim().is_empty()).map(pair);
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
