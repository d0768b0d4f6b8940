//! The counts and times that engines report, under all the names they use.

use http::HeaderMap;

use crate::wire::json::{JsonError, Kind, Scanner, Value};

/// A token count as reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Count {
    #[default]
    Absent,
    /// Present, but not a JSON integer from 0 to 2^32 − 1.
    Invalid,
    Valid(u32),
}

impl From<u64> for Count {
    fn from(count: u64) -> Count {
        u32::try_from(count).map_or(Count::Invalid, Count::Valid)
    }
}

impl Count {
    pub(crate) fn of(value: Value<'_>) -> Count {
        match value.as_i64().map(u32::try_from) {
            _ if value.is_null() => Count::Absent,
            Some(Ok(count)) => Count::Valid(count),
            _ => Count::Invalid,
        }
    }

    pub fn valid(self) -> Option<u64> {
        match self {
            Count::Valid(count) => Some(count.into()),
            Count::Absent | Count::Invalid => None,
        }
    }

    pub(super) fn update(&mut self, later: Count) {
        if later != Count::Absent {
            *self = later;
        }
    }
}

/// A `usage` object.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub prompt: Count,
    pub completion: Count,
    pub total: Count,
    pub cached: Count,
    pub cache_write: Count,
    pub reasoning: Count,
}

/// llama.cpp's `timings` object.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timings {
    pub cache_n: Count,
    pub prompt_n: Count,
    pub predicted_n: Count,
    pub draft_n: Count,
    pub draft_n_accepted: Count,
    pub prompt_ms: Option<f64>,
    pub predicted_ms: Option<f64>,
}

/// Times that come without a count of their own: vLLM's `metrics`, or Groq's and mistral.rs's `usage`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PhaseTimes {
    pub queue_ms: Option<f64>,
    pub prefill_ms: Option<f64>,
    pub decode_ms: Option<f64>,
}

impl Usage {
    /// Reads `usage`. Null is no usage; any other value that is not an object is one with no counts.
    pub(super) fn read(
        scanner: &mut Scanner<'_>,
        times: &mut PhaseTimes,
    ) -> Result<Option<Usage>, JsonError> {
        let present = scanner.peek()? != Kind::Null;
        let mut usage = Usage::default();
        let mut has_anthropic_names = false;
        let mut input = Count::Absent;
        let mut output = Count::Absent;
        scanner.if_object(|scanner, member| match &*member.name {
            b"prompt_tokens_details"
            | b"completion_tokens_details"
            | b"input_tokens_details"
            | b"output_tokens_details" => scanner.if_object(|scanner, member| {
                scanner.value().map(|value| usage.note(&member.name, value))
            }),
            b"input_tokens" => scanner.value().map(|value| input = Count::of(value)),
            b"output_tokens" => scanner.value().map(|value| output = Count::of(value)),
            name => scanner.value().map(|value| {
                usage.note(name, value);
                times.note(name, value);
                has_anthropic_names |=
                    name.starts_with(b"cache_") && name.ends_with(b"_input_tokens");
            }),
        })?;
        // Some servers use the names of Responses, and some send them as zeros beside chat's.
        input.update(usage.prompt);
        output.update(usage.completion);
        usage.prompt = input;
        usage.completion = output;
        if has_anthropic_names {
            usage.add_cache_to_prompt_if_left_out();
        }
        Ok(present.then_some(usage))
    }

    /// The usage of a reply that has only a count of its input.
    pub fn of_input(prompt: Count) -> Option<Usage> {
        (prompt != Count::Absent).then(|| Usage { prompt, ..Usage::default() })
    }

    /// Text Embeddings Inference counts a rerank only in a header.
    pub fn of_headers(headers: &HeaderMap) -> Option<Usage> {
        let tokens = headers.get("x-compute-tokens")?.to_str().ok()?.parse().ok()?;
        Usage::of_input(Count::Valid(tokens))
    }

    /// Cohere's `meta`.
    pub(super) fn of_cohere(meta: Value<'_>) -> Option<Usage> {
        let counts = meta.pick(["billed_units", "tokens"]);
        counts.into_iter().find_map(|counts| Usage::of_input(Count::of(counts.get("input_tokens"))))
    }

    /// SGLang counts each pair of query and document in that document's rank.
    pub(super) fn of_ranks(ranks: Value<'_>) -> Option<Usage> {
        let count = |rank: Value<'_>| Count::of(rank.get("meta_info").get("prompt_tokens")).valid();
        let total = ranks.items().map(count).reduce(|sum, more| Some(sum? + more?))??;
        Usage::of_input(Count::from(total))
    }

    /// Anthropic counts the cache apart from the prompt, and some servers that relay it keep the habit.
    fn add_cache_to_prompt_if_left_out(&mut self) {
        let Some(prompt) = self.prompt.valid() else { return };
        let cache = self.cached.valid().unwrap_or(0) + self.cache_write.valid().unwrap_or(0);
        let total_has_it_apart =
            self.total.valid() == self.completion.valid().map(|output| prompt + cache + output);
        if cache > prompt || (total_has_it_apart && self.total.valid().is_some()) {
            self.prompt = Count::from(prompt + cache);
            self.total = Count::Absent;
        }
    }

