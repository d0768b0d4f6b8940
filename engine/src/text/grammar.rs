//! Constrained decoding: which tokens may come next, if a reply is to have a given form.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::markup::{CALL, THINK};
use super::{CallStyle, Markup, Vocabulary};

pub(crate) struct Grammars {
    vocabulary: Arc<Vocabulary>,
    /// It takes time and memory, so it waits for the first request that needs it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// What a reply may be, after any reasoning.
pub(crate) struct Form<'a> {
    /// The schema of an answer. `None` allows any text.
    pub answer: Option<&'a Value>,
    pub tools: &'a [Tool],
    pub style: CallStyle,
    pub must_call: bool,
    pub may_call_several: bool,
}

pub(crate) struct Tool {
    pub name: String,
    pub parameters: Value,
}

/// One sequence's place in its grammar.
pub(crate) struct Constraint(Matcher);

struct Tokens {
    vocabulary: Arc<Vocabulary>,
    trie: TokTrie,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Grammars {
        Grammars { vocabulary, factory: OnceLock::new() }
    }

    /// The error says what of a schema cannot be enforced.
    pub fn compile(&self, form: &Form<'_>, markup: &Markup) -> Result<Constraint, String> {
        let factory = self.factory.get_or_init(|| self.make_factory()).as_ref()?;
        let parser = factory.create_parser(TopLevelGrammar::from_lark(form.lark(markup)));
        // After its first line, the message quotes the grammar that was made here.
        let parser = parser
            .map_err(|error| error.to_string().lines().next().unwrap_or_default().to_owned())?;
        Ok(Constraint(Matcher::new(Ok(parser))))
    }

    fn make_factory(&self) -> Result<ParserFactory, String> {
        let vocabulary = self.vocabulary.clone();
        let end = *vocabulary.ends.first().ok_or("the model has no token to end a reply with")?;
        let word = |id| match vocabulary.is_control(id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], vocabulary.spelling(id)].concat(),
            false => vocabulary.spelling(id).into(),
        };
        let (size, words) =
            (vocabulary.size() as u32, Vec::from_iter((0..vocabulary.size() as u32).map(word)));
        let trie =
            TokTrie::from(&TokRxInfo::new(size, end), &words).with_eos_tokens(&vocabulary.ends);
        let tokens: TokEnv = Arc::new(Tokens { vocabulary, trie });
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        // Its messages quote the output, which is never logged.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

impl Form<'_> {
    fn lark(&self, markup: &Markup) -> String {
        let ([open, close], [think, thought]) = (CALL.map(Value::from), THINK.map(Value::from));
        let more =
            |next: &str| if self.may_call_several { format!("({next})*") } else { String::new() };
        let (calls, free) = match self.style {
            CallStyle::Tagged => (
                format!(r#"{open} tagged {}"#, more(&format!(r#""\n" {open} tagged"#))),
                format!("TEXT | opening tagged {}", more("opening tagged")),
            ),
            CallStyle::Bare => ("call".into(), r"call | /[^{\s](?s:.*)/".into()),
        };
        let body = match (self.must_call, self.answer) {
            (true, _) => calls,
            (false, Some(_)) if self.tools.is_empty() => "answer".into(),
            (false, Some(_)) => format!("answer | {calls}"),
            (false, None) => free,
        };
        // Free text has room for reasoning already.
        let reasoning =
            match self.must_call || self.answer.is_some() || self.style == CallStyle::Bare {
                true if markup.may_reason() => format!("({think} reasoning)?"),
                true if markup.is_reasoning() => "reasoning".into(),
                _ => String::new(),
            };
        let mut rules = vec![
            format!("start: {reasoning} ({body})"),
            "TEXT: /(?s:.*)/".into(),
            r#"reasoning: thinking "\n\n""#.into(),
            format!("thinking[lazy]: TEXT {thought}"),
            format!("opening[lazy]: TEXT {open}"),
        ];
        rules.extend(self.answer.map(|schema| format!("answer: {}", json_rule(schema))));
        if !self.tools.is_empty() {
            let key = if self.style == CallStyle::Tagged { "arguments" } else { "parameters" };
            let call = |(number, Tool { name, parameters }): (usize, &Tool)| {
                rules.push(format!("arguments_{number}: {}", json_rule(parameters)));
                format!(
                    r#"{} arguments_{number} "}}""#,
                    json!(format!(r#"{{"name": {}, "{key}": "#, json!(name)))
                )
            };
            let each = Vec::from_iter(self.tools.iter().enumerate().map(call));
            rules.extend([
                format!("call: {}", each.join(" | ")),
                format!(r#"tagged: "\n" call "\n" {close}"#),
            ]);
        }
        rules.join("\n")
    }
}

/// White space is fixed, since a small model that may write any amount of it often does.
fn json_rule(schema: &Value) -> String {
    let mut schema = schema.as_object().cloned().unwrap_or_default();
    let options =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    schema.insert("x-guidance".into(), options);
    format!("%json {}", Value::from(schema))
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
            ruled_out.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        }
        Ok(())
    }

    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0.consume_token(token).map_err(|_| TOO_COMPLEX.into())
    }
}

const TOO_COMPLEX: &str = "the reply's schema could not be followed further; it may be too complex";

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| self.vocabulary.encode_plain(text))
    }
}
