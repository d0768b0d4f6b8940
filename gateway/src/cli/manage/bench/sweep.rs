//! Loads any server at one concurrency after another. It needs no gateway, and stores nothing.

use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tacho_core::api::error::ApiError;
use tacho_core::explain::slo::Slo;
use tacho_core::meter::receipt::Method;
use tacho_core::meter::spread::{Samples, share};
use tacho_core::meter::time::{milliseconds, rounded};

use crate::cli::manage::Common;
use crate::cli::manage::table::{Column, cell, items, percent, plain, table};
use crate::cli::source::environment;
use crate::config::{Config, Secret};
use crate::upstream::{Measured, ModelRegistry, Upstream, Workload};

#[derive(clap::Args)]
#[group(id = "sweep")]
#[command(next_help_heading = "A sweep of any server")]
pub struct Options {
    /// The base URL of an engine or a gateway
    #[arg(long, value_name = "URL")]
    pub url: Option<String>,
    /// The variable that holds its key
    #[arg(long, value_name = "VAR", requires = "url")]
    key_env: Option<String>,
    /// How many requests run at once, at each level
    #[arg(
        long,
        value_name = "N,N",
        value_delimiter = ',',
        default_value = "1,2,4,8",
        requires = "url"
    )]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=512))]
    concurrency: Vec<u32>,
    /// A level has so many times as many requests as run at once
    #[arg(long, value_name = "N", default_value_t = 3, requires = "url")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// The length of each prompt. A word is about a token
    #[arg(long, value_name = "N", default_value_t = 128, requires = "url")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=200_000))]
    prompt_words: u32,
    /// Find the highest level at which 95% of requests have their first token within this time
    #[arg(long, value_name = "MS", requires = "url")]
    ttft_ms: Option<f64>,
    /// The same for the mean time between tokens. With both, a request must meet both
    #[arg(long, value_name = "MS", requires = "url")]
    itl_ms: Option<f64>,
}

pub(super) async fn run(
    options: Options,
    model: Option<String>,
    max_tokens: u32,
    common: &Common,
) -> anyhow::Result<()> {
    let has_slo = options.ttft_ms.or(options.itl_ms).is_some();
    let slo = has_slo.then(|| Slo::new(options.ttft_ms, options.itl_ms, None)).transpose();
    let slo = slo.map_err(|_| anyhow!("--ttft-ms and --itl-ms must be above zero"))?;
    let upstream = &*connect(&options).await?.upstreams[0].clone();
    let listed = || {
        super::only_model(upstream.listed_models().iter().map(|model| model.id.clone()).collect())
    };
    let model = model.map_or_else(listed, Ok)?;
    let workload = Workload { prompt_words: options.prompt_words, max_tokens };

    let total = options.concurrency.iter().map(|at_once| u64::from(at_once * options.rounds)).sum();
    let style =
        ProgressStyle::with_template("{msg:12} {wide_bar} {pos}/{len} requests, {elapsed}")?;
    let bar = ProgressBar::new(total).with_style(style).with_message("Warming up");
    bar.tick();
    // The first request may load the model.
    let warm_up =
        upstream.measure(&model, Workload { max_tokens: max_tokens.min(8), ..workload }).await;
    warm_up.map_err(|error| anyhow!("{}", plain(&error.message)))?;
    let mut levels = Vec::new();
    for &at_once in &options.concurrency {
        bar.set_message(format!("{at_once} at once"));
        let calls = stream::iter(0..at_once * options.rounds);
        let began = Instant::now();
        let calls =
            calls.map(|_| upstream.measure(&model, workload)).buffer_unordered(at_once as usize);
        let results: Vec<_> = calls.inspect(|_| bar.inc(1)).collect().await;
        levels.push(level(at_once, &results, began.elapsed(), slo));
    }
    bar.finish_and_clear();

    let first_error = levels.iter().find_map(|level| level["first_error"].as_str().map(plain));
    let holds =
        |level: &&Value| slo.is_some_and(|slo| level["goodput"].as_f64() >= Some(slo.target));
    let holds_at =
        levels.iter().filter(holds).filter_map(|level| level["concurrency"].as_u64()).max();
    common.show(&json!({"model": model, "data": levels, "holds_at": holds_at}), |report| {
        let goodput = Column::of("GOODPUT", |level| percent(&level["goodput"])).aligned_right();
        let verdict = match holds_at {
            Some(level) => format!("\nThe highest level that meets the objective is {level}."),
            None if has_slo => "\nNo level meets the objective.".into(),
            None => String::new(),
        };
        table(columns().into_iter().chain(has_slo.then_some(goodput)), report) + &verdict
    });
    first_error.map_or(Ok(()), |error| {
        bail!("some requests failed, and are in no figure but goodput. {error}")
    })
}

