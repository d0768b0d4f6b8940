//! What a reply says about its bill beyond plain token counts: other units, the tier, the model, and its own cost.

use rust_decimal::Decimal;
use strum::VariantArray;

use super::counts::Count;
use crate::pricing::{Money, Quantities, Quantity, Unit};
use crate::wire::json::{Kind, Value};

/// A longer name of a tier, a region or a model is not believed.
const MAX_WORD_BYTES: usize = 32;
const MAX_MODEL_BYTES: usize = 256;

/// The turns of any further models are priced as the serving model's.
const MAX_MODELS: usize = 8;

/// The parts of one document or event that bear on the bill, not yet read. Most events have none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BillingMembers<'a> {
    pub model: Option<Value<'a>>,
    pub service_tier: Option<Value<'a>>,
    pub usage: Option<Value<'a>>,
    pub items: Option<OutputItems<'a>>,
}

/// The output items of a response, or the blocks of a message, among which are the calls of hosted tools.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputItems<'a> {
    OneMore(Value<'a>),
    All(Value<'a>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageDetails {
    /// The model that the reply names last.
    pub model: Option<String>,
    pub region: Option<String>,
    pub search_size: Option<String>,
    /// The longest prompt among `usage.iterations`.
    pub longest_prompt: Option<u64>,
    /// In US dollars.
    pub provider_cost: Option<Money>,
    /// The usage of each model that `usage.iterations` names. It is part of the request's counts.
    pub by_model: Vec<(String, Quantities)>,
    service_tier: Option<String>,
    is_fast: bool,
    /// What `usage` counts, but for the units that the meter reconciles.
    counted: Quantities,
    /// The one-hour cache writes of all iterations, which may be more than the top level counts.
    iterations_long_writes: Quantity,
    /// The calls of hosted tools among the output items.
    calls: [u64; HostedCall::VARIANTS.len()],
}

#[derive(Clone, Copy, PartialEq, VariantArray)]
enum HostedCall {
    Search,
    Image,
    Other,
}

impl UsageDetails {
    /// Takes over all that a later part of the reply says. What it leaves out stands.
    pub fn note(&mut self, members: &BillingMembers<'_>) {
        let model = members
            .model
            .map(Value::inner)
            .filter(|name| (1..=MAX_MODEL_BYTES).contains(&name.len()));
        if model.is_some() && model != self.model.as_deref().map(str::as_bytes) {
            self.model = members.model.and_then(Value::as_str).map(Into::into);
        }
        if let Some(tier) = members.service_tier.and_then(word) {
            self.service_tier = Some(tier);
        }
        if let Some(usage) = members.usage {
            self.note_usage(usage);
        }
        match members.items {
            Some(OutputItems::OneMore(item)) => self.note_item(item),
            // Some servers leave the list of the last event empty.
            Some(OutputItems::All(items)) if items.is_truthy() => {
                self.calls = Default::default();
                for item in items.items() {
                    self.note_item(item);
                }
            }
            _ => {}
        }
    }

    /// Anthropic names its fast mode apart from its tiers, and it is priced as one.
    pub fn service_tier(&self) -> Option<&str> {
        if self.is_fast { Some("fast") } else { self.service_tier.as_deref() }
    }

    /// A count in `usage` is the provider's own, so it wins over the calls that were seen.
    pub fn quantities(&self) -> Quantities {
        let mut quantities = self.counted.clone();
        quantities[Unit::CacheWrite1h] =
            quantities[Unit::CacheWrite1h].max(self.iterations_long_writes);
        for (unit, calls) in [Unit::Search, Unit::Image, Unit::ToolCall].into_iter().zip(self.calls)
        {
            if quantities[unit] == Quantity::ZERO {
                quantities[unit] = Quantity::whole(calls);
            }
        }
        quantities
    }

    fn note_usage(&mut self, usage: Value<'_>) {
        let mut own_key_cost = None;
        let mut has_own_key = false;
        for (name, value) in usage.members().filter(|(_, value)| !value.is_null()) {
            match &*name {
                b"prompt_tokens_details" | b"input_tokens_details" => {
                    self.note_input_details(value)
                }
                b"completion_tokens_details" | b"output_tokens_details" => {
                    let [audio, image] = value.pick(["audio_tokens", "image_tokens"]);
                    self.count(Unit::AudioOutput, audio);
                    self.count(Unit::ImageOutput, image);
                }
                b"cache_creation" => {
                    self.count(Unit::CacheWrite1h, value.get("ephemeral_1h_input_tokens"))
                }
                b"server_tool_use" | b"server_tool_use_details" => {
                    self.count(Unit::Search, value.get("web_search_requests"))
                }
                b"server_side_tool_usage_details" => {
                    self.count(Unit::Search, value.get("web_search_calls"))
                }
                // Cohere's `meta`.
                b"billed_units" => self.count(Unit::Search, value.get("search_units")),
                b"search_units" => self.count(Unit::Search, value),
                b"search_context_size" => self.search_size = word(value),
                b"prompt_audio_seconds" => self.count(Unit::Second, value),
                b"service_tier" => self.service_tier = word(value),
                b"speed" => self.is_fast = value.inner() == b"fast",
                b"inference_geo" => self.region = word(value),
                b"iterations" => self.note_iterations(value),
                // OpenRouter's is a number, and Perplexity's an object.
                b"cost" if value.kind() == Kind::Object => {
                    self.provider_cost = dollars(value.get("total_cost"), 0)
                }
                b"cost" | b"estimated_cost" => self.provider_cost = dollars(value, 0),
                b"cost_in_usd_ticks" => self.provider_cost = dollars(value, 10),
                b"is_byok" => has_own_key = value.is_truthy(),
                b"cost_details" => own_key_cost = dollars(value.get("upstream_inference_cost"), 0),
                _ => {}
            }
        }
        // With the operator's own key at the provider behind it, OpenRouter's `cost` is only its fee.
        if let Some(cost) = own_key_cost.filter(|_| has_own_key) {
            let fee = self.provider_cost.unwrap_or_default();
            self.provider_cost =
                Some(Money::from_billionths(cost.billionths().saturating_add(fee.billionths())));
        }
    }

    fn note_input_details(&mut self, details: Value<'_>) {
        let [audio, image, writes] =
            details.pick(["audio_tokens", "image_tokens", "cache_write_tokens_details"]);
        self.count(Unit::AudioInput, audio);
        self.count(Unit::ImageInput, image);
        self.count(Unit::CacheWrite12h, writes.get("ttl_12h_tokens"));
    }

    fn note_iterations(&mut self, iterations: Value<'_>) {
        self.by_model.clear();
        self.longest_prompt = None;
        let mut long_writes = Quantity::ZERO;
        for iteration in iterations.items() {
            let usage = iteration_usage(iteration);
            let prompt = (usage[Unit::Input].0 / Quantity::whole(1).0) as u64;
            self.longest_prompt = self.longest_prompt.max(Some(prompt));
            long_writes.0 += usage[Unit::CacheWrite1h].0;
            let model =
                iteration.get("model").as_str().filter(|name| name.len() <= MAX_MODEL_BYTES);
            let Some(model) = model else { continue };
            match self.by_model.iter().position(|(name, _)| *name == model) {
                Some(known) => self.by_model[known].1.add(&usage),
                None if self.by_model.len() < MAX_MODELS => {
                    self.by_model.push((model.into(), usage))
                }
                None => {}
            }
        }
        self.iterations_long_writes = long_writes;
    }

    /// A search is billed for its query. Opening a page that it found is not.
    fn note_item(&mut self, item: Value<'_>) {
        let [kind, status, action, content] = item.pick(["type", "status", "action", "content"]);
        let call = match kind.inner() {
            _ if status.inner() == b"failed" => return,
            b"web_search_call" if matches!(action.get("type").inner(), b"" | b"search") => {
                HostedCall::Search
            }
            // A search that failed has an error in place of the list of results, and is not billed.
            b"web_search_tool_result" if content.kind() == Kind::Array => HostedCall::Search,
            b"image_generation_call" => HostedCall::Image,
            b"file_search_call" | b"code_interpreter_call" | b"x_search_call" => HostedCall::Other,
            _ => return,
        };
        self.calls[call as usize] += 1;
    }

    fn count(&mut self, unit: Unit, value: Value<'_>) {
        if let Some(number) =
            value.as_f64().filter(|number| (0.0..=u32::MAX.into()).contains(number))
        {
            self.counted[unit] =
                Quantity::nearest(if unit.is_token() { number.trunc() } else { number });
        }
    }
}

fn iteration_usage(iteration: Value<'_>) -> Quantities {
    let count = |value| Quantity::whole(Count::of(value).valid().unwrap_or(0));
    let [uncached, cached, written, output] = iteration
        .pick([
            "input_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "output_tokens",
        ])
        .map(count);
    let mut usage = Quantities::default();
    usage[Unit::Input] = Quantity(uncached.0 + cached.0 + written.0);
    usage[Unit::CachedInput] = cached;
    usage[Unit::CacheWrite] = written;
    usage[Unit::CacheWrite1h] =
        count(iteration.get("cache_creation").get("ephemeral_1h_input_tokens"));
    usage[Unit::Output] = output;
    usage
}

/// The name of a tier or a region. It is stored, so one that is not a short word reads as `other`.
pub(super) fn word(value: Value<'_>) -> Option<String> {
    let text = value.as_str().filter(|text| !text.is_empty())?;
    let is_word = text.len() <= MAX_WORD_BYTES
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
    Some(if is_word { text.to_ascii_lowercase() } else { "other".into() })
}

/// An amount that is written in units of so many decimal `places` of a dollar.
fn dollars(value: Value<'_>, places: u32) -> Option<Money> {
    let amount = Decimal::try_from(value.as_f64().filter(|amount| *amount >= 0.0)?).ok()?;
    Some(Money::nearest(amount.saturating_mul(Decimal::new(1, places))))
}
