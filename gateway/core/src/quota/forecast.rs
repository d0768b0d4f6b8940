//! What earlier receipts say of the tokens that a request will use.

use crate::api::estimate::PromptSize;

/// The most that an image is known to cost: a large one on OpenAI's GPT-4o mini.
const MAX_IMAGE_TOKENS: u64 = 50_000;

/// For a model whose context window is not known. The largest in common use are of a million tokens.
const ASSUMED_CONTEXT: u64 = 1_100_000;

/// A count is remembered for at least this many receipts, and at most twice as many.
const RECEIPTS_REMEMBERED: u32 = 256;

/// The output that is expected of a tenant whose replies have been no longer.
const ASSUMED_OUTPUT: u64 = 1_024;

/// The assumed output alone lets this many requests start together, however low the rate.
const MIN_BURST: u64 = 12;

/// The most that a model's template can add to a prompt: the lowest of its recent input counts, each of which includes
/// the template. No request can raise it for others.
#[derive(Clone, Copy, Default)]
pub struct TemplateBound {
    current: Option<u64>,
    previous: Option<u64>,
    samples: u32,
}

/// By how much one tenant's input counts on one model have passed what the requests' own sizes allow.
#[derive(Clone, Copy, Default)]
pub struct InputExcess {
    of_text: RecentMax,
    of_images: RecentMax,
    of_open_ended: RecentMax,
}

#[derive(Clone, Copy, Default)]
struct RecentMax {
    current: u64,
    previous: u64,
    samples: u32,
}

/// What one tenant's requests have lately used beyond their estimated prompts.
#[derive(Clone, Copy, Default)]
pub struct UsualUse {
    /// `None` until a request has ended.
    extra_input: Option<f64>,
    output_per_generation: Option<f64>,
}

impl TemplateBound {
    /// Zero until a count is known.
    pub fn tokens(self) -> u64 {
        self.current.into_iter().chain(self.previous).min().unwrap_or(0)
    }

    pub fn learn(&mut self, counted_input: u64) {
        if self.samples == RECEIPTS_REMEMBERED {
            *self = TemplateBound { previous: self.current, ..TemplateBound::default() };
        }
        self.current = self.current.into_iter().chain([counted_input]).min();
        self.samples += 1;
    }
}

impl InputExcess {
    /// The most input that a request can be charged for. `context` is the model's window, if it is known.
    pub fn max_input(
        mut self,
        prompt: PromptSize,
        context: Option<u64>,
        template: TemplateBound,
    ) -> u64 {
        // A whole context includes the template.
        let template = if prompt.is_open_ended { 0 } else { template.tokens() };
        let most = by_size(prompt, context).saturating_add(self.of(prompt).get().max(template));
        let room =
            context.zip(prompt.contexts).map(|(context, count)| context.saturating_mul(count));
        most.min(room.filter(|_| !prompt.is_open_ended).unwrap_or(u64::MAX))
            .max(prompt.estimated_tokens)
    }

    pub fn learn(&mut self, prompt: PromptSize, context: Option<u64>, counted_input: u64) {
        self.of(prompt).add(counted_input.saturating_sub(by_size(prompt, context)));
    }

    fn of(&mut self, prompt: PromptSize) -> &mut RecentMax {
        if prompt.is_open_ended {
            &mut self.of_open_ended
        } else if prompt.images > 0 {
            &mut self.of_images
        } else {
            &mut self.of_text
        }
    }
}

/// A tokeniser makes at most one token of a byte.
fn by_size(prompt: PromptSize, context: Option<u64>) -> u64 {
    if prompt.is_open_ended {
        context.unwrap_or(ASSUMED_CONTEXT)
    } else {
        prompt.text_bytes.saturating_add(prompt.images.saturating_mul(MAX_IMAGE_TOKENS))
    }
}

impl RecentMax {
    fn get(self) -> u64 {
        self.current.max(self.previous)
    }

    fn add(&mut self, sample: u64) {
        if self.samples == RECEIPTS_REMEMBERED {
            *self = RecentMax { previous: self.current, ..RecentMax::default() };
        }
        self.current = self.current.max(sample);
        self.samples += 1;
    }
}

