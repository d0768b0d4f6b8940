//! Constrained decoding: which tokens may come next, if a reply is to have a given form.

mod collections;
mod reply;
mod rules;
mod strings;
mod values;

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use self::rules::Strictness;
use crate::formats::HERMES;
use crate::{OutputParser, Vocabulary};

/// llguidance recurses over a schema, along its references and its lists of properties too. With
/// these limits on what it is given, a stack of this size is many times what it can use.
pub const GRAMMAR_STACK_BYTES: usize = 512 << 20;
const MAX_SCHEMA_VALUES: usize = 10_000;
/// The time that it takes grows faster than the number of an object's properties.
const MAX_MEMBERS: usize = 1_000;
const MAX_GRAMMAR_BYTES: usize = 512 << 10;

pub struct Grammars {
    vocabulary: Arc<Vocabulary>,
    /// The factory takes time and memory, so it is built by the first request that needs it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// What a reply may be, after any reasoning.
pub struct OutputFormat<'a> {
    /// The schema of an answer. `None` allows any text.
    pub answer: Option<&'a Value>,
    pub tools: &'a [Tool],
    pub must_call: bool,
    pub may_call_several: bool,
}

pub struct Tool {
    pub name: String,
    pub parameters: Value,
    pub is_strict: bool,
}

/// One sequence's place in its grammar.
pub struct Constraint(Matcher);

struct Tokens {
    vocabulary: Arc<Vocabulary>,
    trie: TokTrie,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Grammars {
        Grammars { vocabulary, factory: OnceLock::new() }
    }

    /// The error says what of a schema cannot be enforced. The parser is told that a grammar applies.
    pub fn compile(
        &self,
        form: &OutputFormat<'_>,
        parser: &mut OutputParser,
    ) -> Result<Constraint, String> {
        parser.constrain();
        let compile = || {
            let loose = form.tools.iter().any(|tool| !tool.is_strict);
            let fallbacks =
                [Strictness::BestEffort, Strictness::AnyObject].into_iter().filter(|_| loose);
            let exact = self.compile_with(form, parser, Strictness::Exact);
            fallbacks.fold(exact, |so_far, strictness| {
                so_far.or_else(|_| self.compile_with(form, parser, strictness))
            })
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(GRAMMAR_STACK_BYTES)
                .spawn_scoped(scope, compile);
            thread.map_err(|cause| cause.to_string())?.join().map_err(|_| TOO_COMPLEX)?
        })
    }

    /// As [`Self::compile`], for a reply that is JSON and nothing else.
    pub fn compile_json(&self, schema: &Value) -> Result<Constraint, String> {
        let form = OutputFormat {
            answer: Some(schema),
            tools: &[],
            must_call: false,
            may_call_several: false,
        };
        self.compile(&form, &mut OutputParser::new(&HERMES, &[], None, ""))
    }

    fn compile_with(
        &self,
        form: &OutputFormat<'_>,
        parser: &OutputParser,
        strictness: Strictness,
    ) -> Result<Constraint, String> {
        let counted =
            form.tools.iter().filter(|tool| tool.is_strict || strictness != Strictness::AnyObject);
        let values: usize =
            counted.map(|tool| &tool.parameters).chain(form.answer).map(values_in).sum();
        if values > MAX_SCHEMA_VALUES {
            return Err(format!(
                "it has more than {MAX_SCHEMA_VALUES} values, or {MAX_MEMBERS} in one object"
            ));
        }
        let lark = reply::lark(form, parser, strictness)?;
        let factory = self.factory.get_or_init(|| self.make_factory()).as_ref()?;
        // After its first line, the message quotes the grammar that was made here.
        let first_line = |error: String| {
            error.lines().next().unwrap_or_default().trim_end_matches(':').to_owned()
        };
        let compiled = factory.create_parser(TopLevelGrammar::from_lark(lark));
        let mut matcher =
            Matcher::new(Ok(compiled.map_err(|error| first_line(error.to_string()))?));
        matcher.compute_mask_or_eos().map_err(|_| TOO_COMPLEX)?;
        Ok(Constraint(matcher))
    }

    fn make_factory(&self) -> Result<ParserFactory, String> {
        let vocabulary = self.vocabulary.clone();
        let end = *vocabulary.ends.first().ok_or("the model has no token to end a reply with")?;
        let word = |id| {
            if vocabulary.is_hidden(id) {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], vocabulary.spelling(id)].concat()
            } else {
                vocabulary.spelling(id).into()
            }
        };
        let size = vocabulary.size() as u32;
        let words = (0..vocabulary.size() as u32).map(word).collect::<Vec<_>>();
        let trie =
            TokTrie::from(&TokRxInfo::new(size, end), &words).with_eos_tokens(&vocabulary.ends);
        let tokens: TokEnv = Arc::new(Tokens { vocabulary, trie });
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        // The parser's messages quote the output, which is never logged.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

/// An object with too many members counts as too many values.
fn values_in(value: &Value) -> usize {
    if value.as_object().is_some_and(|members| members.len() > MAX_MEMBERS) {
        return MAX_SCHEMA_VALUES + 1;
    }
    let items = value.as_array().into_iter().flatten();
    let members = value.as_object().into_iter().flatten();
    1 + items.chain(members.map(|(_, member)| member)).map(values_in).sum::<usize>()
}

impl Constraint {
    pub fn copy(&self) -> Constraint {
        Constraint(self.0.deep_clone())
    }

    /// Rules out every token that may not come next.
    pub fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let allowed = self.0.compute_mask_or_eos().map_err(|_| TOO_COMPLEX)?;
        for (logits, bits) in logits.chunks_mut(32).zip(allowed.as_slice()) {
            let ruled_out = logits.iter_mut().enumerate().filter(|(at, _)| bits >> at & 1 == 0);
            for (_, logit) in ruled_out {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0.consume_token(token).map_err(|_| TOO_COMPLEX.into())
    }
}

const TOO_COMPLEX: &str = "it is too complex to follow, or cannot be met";

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| self.vocabulary.encode_reply(text))
    }
}

#[cfg(test)]
mod tests;
