//! Meter providers that export to the collector at intervals.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry_otlp::MetricExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider, Temporality};
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use super::collector::Collector;
use super::instruments::NewProvider;
use crate::config::MetricExport;

/// The one exporter that all providers take turns on. Their threads have no runtime, so it brings its own.
#[derive(Clone)]
struct SharedExporter {
    exporter: Arc<Mutex<MetricExporter>>,
    collector: Arc<Collector>,
    temporality: Temporality,
    runtime: Handle,
}

pub(super) fn providers(
    settings: &MetricExport,
    collector: Arc<Collector>,
    resource: Resource,
    runtime: Handle,
) -> anyhow::Result<NewProvider> {
    let temporality = if settings.is_delta { Temporality::Delta } else { Temporality::Cumulative };
    let exporter = Arc::new(Mutex::new(collector.metric_exporter(temporality)?));
    let shared = SharedExporter { exporter, collector, temporality, runtime };
    let interval = settings.interval;
    Ok(Box::new(move || {
        let reader = PeriodicReader::builder(shared.clone()).with_interval(interval).build();
        SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(reader).build()
    }))
}

impl PushMetricExporter for SharedExporter {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.runtime.block_on(async {
            let exporter = self.exporter.lock().await;
            self.collector.export(|| exporter.export(metrics)).await
        })
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    /// Other providers may still need the exporter.
    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        self.temporality
    }
}
