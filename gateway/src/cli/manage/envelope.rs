//! `tacho envelope`.

use serde_json::Value;

use super::client::Target;
use super::table::{Column, Table, cell, items, plain};
use super::{Common, ModelAndUpstream, Period};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho envelope
  tacho envelope --upstream gpu-1 --from 2026-12-01")]
pub struct Options {
    #[command(flatten)]
    of: ModelAndUpstream,
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    common: Common,
}

pub fn run(Options { of, period, common }: Options) -> anyhow::Result<()> {
    let target = of.narrowing(Target::new(&["envelope"]));
    let all = common.connect()?.get(&period.narrowing(target))?;
    common.show(&all, |all| {
        let mut parts = items(&all["data"]).iter().map(describe).collect::<Vec<_>>();
        if all["truncated"] == true {
            let from = cell(&all["from"]);
            parts.push(format!("Requests from before {from} are left out: they are older than the upgrade, and have not been added up."));
        } else if parts.is_empty() {
            parts.push("No request matches in that time.".into());
        }
        parts.join("\n\n")
    });
    Ok(())
}

fn describe(envelope: &Value) -> String {
    let mut rows = Vec::new();
    let mut add = |name: String, spread: &Value, scale: f64| {
        let Some(spread) = spread.as_object() else { return };
        let scaled =
            |(key, value): (&String, &Value)| match value.as_f64().filter(|_| key != "samples") {
                Some(figure) => (key.clone(), (figure * scale).into()),
                None => (key.clone(), value.clone()),
            };
        rows.push(Value::Object(
            spread.iter().map(scaled).chain([("name".into(), name.into())]).collect(),
        ));
    };
    for decode in items(&envelope["decode"]) {
        add(format!("Tokens/s by {}", cell(&decode["method"])), &decode["tokens_per_second"], 1.0);
    }
    let prefill = &envelope["prefill"];
    let lengths = match (&prefill["min_tokens"], &prefill["max_tokens"]) {
        (least, most) if least == most => most.to_string(),
        (least, most) => format!("{least} to {most}"),
    };
    add(format!("Prefill tokens/s, {lengths} uncached"), &prefill["tokens_per_second"], 1.0);
    add("TTFT ms".into(), &envelope["ttft_ms"], 1.0);
    add("Wait ms, all outcomes".into(), &envelope["wait_ms"], 1.0);
    add("ITL ms".into(), &envelope["itl_ms"], 1.0);
    add("Draft acceptance %".into(), &envelope["draft_acceptance"], 100.0);

    let [model, upstream, requests, cancelled, unanswered] =
        ["model", "upstream", "requests", "cancelled", "unanswered"]
            .map(|field| plain(&cell(&envelope[field])));
    let reuse = envelope["prefix_reuse"]
        .as_f64()
        .map(|share| format!(" Prefix reuse: {:.1}%.", share * 100.0));
    let heading = format!(
        "{model} on {upstream}. Requests: {requests}. Cancelled: {cancelled}. Unanswered: {unanswered}.{}",
        reuse.unwrap_or_default()
    );
    let figures = ["samples", "min", "p5", "p50", "p95", "max"]
        .map(|field| Column::figure(&field.to_uppercase(), &format!("/{field}")));
    if rows.is_empty() {
        heading
    } else {
        format!(
            "{heading}\n{}",
            Table::new([Column::text("", "/name")].into_iter().chain(figures)).lines(&rows)
        )
    }
}
