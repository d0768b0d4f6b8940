//! Meters a reply that passes unread: a transcript, sound, images, a moderation or a compaction.
//!
//! Such a reply may report tokens, seconds or nothing. The request is charged for what the model is priced by, and
//! what the reply leaves out is measured or estimated.

use std::time::Instant;

use super::receipt::{Flag, TokenSource, Tokens, TtftSource};
use super::time::milliseconds;
use super::{Clock, Reading};
use crate::api::counts::Count;
use crate::api::dialect::Dialect;
use crate::api::endpoint::Billing;
use crate::api::estimate::TokenEstimate;
use crate::api::request::Request;
use crate::pricing::{Quantities, Quantity, RateCard, Unit};
use crate::wire::json::{Kind, Value};

/// The field that holds encoded speech in a reply or an event: OpenAI's, and Mistral's.
pub const AUDIO_FIELDS: [&str; 2] = ["audio", "audio_data"];

pub struct OpaqueMeter {
    billing: Billing,
    /// What the request itself shows of its unit.
    measured: Option<(Unit, Quantity)>,
    estimated_input: u64,
    estimated_media_output: u64,
    prices: Prices,
    /// Whether an upstream's own count of seconds is what it bills, however it rounds.
    bills_own_seconds: bool,
    /// The tokens that the reply has reported, by unit. `None` until it has.
    tokens: Option<Quantities>,
    seconds: Option<Quantity>,
    images: u64,
    transcript: TokenEstimate,
    first_output: Option<Instant>,
}

/// What the model's rate card has rates for.
#[derive(Default)]
struct Prices {
    tokens: bool,
    unit: bool,
    /// The kinds of token that this route's input and output are, where the card has rates for them.
    media_input: Option<Unit>,
    media_output: Option<Unit>,
}

impl OpaqueMeter {
    pub fn new(request: &Request, dialect: &Dialect, card: Option<&RateCard>) -> OpaqueMeter {
        let measured = request.measured();
        let unit = measured.map(|(unit, _)| unit);
        let prices = card.map(|card| {
            let priced = |unit| card.has_rate_for(unit).then_some(unit);
            Prices {
                tokens: card.charges_for_tokens(),
                unit: unit.and_then(priced).is_some(),
                media_input: priced(Unit::AudioInput).filter(|_| unit == Some(Unit::Second)),
                media_output: match unit {
                    Some(Unit::Character) => priced(Unit::AudioOutput),
                    Some(Unit::Image) => priced(Unit::ImageOutput),
                    _ => None,
                },
            }
        });
        OpaqueMeter {
            billing: request.route.endpoint().billing,
            measured,
            estimated_input: request.prompt_size_with_files().estimated_tokens,
            estimated_media_output: request.estimated_media_output(),
            prices: prices.unwrap_or_default(),
            bills_own_seconds: !dialect.is_engine(),
            tokens: None,
            seconds: None,
            images: 0,
            transcript: TokenEstimate::NONE,
            first_output: None,
        }
    }

    /// Notes sound, or a transcript that is not JSON.
    pub fn observe_bytes(&mut self, bytes: &[u8], at: Instant) {
        self.first_output.get_or_insert(at);
        if self.billing == Billing::Measured(Unit::Second) {
            self.transcript += TokenEstimate::of_text(bytes);
        }
    }

    /// Notes a whole reply or an event, and tells whether it has output.
    pub fn observe(&mut self, reply: Value<'_>, at: Instant) -> bool {
        let [openai, mistral] = AUDIO_FIELDS;
        let [kind, usage, duration, text, delta, choices, audio, audio_data, image, data, results] =
            reply.pick([
                "type", "usage", "duration", "text", "delta", "choices", openai, mistral,
                "b64_json", "data", "results",
            ]);
        // vLLM streams a transcript as a chat.
        let of_choice =
            choices.items().next().map_or(Value::NULL, |choice| choice.get("delta").get("content"));
        self.transcript +=
            TokenEstimate::of_text(delta.inner()) + TokenEstimate::of_text(of_choice.inner());
        self.transcript = self.transcript.max(TokenEstimate::of_text(text.inner()));

        let completes_an_image = kind.inner().ends_with(b".completed") && image.is_truthy();
        self.images += u64::from(completes_an_image) + data.items().count() as u64;
        // Each image of a stream has a count of its own.
        self.note_tokens(usage, completes_an_image);
        let as_number = |value: Value<'_>| value.as_f64().or_else(|| value.as_str()?.parse().ok());
        let seconds = usage
            .pick(["seconds", "prompt_audio_seconds"])
            .into_iter()
            .chain([duration])
            .find_map(as_number);
        let is_plausible = |seconds: &f64| *seconds > 0.0 && *seconds <= f64::from(u32::MAX);
        self.seconds = seconds.filter(is_plausible).map(Quantity::nearest).or(self.seconds);

        let has_output = [text, delta, of_choice, audio, audio_data, image, data, results]
            .into_iter()
            .any(Value::is_truthy);
        if has_output {
            self.first_output.get_or_insert(at);
        }
        has_output
    }

    /// Whether a reply that has ended lacks the images or the transcript that it was for.
    pub fn lacks_results(&self, reply: Option<Value<'_>>) -> bool {
        match self.billing {
            Billing::Measured(Unit::Image) => self.images == 0,
            Billing::Measured(Unit::Second) => {
                reply.is_some_and(|reply| reply.get("text").kind() != Kind::String)
            }
            Billing::Measured(_) => self.first_output.is_none(),
            _ => false,
        }
    }

