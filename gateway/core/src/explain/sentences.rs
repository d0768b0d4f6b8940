//! Puts one request into a few sentences. They name no other tenant's request.

use schemars::JsonSchema;
use serde::Serialize;

use crate::api::endpoint::Route;
use crate::meter::inference::{Cache, CacheCause, Stalls, UnknownReason};
use crate::meter::receipt::{AttemptRecord, Flag, Outcome, Receipt, TokenSource};

/// A shorter wait is only the gateway's own work.
const MIN_WAIT_MS: f64 = 1.0;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Sentence {
    pub topic: Topic,
    pub text: String,
    /// Whether it is inferred, and not measured.
    pub inference: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Outcome,
    Waits,
    Attempts,
    Time,
    Cache,
    Stalls,
    Cost,
}

impl Sentence {
    pub fn measured(topic: Topic, text: String) -> Sentence {
        Sentence { topic, text, inference: false }
    }

    pub fn inferred(topic: Topic, text: String) -> Sentence {
        Sentence { topic, text, inference: true }
    }
}

/// The sentences of a request that has ended, in the order of their topics.
pub fn of_receipt(receipt: &Receipt, currency: &str) -> Vec<Sentence> {
    let mut all = vec![Sentence::measured(Topic::Outcome, outcome(receipt))];
    all.push(Sentence::measured(
        Topic::Waits,
        waits(receipt.latency.budget_wait_ms, receipt.latency.queue_ms, receipt.load_ms()),
    ));
    let attempts =
        receipt.attempts.iter().enumerate().map(|(position, record)| attempt(position, record));
    all.extend(attempts.map(|text| Sentence::measured(Topic::Attempts, text)));
    all.extend(time(receipt).map(|text| Sentence::measured(Topic::Time, text)));
    if receipt.tokens.input.is_some()
        && Route::from_path(&receipt.route).is_some_and(Route::generates)
    {
        all.extend(cache(receipt, currency));
        all.push(match &receipt.stalls {
            Some(found) => Sentence::inferred(Topic::Stalls, stalls(found)),
            None => Sentence::measured(
                Topic::Stalls,
                "Stalls are unknown, since Tacho does not see all of this upstream's requests."
                    .into(),
            ),
        });
    }
    all.push(Sentence::measured(Topic::Cost, cost(receipt, currency)));
    all
}

pub fn waits(budget_wait_ms: Option<f64>, queue_ms: Option<f64>, load_ms: Option<f64>) -> String {
    let wait = |ms: Option<f64>, what: &str| {
        Some(format!("{} for {what}", duration(ms.filter(|ms| *ms >= MIN_WAIT_MS)?)))
    };
    let waits = [
        wait(budget_wait_ms, "room under its limits"),
        wait(queue_ms, "a slot at an upstream"),
        wait(load_ms, "the model to load"),
    ];
    match waits.into_iter().flatten().collect::<Vec<_>>() {
        none if none.is_empty() => "It did not wait in the gateway.".into(),
        some => format!("It waited {}.", some.join(", and ")),
    }
}

pub fn duration(ms: f64) -> String {
    match ms {
        ..999.5 => format!("{ms:.0} ms"),
        ..120_000.0 => format!("{:.1} s", ms / 1000.0),
        _ => format!("{:.1} min", ms / 60_000.0),
    }
}

/// With commas between thousands.
pub fn count(number: u64) -> String {
    match number {
        ..1_000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1_000), number % 1_000),
    }
}

fn outcome(receipt: &Receipt) -> String {
    let Receipt { model, served_model, .. } = receipt;
    let ending = match receipt.outcome {
        Outcome::Ok => "succeeded",
        Outcome::Cancelled => "was cancelled",
        Outcome::Failed => "failed",
        Outcome::Rejected => "had its reply rejected",
        Outcome::Interrupted => "was interrupted",
    };
    let after =
        receipt.latency.total_ms.map(|ms| format!(" after {}", duration(ms))).unwrap_or_default();
    let error =
        receipt.error.as_ref().map(|error| format!(", with {}", error.code)).unwrap_or_default();
    let served = if served_model == model {
        String::new()
    } else {
        format!(" It was served as '{served_model}'.")
    };
    format!("The request for '{model}' {ending}{after}{error}.{served}")
}

fn attempt(
    position: usize,
    AttemptRecord { upstream, reason, in_flight, status, ms, error, .. }: &AttemptRecord,
) -> String {
    let result = match (error, status) {
        (Some(code), Some(status)) => format!("ended with {code} (status {status})"),
        (Some(code), None) => format!("ended with {code}"),
        (None, _) => "was answered".into(),
    };
    format!(
        "Attempt {} went to '{upstream}' (reason: {reason}; other requests there: {in_flight}), and {result} after {}.",
        position + 1,
        duration(*ms)
    )
}

