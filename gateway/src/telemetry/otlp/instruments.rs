//! Counters and histograms, summed as requests end. Attributes come only from the configuration, the store and closed sets.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, Histogram, HistogramDataPoint, Metric, NumberDataPoint, Sum,
    number_data_point,
};
use parking_lot::Mutex;
use tacho_core::meter::receipt::{Receipt, TokenSource, Word};

use super::Trace;
use super::names::{self, Attributes};

/// Beyond it, what would be a new series is added to one that says so.
const MAX_SERIES: usize = 20_000;

/// So that an export can be cut into messages that a collector takes.
const POINTS_IN_A_PART: usize = 500;

const TOKENS: [f64; 14] = [
    1., 4., 16., 64., 256., 1024., 4096., 16384., 65536., 262144., 1048576., 4194304., 16777216.,
    67108864.,
];
const DURATIONS: [f64; 14] =
    [0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92];
const FIRST_TOKENS: [f64; 16] =
    [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0];
const GAPS: [f64; 13] = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Instrument {
    Requests,
    Refusals,
    Tokens,
    Cost,
    TokenUsage,
    CallDuration,
    RequestDuration,
    Ttft,
    Itl,
}

impl Instrument {
    /// Its name, its unit and, for a histogram, its bounds.
    fn definition(self) -> (&'static str, &'static str, &'static [f64]) {
        match self {
            Instrument::Requests => ("tacho.requests", "{request}", &[]),
            Instrument::Refusals => ("tacho.refusals", "{request}", &[]),
            Instrument::Tokens => ("tacho.tokens", "{token}", &[]),
            Instrument::Cost => ("tacho.cost", "{currency}", &[]),
            Instrument::TokenUsage => (names::TOKEN_USAGE, "{token}", &TOKENS),
            Instrument::CallDuration => (names::CALL_DURATION, "s", &DURATIONS),
            Instrument::RequestDuration => (names::REQUEST_DURATION, "s", &DURATIONS),
            Instrument::Ttft => (names::TTFT, "s", &FIRST_TOKENS),
            Instrument::Itl => (names::ITL, "s", &GAPS),
        }
    }
}

type AllSeries = HashMap<(Instrument, Labels), Series>;

pub(super) struct Instruments {
    currency: String,
    is_delta: bool,
    /// With the time since when they count.
    state: Mutex<(SystemTime, AllSeries)>,
}

/// The default is the series for what overflows.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Labels {
    tenant: Option<Arc<str>>,
    model: Option<Arc<str>>,
    upstream: Option<Arc<str>>,
    error: Option<Word>,
    operation: Option<&'static str>,
    provider: Option<&'static str>,
    outcome: Option<&'static str>,
    token_type: Option<&'static str>,
    source: Option<&'static str>,
}

#[derive(Clone, Default)]
struct Series {
    sum: f64,
    buckets: [u64; FIRST_TOKENS.len() + 1],
}

impl Instruments {
    pub fn new(currency: &str, is_delta: bool) -> Instruments {
        Instruments {
            currency: currency.into(),
            is_delta,
            state: Mutex::new((SystemTime::now(), HashMap::new())),
        }
    }

    pub fn refuse(&self, tenant: Option<&Arc<str>>, code: &'static str) {
        let labels =
            Labels { tenant: tenant.cloned(), error: Some(code.into()), ..Labels::default() };
        add(&mut self.state.lock().1, Instrument::Refusals, labels, Some(1.0));
    }

    pub fn record(&self, receipt: &Receipt, trace: &Trace) {
        let Receipt { latency, .. } = receipt;
        let seconds = |ms: Option<f64>| ms.map(|ms| ms / 1000.0);
        let labels = Labels {
            tenant: Some(receipt.tenant.clone()),
            model: Some(receipt.model.clone()),
            upstream: Some(receipt.upstream.clone()),
            operation: Some(names::operation(&receipt.route)),
            provider: trace.hops.last().map(|hop| hop.provider),
            ..Labels::default()
        };
        let ending =
            Labels { error: receipt.error.as_ref().map(|it| it.code.clone()), ..labels.clone() };
        let all = &mut self.state.lock().1;
        add(
            all,
            Instrument::Requests,
            Labels { outcome: Some(receipt.outcome.into()), ..ending.clone() },
            Some(1.0),
        );
        add(all, Instrument::RequestDuration, ending, seconds(latency.total_ms));
        for (attempt, hop) in receipt.attempts.iter().zip(&trace.hops) {
            let (upstream, provider) = (Some(attempt.upstream.clone()), Some(hop.provider));
            let labels =
                Labels { upstream, provider, error: attempt.error.clone(), ..labels.clone() };
            add(all, Instrument::CallDuration, labels, seconds(Some(attempt.ms)));
        }
        if receipt.is_performance_sample() {
            add(all, Instrument::Ttft, labels.clone(), seconds(latency.ttft_ms));
            add(all, Instrument::Itl, labels.clone(), seconds(latency.itl_ms.mean));
        }
        for (kind, count, source) in receipt.charged_tokens() {
            let (labels, count) =
                (Labels { token_type: Some(kind), ..labels.clone() }, Some(count as f64));
            if matches!(kind, "input" | "output") && source != TokenSource::Estimated {
                add(all, Instrument::TokenUsage, labels.clone(), count);
            }
            add(all, Instrument::Tokens, Labels { source: Some(source.into()), ..labels }, count);
        }
        let cost = receipt.charged_cost();
        add(all, Instrument::Cost, labels, cost.map(|it| it.billionths() as f64));
    }