async fn connect(options: &Options) -> anyhow::Result<ModelRegistry> {
    // Parsed here because clap would repeat a URL that has a key in it.
    let endpoint = options
        .url
        .as_deref()
        .unwrap_or_default()
        .parse()
        .map_err(|why| anyhow!("--url: {why}"))?;
    let key = options.key_env.as_ref().map(|name| Secret::from_variable(name, &environment));
    let mut config = Config::parse(b"", &|_| None)?;
    config.add_upstream(endpoint, key.transpose().map_err(|why| anyhow!("--key-env: {why}"))?);
    let registry = ModelRegistry::new(&config, None)?;
    let upstream: &Upstream = &registry.upstreams[0];
    upstream.look_up().await;
    match &upstream.discover(Duration::ZERO).await.problem {
        Some(error) if error.code.is_lack_of_connection() => bail!("{}", plain(&error.message)),
        Some(error) => eprintln!("{}", plain(&error.message)),
        None => {}
    }
    Ok(registry)
}

fn level(
    concurrency: u32,
    results: &[Result<Measured, ApiError>],
    wall: Duration,
    slo: Option<Slo>,
) -> Value {
    let measured = || results.iter().flatten();
    let spread = |figure: &dyn Fn(&Measured) -> Option<f64>| {
        measured().filter_map(figure).collect::<Samples>().spread()
    };
    let speed = |method: Method| {
        let speed = |measured: &Measured| {
            measured
                .reading
                .speed
                .tokens_per_second
                .filter(|_| measured.reading.speed.method == Some(method))
        };
        spread(&speed).map(|spread| json!({"method": method, "tokens_per_second": spread}))
    };
    let output: u64 = measured().filter_map(|measured| measured.reading.tokens.output).sum();
    let errors = || results.iter().filter_map(|result| result.as_ref().err());
    let goodput = |slo: Slo| {
        let meets = |Measured { reading, .. }: &&Measured| {
            reading.ttft.is_some_and(|(ttft_ms, _)| {
                slo.is_met_by(ttft_ms, reading.itl_ms.mean.unwrap_or(0.0))
            })
        };
        share(measured().filter(meets).count() as f64, results.len() as f64)
    };
    json!({
        "concurrency": concurrency,
        "requests": results.len(),
        "errors": errors().count(),
        "first_error": errors().next().map(|error| &error.message),
        "goodput": slo.and_then(goodput),
        "output_tokens": output,
        "ms": milliseconds(wall),
        "total_tokens_per_second": (output > 0).then(|| rounded(output as f64 / wall.as_secs_f64())),
        "decode": Method::ALL.into_iter().filter_map(speed).collect::<Vec<_>>(),
        "ttft_ms": spread(&|measured| measured.reading.ttft.map(|(ms, _)| ms)),
        "itl_ms": spread(&|measured| measured.reading.itl_ms.mean),
        "total_ms": spread(&|measured| Some(milliseconds(measured.clock.ended - measured.clock.sent))),
    })
}

fn columns() -> [Column<'static>; 9] {
    let each = |speed: &Value| {
        format!("{} ({})", cell(&speed["tokens_per_second"]["p50"]), cell(&speed["method"]))
    };
    [
        Column::figure("AT ONCE", "/concurrency"),
        Column::figure("REQUESTS", "/requests"),
        Column::figure("ERRORS", "/errors"),
        Column::figure("TOKENS/S IN ALL", "/total_tokens_per_second"),
        Column::figure("TTFT MS P50", "/ttft_ms/p50"),
        Column::figure("TTFT MS P95", "/ttft_ms/p95"),
        Column::figure("ITL MS P50", "/itl_ms/p50"),
        Column::figure("ITL MS P95", "/itl_ms/p95"),
        Column::of("TOKENS/S EACH, P50", move |level| {
            items(&level["decode"]).iter().map(each).collect::<Vec<_>>().join(", ")
        }),
    ]
}
