//! The SDK's exporters, set up on the gateway's own connections, with their failures counted and logged.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{
    Compression, MetricExporter, Protocol, RetryPolicy, SpanExporter, WithExportConfig,
    WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::Temporality;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::watch;
use tonic::metadata::MetadataMap;

use crate::config::{CollectorSettings, Transport};
use crate::net::tls::SystemRoots;
use crate::net::{self, Client, Connector, ProxyChoice};

const RETRIES: usize = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(400);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// The SDK's time-out covers an export with all its retries. Each call has the configured one, and the number of
/// retries bounds the whole.
const NO_DEADLINE: Duration = Duration::MAX;

/// At shutdown, an export may be in a back-off that outlasts the process. After this long, it is begun again.
const LAST_TRY_AFTER: Duration = Duration::from_secs(1);

const MAX_IDLE: Duration = Duration::from_secs(90);
const MAX_REPLY_BYTES: usize = 64 << 10;

/// Where one signal is sent. It takes one export at a time.
pub(super) struct Collector {
    settings: CollectorSettings,
    signal: &'static str,
    failed_calls: Counter,
    calls_in_export: AtomicU64,
    /// Why the latest call failed, where that is known. The SDK tells nothing until its last retry has failed.
    last_failure: Mutex<Option<String>>,
    is_failing: AtomicBool,
    /// Its sender is dropped at shutdown.
    stopped: watch::Receiver<()>,
}

struct OverHttp {
    collector: Arc<Collector>,
    client: Client,
}

impl Collector {
    pub fn new(
        signal: &'static str,
        settings: &CollectorSettings,
        failed_calls: &Counter,
        stopped: watch::Receiver<()>,
    ) -> Arc<Collector> {
        Arc::new(Collector {
            settings: settings.clone(),
            signal,
            failed_calls: failed_calls.clone(),
            calls_in_export: AtomicU64::new(0),
            last_failure: Mutex::default(),
            is_failing: AtomicBool::new(false),
            stopped,
        })
    }

    pub fn span_exporter(self: &Arc<Self>) -> anyhow::Result<SpanExporter> {
        let builder = SpanExporter::builder();
        Ok(match self.settings.transport {
            Transport::Http => self.over_http(builder.with_http())?.build()?,
            Transport::Grpc => self.over_grpc(builder.with_tonic())?.build()?,
        })
    }

    pub fn metric_exporter(
        self: &Arc<Self>,
        temporality: Temporality,
    ) -> anyhow::Result<MetricExporter> {
        let builder = MetricExporter::builder().with_temporality(temporality);
        Ok(match self.settings.transport {
            Transport::Http => self.over_http(builder.with_http())?.build()?,
            Transport::Grpc => self.over_grpc(builder.with_tonic())?.build()?,
        })
    }

    /// Runs the export that `start` begins, counts its failed calls, and logs when failures begin and end.
    pub async fn export<F: Future<Output = OTelSdkResult>>(
        &self,
        start: impl Fn() -> F,
    ) -> OTelSdkResult {
        let mut stopped = self.stopped.clone();
        let began_before_shutdown = stopped.has_changed().is_ok();
        let time_for_last_try = async {
            let _ = stopped.changed().await;
            tokio::time::sleep(LAST_TRY_AFTER).await;
        };
        let result = tokio::select! {
            result = start() => result,
            () = time_for_last_try, if began_before_shutdown => start().await,
        };
        self.calls_in_export.store(0, Ordering::Relaxed);
        match &result {
            Err(error) => self.note_failure(Some(error.to_string())),
            Ok(()) if self.is_failing.swap(false, Ordering::Relaxed) => {
                tracing::info!("{self} takes them again");
            }
            Ok(()) => {}
        }
        result
    }

    fn note_failure(&self, sdk_error: Option<String>) {
        self.failed_calls.inc();
        if let Some(cause) = self.last_failure.lock().take().or(sdk_error)
            && !self.is_failing.swap(true, Ordering::Relaxed)
        {
            tracing::warn!("{self} does not take them: {cause}");
        }
    }