    pub fn collect(&self) -> Vec<Metric> {
        let now = SystemTime::now();
        let (since, all) = match &mut *self.state.lock() {
            state if self.is_delta => std::mem::replace(state, (now, HashMap::new())),
            state => state.clone(),
        };
        let mut by_instrument = BTreeMap::<_, Vec<_>>::new();
        for ((instrument, labels), series) in all {
            by_instrument.entry(instrument).or_default().push((labels, series));
        }
        let times = [since, now]
            .map(|it| it.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64);
        let mut parts = Vec::new();
        for (instrument, all) in by_instrument {
            parts.extend(
                all.chunks(POINTS_IN_A_PART).map(|it| self.metric(instrument, it.into(), times)),
            );
        }
        parts
    }

    fn metric(
        &self,
        instrument: Instrument,
        all: Vec<(Labels, Series)>,
        [start_time_unix_nano, time_unix_nano]: [u64; 2],
    ) -> Metric {
        let (name, unit, bounds) = instrument.definition();
        let temporality = if self.is_delta {
            AggregationTemporality::Delta
        } else {
            AggregationTemporality::Cumulative
        };
        let total = |(labels, series): (Labels, Series)| {
            let (mut attributes, mut value) =
                (labels.attributes(), number_data_point::Value::AsInt(series.sum as i64));
            if instrument == Instrument::Cost {
                attributes.text("tacho.currency", &self.currency);
                value = number_data_point::Value::AsDouble(series.sum / 1e9);
            }
            NumberDataPoint {
                attributes: attributes.0,
                value: Some(value),
                start_time_unix_nano,
                time_unix_nano,
                ..Default::default()
            }
        };
        let histogram = |(labels, series): (Labels, Series)| HistogramDataPoint {
            attributes: labels.attributes().0,
            count: series.buckets.iter().sum(),
            sum: Some(series.sum),
            bucket_counts: series.buckets[..=bounds.len()].into(),
            explicit_bounds: bounds.into(),
            start_time_unix_nano,
            time_unix_nano,
            ..Default::default()
        };
        let (all, aggregation_temporality) = (all.into_iter(), temporality.into());
        let data = match bounds {
            [] => Data::Sum(Sum {
                data_points: all.map(total).collect(),
                aggregation_temporality,
                is_monotonic: true,
            }),
            _ => Data::Histogram(Histogram {
                data_points: all.map(histogram).collect(),
                aggregation_temporality,
            }),
        };
        Metric { name: name.into(), unit: unit.into(), data: Some(data), ..Metric::default() }
    }
}

fn add(all: &mut AllSeries, instrument: Instrument, labels: Labels, value: Option<f64>) {
    let Some(value) = value else { return };
    let mut key = (instrument, labels);
    if all.len() >= MAX_SERIES && !all.contains_key(&key) {
        key.1 = Labels::default();
    }
    let series = all.entry(key).or_default();
    series.sum += value;
    series.buckets[instrument.definition().2.partition_point(|&bound| bound < value)] += 1;
}

impl Labels {
    fn attributes(&self) -> Attributes {
        let mut attributes = Attributes::default();
        (attributes.some_text("tacho.tenant", self.tenant.as_deref()))
            .some_text(names::MODEL, self.model.as_deref())
            .some_text("tacho.upstream", self.upstream.as_deref())
            .some_text(names::ERROR, self.error.as_deref())
            .some_text(names::OPERATION, self.operation)
            .some_text(names::PROVIDER, self.provider)
            .some_text("tacho.outcome", self.outcome)
            .some_text(names::TOKEN_TYPE, self.token_type)
            .some_text("tacho.tokens.source", self.source)
            .add(
                "otel.metric.overflow",
                (*self == Labels::default()).then_some(Value::BoolValue(true)),
            );
        attributes
    }
}