    fn note(&mut self, name: &[u8], value: Value<'_>) {
        let count = match name {
            b"prompt_tokens" => &mut self.prompt,
            b"completion_tokens" => &mut self.completion,
            b"total_tokens" => &mut self.total,
            b"cached_tokens" | b"prompt_cache_hit_tokens" | b"cache_read_input_tokens" => {
                &mut self.cached
            }
            b"cache_write_tokens" | b"created_cache_tokens" | b"cache_creation_input_tokens" => {
                &mut self.cache_write
            }
            b"reasoning_tokens" => &mut self.reasoning,
            _ => return,
        };
        count.update(Count::of(value));
    }

    /// Takes over each count that a later report has. Absent does not mean zero.
    pub fn update(&mut self, later: &Usage) {
        if later.total == Count::Absent && (later.prompt, later.completion) != Default::default() {
            // The earlier total was a sum of counts that no longer hold.
            self.total = Count::Absent;
        }
        self.prompt.update(later.prompt);
        self.completion.update(later.completion);
        self.total.update(later.total);
        self.cached.update(later.cached);
        self.cache_write.update(later.cache_write);
        self.reasoning.update(later.reasoning);
    }

    /// All generated tokens, and how many of them were reasoning.
    ///
    /// xAI and Gemini leave reasoning out of `completion_tokens`; it shows as a surplus in the total.
    pub fn output_and_reasoning(&self) -> Option<(u64, Option<u64>)> {
        let completion = self.completion.valid()?;
        let surplus = self.total.valid().zip(self.prompt.valid().filter(|&prompt| prompt > 0));
        let surplus = surplus.and_then(|(total, prompt)| total.checked_sub(prompt + completion));
        Some(match (self.reasoning.valid(), surplus) {
            (Some(reasoning), _)
                if surplus == Some(reasoning) || (surplus.is_none() && reasoning > completion) =>
            {
                (completion + reasoning, Some(reasoning))
            }
            (Some(reasoning), _) => (completion, Some(reasoning.min(completion))),
            (None, Some(surplus @ 1..)) => (completion + surplus, Some(surplus)),
            (None, _) => (completion, None),
        })
    }
}

impl Timings {
    pub(super) fn read(scanner: &mut Scanner<'_>) -> Result<Option<Timings>, JsonError> {
        let present = scanner.peek()? != Kind::Null;
        let mut timings = Timings::default();
        scanner.if_object(|scanner, member| {
            scanner.value().map(|value| match &*member.name {
                b"cache_n" => timings.cache_n = Count::of(value),
                b"prompt_n" => timings.prompt_n = Count::of(value),
                b"predicted_n" => timings.predicted_n = Count::of(value),
                b"draft_n" => timings.draft_n = Count::of(value),
                b"draft_n_accepted" => timings.draft_n_accepted = Count::of(value),
                b"prompt_ms" => timings.prompt_ms = milliseconds(value, 1.0),
                b"predicted_ms" => timings.predicted_ms = milliseconds(value, 1.0),
                _ => {}
            })
        })?;
        Ok(present.then_some(timings))
    }

    /// `predicted_n` and `predicted_ms`, if both are valid.
    pub fn predicted_tokens_and_ms(&self) -> Option<(u64, f64)> {
        self.predicted_n.valid().zip(self.predicted_ms.filter(|&ms| ms > 0.0))
    }

    /// `prompt_n` leaves out what came from the cache.
    pub fn input(&self) -> Option<u64> {
        let cached = if self.cache_n == Count::Absent { Some(0) } else { self.cache_n.valid() };
        Some(self.prompt_n.valid()? + cached?)
    }
}

impl PhaseTimes {
    /// Reads vLLM's `metrics`.
    pub(super) fn read(&mut self, scanner: &mut Scanner<'_>) -> Result<(), JsonError> {
        scanner.if_object(|scanner, member| {
            scanner.value().map(|value| self.note(&member.name, value))
        })
    }

    fn note(&mut self, name: &[u8], value: Value<'_>) {
        let (time, ms_per_unit) = match name {
            b"queue_time_ms" => (&mut self.queue_ms, 1.0),
            b"time_to_first_token_ms" => (&mut self.prefill_ms, 1.0),
            b"generation_time_ms" => (&mut self.decode_ms, 1.0),
            b"queue_time" => (&mut self.queue_ms, 1000.0),
            b"prompt_time" | b"total_prompt_time_sec" => (&mut self.prefill_ms, 1000.0),
            b"completion_time" | b"total_completion_time_sec" => (&mut self.decode_ms, 1000.0),
            _ => return,
        };
        *time = milliseconds(value, ms_per_unit);
    }

    pub fn update(&mut self, later: &PhaseTimes) {
        self.queue_ms = later.queue_ms.or(self.queue_ms);
        self.prefill_ms = later.prefill_ms.or(self.prefill_ms);
        self.decode_ms = later.decode_ms.or(self.decode_ms);
    }
}

fn milliseconds(value: Value<'_>, ms_per_unit: f64) -> Option<f64> {
    Some(value.as_f64()? * ms_per_unit).filter(|ms| ms.is_finite() && *ms >= 0.0)
}