fn time(receipt: &Receipt) -> Option<String> {
    let mut text =
        format!("Its first token came after {}", duration(receipt.until_first_output_ms()?));
    if receipt.has_flag(Flag::ColdLoad) {
        text += ", which includes loading the model";
    } else if let Some(ms) = receipt.engine.prefill_ms {
        text += &format!(", of which the engine spent {} on the prompt", duration(ms));
    }
    if let Some(mean) = receipt.latency.itl_ms.mean {
        text += &format!(". Then a token came every {mean:.1} ms on average");
    }
    let gaps = receipt.attempts.iter().flat_map(|attempt| &attempt.long_gaps);
    if let Some(longest) = gaps.map(|gap| gap.ms).max_by(f64::total_cmp) {
        text += &format!(", and its longest gap was {}", duration(longest));
    }
    if receipt.has_flag(Flag::SlowClient) {
        text += ". The client read too slowly, and held the stream back";
    }
    Some(text + ".")
}

fn cache(receipt: &Receipt, currency: &str) -> Vec<Sentence> {
    let Some((input, cached)) = receipt.counted_input().zip(receipt.tokens.cached_input) else {
        let text = format!(
            "Whether the cache hit is unknown: {}.",
            UnknownReason::NoCachedCount.described()
        );
        return vec![Sentence::measured(Topic::Cache, text)];
    };
    let counted = format!("{} of its {} input tokens were cached.", count(cached), count(input));
    let inferred = receipt
        .cache
        .as_ref()
        .map(|cache| Sentence::inferred(Topic::Cache, cause(cache) + &loss(cache, currency)));
    [Sentence::measured(Topic::Cache, counted)].into_iter().chain(inferred).collect()
}

fn cause(cache: &Cache) -> String {
    let previous = cache
        .previous
        .map_or("its previous turn".into(), |id| format!("its previous turn, {}", id.as_str()));
    let missed = |why: &str| format!("The cache missed, because {why} {previous}.");
    match (cache.cause.parse(), cache.message) {
        (Ok(CacheCause::Hit), _) => "The cache had all that it could have had.".into(),
        (Ok(CacheCause::FirstTurn), _) => {
            "Tacho remembers no earlier turn of this conversation.".into()
        }
        (Ok(CacheCause::ToolsChanged), _) => missed("the tools differ from those of"),
        (Ok(CacheCause::SystemChanged), _) => missed("the system prompt differs from that of"),
        (Ok(CacheCause::MessageChanged), Some(position)) => {
            missed(&format!("message {position} (from 0) differs from that of"))
        }
        (Ok(CacheCause::MessageChanged), None) => missed("the prompt differs from that of"),
        (Ok(CacheCause::SettingsChanged), _) => {
            missed("a setting that changes the template differs from that of")
        }
        (Ok(CacheCause::Moved), _) => missed("it went to another engine than"),
        (Ok(CacheCause::EngineRestarted), _) => {
            missed("the engine has restarted or loaded the model again since")
        }
        (Ok(CacheCause::Evicted), _) => missed("the engine had evicted the prompt of"),
        (Ok(CacheCause::Unknown) | Err(_), _) => {
            let reason = cache.reason.as_ref().and_then(|reason| reason.parse().ok());
            format!(
                "Why no more was cached is unknown: {}.",
                reason.map_or("a later release recorded it", UnknownReason::described)
            )
        }
    }
}

fn loss(cache: &Cache, currency: &str) -> String {
    let Some(tokens) = cache.lost_tokens.filter(|tokens| *tokens > 0) else { return String::new() };
    let time = cache.lost_ms.map(|ms| format!(", in about {}", duration(ms))).unwrap_or_default();
    let money =
        cache.lost_cost.map(|cost| format!(", for {cost} {currency} more")).unwrap_or_default();
    format!(" {} tokens were computed again{time}{money}.", count(tokens))
}

fn stalls(stalls: &Stalls) -> String {
    let positive = |ms: Option<f64>| ms.filter(|ms| *ms > 0.0).map(duration);
    let mut text = match (stalls.ms, positive(stalls.ms)) {
        (None, _) => {
            "Whether it stalled is unknown, since too few of its tokens were timed.".into()
        }
        (_, Some(time)) => {
            format!("Its stream stood still for {time} during other requests' prefills.")
        }
        (_, None) => "No other request's prefill stalled it.".into(),
    };
    if let Some(time) = positive(stalls.unexplained_ms) {
        text += &format!(" Gaps of {time} in all are unexplained.");
    }
    if let Some(time) = positive(stalls.caused_ms) {
        text += &format!(" Its own prefill stalled other streams for {time} in all.");
    }
    text
}

fn cost(receipt: &Receipt, currency: &str) -> String {
    let estimated = if receipt.tokens.source == Some(TokenSource::Estimated) {
        ", by an estimate of its tokens"
    } else {
        ""
    };
    match (receipt.charged_cost(), receipt.price) {
        (Some(cost), _) => {
            let line = |line: &crate::pricing::Line| {
                format!("{} for {} {}", line.cost, line.quantity, line.unit)
            };
            let lines: Vec<String> = receipt.lines.iter().map(line).collect();
            let detail =
                if lines.is_empty() { String::new() } else { format!(": {}", lines.join(", ")) };
            format!("It cost {cost} {currency}{estimated}{detail}.")
        }
        (None, Some(_)) => "Nothing was charged.".into(),
        (None, None) => "Its cost is unknown, since the model has no price.".into(),
    }
}