impl UsualUse {
    pub fn extra_input(self) -> u64 {
        self.extra_input.unwrap_or(0.0) as u64
    }

    /// The output to expect of a generation, under a rate of `tokens_per_minute`.
    pub fn output(self, tokens_per_minute: u64) -> u64 {
        let assumed = ASSUMED_OUTPUT.min(tokens_per_minute / MIN_BURST);
        assumed.max(self.output_per_generation.unwrap_or(0.0) as u64)
    }

    /// `output_per_generation` is `None` for a route that generates nothing.
    pub fn learn(&mut self, extra_input: u64, output_per_generation: Option<u64>) {
        let averaged = |known: Option<f64>, seen: u64| {
            Some(known.map_or(seen as f64, |known| 0.8 * known + 0.2 * seen as f64))
        };
        self.extra_input = averaged(self.extra_input, extra_input);
        if let Some(output) = output_per_generation {
            self.output_per_generation = averaged(self.output_per_generation, output);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: PromptSize = PromptSize {
        estimated_tokens: 30,
        text_bytes: 100,
        images: 0,
        contexts: Some(1),
        is_open_ended: false,
        declares_hosted_tools: false,
    };

    #[test]
    fn the_most_input_follows_the_kind_of_prompt_and_the_context() {
        let most = |prompt, context| {
            InputExcess::default().max_input(prompt, context, TemplateBound::default())
        };
        let two_images = PromptSize { images: 2, ..TEXT };
        let file = PromptSize { is_open_ended: true, ..TEXT };
        assert_eq!([most(TEXT, None), most(TEXT, Some(64)), most(TEXT, Some(8))], [100, 64, 30]);
        assert_eq!([most(two_images, None), most(two_images, Some(8_192))], [100_100, 8_192]);
        assert_eq!([most(file, None), most(file, Some(200_000))], [1_100_000, 200_000]);
    }

    #[test]
    fn a_template_is_bounded_by_the_lowest_count_even_if_long_prompts_hide_it() {
        let mut template = TemplateBound::default();
        let mut most_after = |count| {
            template.learn(count);
            InputExcess::default().max_input(TEXT, None, template)
        };
        assert_eq!([7_000, 5_010, 120_000].map(&mut most_after), [7_100, 5_110, 5_110]);
        let later: Vec<u64> = (0..2 * RECEIPTS_REMEMBERED).map(|_| most_after(9_000)).collect();
        assert_eq!(later.last(), Some(&9_100));
    }

    #[test]
    fn an_excess_is_learnt_from_one_receipt_and_forgotten_after_many_without_it() {
        let mut excess = InputExcess::default();
        excess.learn(TEXT, None, 5_100);
        let longer = PromptSize { text_bytes: 900, ..TEXT };
        for expected in [5_900, 900] {
            for _ in 0..RECEIPTS_REMEMBERED {
                excess.learn(TEXT, None, 30);
            }
            assert_eq!(excess.max_input(longer, None, TemplateBound::default()), expected);
        }
    }

    #[test]
    fn a_search_that_read_more_than_one_context_raises_only_its_own_kind() {
        let mut excess = InputExcess::default();
        let search = PromptSize { is_open_ended: true, ..TEXT };
        excess.learn(search, Some(1_000), 2_500);
        assert_eq!(
            [search, TEXT].map(|prompt| excess.max_input(
                prompt,
                Some(1_000),
                TemplateBound::default()
            )),
            [2_500, 100]
        );
    }

    #[test]
    fn short_replies_do_not_lower_the_expected_output_and_long_ones_raise_it() {
        let mut usual = UsualUse::default();
        assert_eq!([usual.output(6_000), usual.output(1_000_000)], [500, 1_024]);
        usual.learn(0, Some(4_000));
        assert_eq!(usual.output(6_000), 4_000);
        for _ in 0..50 {
            usual.learn(0, Some(1));
        }
        assert_eq!(usual.output(6_000), 500);
    }
}