    fn over_http<B: WithExportConfig + WithHttpConfig>(
        self: &Arc<Self>,
        builder: B,
    ) -> anyhow::Result<B> {
        let client = Client::new(self.connector(Connector::HTTP1)?, MAX_IDLE);
        let builder = builder
            .with_protocol(Protocol::HttpBinary)
            // `OverHttp` knows the server, and takes only the path from this.
            .with_endpoint(format!("http://collector.invalid{}", self.settings.path))
            .with_timeout(NO_DEADLINE)
            .with_retry_policy(retry_policy())
            .with_http_client(OverHttp { collector: self.clone(), client });
        Ok(if self.settings.gzip { builder.with_compression(Compression::Gzip) } else { builder })
    }

    /// It must be called within the runtime that is to carry the connection.
    fn over_grpc<B: WithExportConfig + WithTonicConfig>(
        self: &Arc<Self>,
        builder: B,
    ) -> anyhow::Result<B> {
        let connector = Arc::new(self.connector(&["h2"])?);
        let collector = self.clone();
        let connect = tower::service_fn(move |_: Uri| {
            let connector = connector.clone();
            let collector = collector.clone();
            async move {
                let opened = connector.open(false).await;
                *collector.last_failure.lock() = opened.as_ref().err().map(ToString::to_string);
                opened.map(|opened| TokioIo::new(opened.socket))
            }
        });
        let channel = tonic::transport::Endpoint::from(self.settings.base_url.origin())
            .user_agent(net::USER_AGENT)?
            .connect_timeout(self.settings.timeout)
            .timeout(self.settings.timeout)
            // A call that times out leaves its connection open, so only a ping finds that the connection is dead.
            .http2_keep_alive_interval(self.settings.timeout / 3)
            .keep_alive_timeout(self.settings.timeout / 2)
            .connect_with_connector_lazy(connect);
        let collector = self.clone();
        let builder = builder
            .with_timeout(NO_DEADLINE)
            .with_retry_policy(retry_policy())
            .with_channel(channel)
            .with_interceptor(move |mut request: tonic::Request<()>| {
                *request.metadata_mut() = MetadataMap::from_headers(collector.begin_call());
                Ok(request)
            });
        Ok(if self.settings.gzip { builder.with_compression(Compression::Gzip) } else { builder })
    }

    /// Returns the headers of the call. They replace those that the SDK adds from `OTEL_EXPORTER_OTLP_HEADERS`,
    /// which may hold another collector's key if the file names a variable of its own.
    fn begin_call(&self) -> http::HeaderMap {
        let is_retry = self.calls_in_export.fetch_add(1, Ordering::Relaxed) > 0;
        if is_retry {
            self.note_failure(None);
        }
        self.settings.headers.clone()
    }

    fn connector(&self, alpn_protocols: &[&str]) -> anyhow::Result<Connector> {
        let CollectorSettings { base_url, ca_file, .. } = &self.settings;
        let roots = SystemRoots::default();
        Connector::new(
            base_url.origin(),
            ca_file.as_deref(),
            alpn_protocols,
            &ProxyChoice::Direct,
            &roots,
        )
        .map_err(anyhow::Error::msg)
    }
}

impl std::fmt::Display for Collector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "the collector of {} at {}",
            self.signal,
            self.settings.base_url.authority()
        )
    }
}

fn retry_policy() -> RetryPolicy {
    RetryPolicy::default()
        .with_max_retries(RETRIES)
        .with_initial_delay(FIRST_BACKOFF)
        .with_max_delay(MAX_BACKOFF)
}

#[async_trait::async_trait]
impl HttpClient for OverHttp {
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let mut from_sdk = std::mem::replace(request.headers_mut(), self.collector.begin_call());
        for name in [CONTENT_TYPE, CONTENT_ENCODING] {
            request.headers_mut().extend(from_sdk.remove(&name).map(|value| (name, value)));
        }
        let response =
            self.client.fetch(request, self.collector.settings.timeout, MAX_REPLY_BYTES).await;
        *self.collector.last_failure.lock() = match &response {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(format!("it answered {}", response.status())),
            Err(error) => Some(error.to_string()),
        };
        Ok(response?)
    }
}

impl std::fmt::Debug for OverHttp {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("OverHttp")
    }
}