    /// The figures of a reply that has ended. `None` if it had to report its tokens, and did not.
    pub fn complete(&self, clock: Clock) -> Option<Reading> {
        (self.billing != Billing::Reported || self.tokens.is_some())
            .then(|| self.reading(clock, true))
    }

    /// The figures of a reply that was cut short, which is charged for all that was asked.
    pub fn partial(&self, clock: Clock) -> Reading {
        self.reading(clock, false)
    }

    fn reading(&self, clock: Clock, has_ended: bool) -> Reading {
        let waited =
            self.first_output.map(|at| milliseconds(at.saturating_duration_since(clock.started)));
        let mut reading =
            Reading { ttft: waited.map(|ms| (ms, TtftSource::Gateway)), ..Reading::default() };
        if self.billing == Billing::Nothing {
            return reading;
        }
        let reported = self.tokens.clone().filter(|_| has_ended);
        let is_by_tokens = self.prices.tokens && (reported.is_some() || !self.prices.unit);
        let unit = self.unit(has_ended).filter(|_| !is_by_tokens);
        let tokens = match reported {
            // No tokens were held for a request that is charged by its unit, so they could pass a budget.
            _ if unit.is_some() => None,
            Some(tokens) => Some((tokens, TokenSource::Usage)),
            None => {
                reading.flags.extend(
                    [Flag::InputEstimated]
                        .into_iter()
                        .chain(has_ended.then_some(Flag::UsageMissing)),
                );
                Some((self.estimated_tokens(), TokenSource::Estimated))
            }
        };
        let mut quantities = Quantities::default();
        if let Some((counts, source)) = tokens {
            let count = |unit| counts[unit].as_f64() as u64;
            reading.tokens = Tokens {
                input: Some(count(Unit::Input)),
                cached_input: Some(count(Unit::CachedInput)).filter(|&cached| cached > 0),
                output: Some(count(Unit::Output)),
                source: Some(source),
                ..Tokens::default()
            };
            quantities = counts;
        }
        if let Some((unit, quantity, is_measured)) = unit {
            quantities[unit] = quantity;
            reading.flags.extend(is_measured.then_some(Flag::UsageMeasured));
        }
        reading.quantities = Some(Box::new(quantities));
        reading
    }

    /// The route's unit, how much of it was used, and whether that is the gateway's own measure.
    fn unit(&self, has_ended: bool) -> Option<(Unit, Quantity, bool)> {
        let (unit, measured) = self.measured?;
        // vLLM rounds up to whole seconds. A greater excess shows sound that the file's packets hid.
        let is_better = |seconds: &Quantity| {
            self.bills_own_seconds || seconds.0 > measured.0 + Quantity::whole(1).0
        };
        Some(match (unit, self.seconds.filter(is_better)) {
            (Unit::Second, Some(seconds)) => (unit, seconds, false),
            (Unit::Image, _) if has_ended => (unit, Quantity::whole(self.images), true),
            _ => (unit, measured, true),
        })
    }

    fn estimated_tokens(&self) -> Quantities {
        let mut tokens = Quantities::default();
        tokens[Unit::Input] = Quantity::whole(self.estimated_input);
        tokens[Unit::Output] =
            Quantity::whole(self.estimated_media_output + self.transcript.tokens());
        self.assume_media(&mut tokens, [false, false]);
        tokens
    }

    /// A count with no details is of the route's own medium. `are_detailed` is for the input and the output.
    fn assume_media(&self, tokens: &mut Quantities, are_detailed: [bool; 2]) {
        let sides =
            [(self.prices.media_input, Unit::Input), (self.prices.media_output, Unit::Output)];
        for ((medium, whole), is_detailed) in sides.into_iter().zip(are_detailed) {
            if let Some(medium) = medium.filter(|_| !is_detailed) {
                tokens[medium] = tokens[whole];
            }
        }
    }

    /// Zeros are a placeholder, as speaches sends them, and no count.
    fn note_tokens(&mut self, usage: Value<'_>, adds_up: bool) {
        let first = |names: &[&str]| {
            names
                .iter()
                .map(|name| usage.get(name))
                .find(|value| !value.is_null())
                .unwrap_or(Value::NULL)
        };
        let count = |value| Quantity::whole(Count::of(value).valid().unwrap_or(0));
        let of_input =
            first(&["input_token_details", "input_tokens_details", "prompt_tokens_details"]);
        let of_output =
            first(&["output_token_details", "output_tokens_details", "completion_tokens_details"]);
        let mut tokens = Quantities::default();
        tokens[Unit::Input] = count(first(&["input_tokens", "prompt_tokens"]));
        tokens[Unit::Output] = count(first(&["output_tokens", "completion_tokens"]));
        if tokens == Quantities::default() {
            return;
        }
        tokens[Unit::CachedInput] = count(of_input.get("cached_tokens")).min(tokens[Unit::Input]);
        let sides = [
            (of_input, [Unit::AudioInput, Unit::ImageInput]),
            (of_output, [Unit::AudioOutput, Unit::ImageOutput]),
        ];
        let are_detailed = sides.map(|(details, units)| {
            let counts = details.pick(["audio_tokens", "image_tokens"]);
            for (unit, value) in units.into_iter().zip(counts) {
                tokens[unit] = count(value);
            }
            counts.iter().any(|value| !value.is_null())
        });
        self.assume_media(&mut tokens, are_detailed);
        match &mut self.tokens {
            Some(earlier) if adds_up => earlier.add(&tokens),
            earlier => *earlier = Some(tokens),
        }
    }
}
