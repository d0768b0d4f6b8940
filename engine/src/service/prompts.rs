//! What a request asks to have continued, in tokens.

use std::sync::Arc;

use serde::Deserialize;

use super::Engine;
use super::error::{Refusal, Result};
use super::fields::Fields;
use super::options::MAX_LOGPROBS;
use super::tools::answer_schema;
use crate::text::{Constraint, OutputParser, TooLong, Vocabulary};

/// OpenAI's, for completions.
const USUAL_MAX_TOKENS: usize = 16;

pub(super) struct Prompts {
    pub each: Vec<Vec<u32>>,
    pub logprobs: Option<usize>,
    /// The cap where the request has none.
    pub max_tokens: usize,
    pub constraint: Option<Constraint>,
    /// Only chat has it.
    pub markup: Option<OutputParser>,
    /// The text of each prompt, if the replies are to start with it.
    pub echoes: Vec<Arc<str>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Given {
    One(Prompt),
    Several(Vec<Prompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// The prompts of a request for completions.
pub(super) fn raw(mut fields: Fields, engine: &Engine, most: usize) -> Result<Prompts> {
    let given = match fields.require("prompt")? {
        Given::One(prompt) => vec![prompt],
        Given::Several(prompts) => prompts,
    };
    fields.allow("logprobs", &[false.into()]);
    let logprobs = fields.within("logprobs", 0..=MAX_LOGPROBS)?.or(n_probs(&mut fields)?);
    let echo = fields.take("echo")? == Some(true);
    let suffix = fields.take::<String>("suffix")?.filter(|suffix| !suffix.is_empty());
    let answer = answer_schema(&mut fields)?;
    fields.finish()?;
    if given.len() > most {
        return Err(Refusal::invalid(
            "prompt",
            format_args!("may be a list of {most} at most, with this 'n'"),
        ));
    }
    let vocabulary = &engine.vocabulary;
    let each = given
        .iter()
        .map(|prompt| prompt.encode(suffix.as_deref(), vocabulary, engine.summary.context));
    let each = each.collect::<Result<_>>()?;
    let echoes = given.into_iter().filter(|_| echo).map(|prompt| match prompt {
        Prompt::Text(text) => text.into(),
        Prompt::Tokens(ids) => vocabulary.decode(&ids).into(),
    });
    let constraint = answer.map(|schema| engine.grammars.compile_json(&schema)).transpose();
    Ok(Prompts {
        each,
        logprobs,
        max_tokens: USUAL_MAX_TOKENS,
        constraint: constraint.map_err(|cause| unenforceable("response_format", &cause))?,
        markup: None,
        echoes: echoes.collect(),
    })
}

impl Prompt {
    /// With a suffix, the prompt asks for the text between the two.
    fn encode(
        &self,
        suffix: Option<&str>,
        vocabulary: &Vocabulary,
        context: usize,
    ) -> Result<Vec<u32>> {
        let size = vocabulary.size();
        let encoded = match (self, suffix) {
            (Prompt::Text(text), None) => vocabulary.encode_raw(text, context),
            (Prompt::Text(text), Some(suffix)) => {
                vocabulary.encode_infill(text, suffix, context).ok_or_else(|| {
                    Refusal::unsupported(
                        "suffix",
                        "cannot be used, since the model has no tokens for fill-in-the-middle",
                    )
                })?
            }
            (Prompt::Tokens(_), Some(_)) => {
                return Err(Refusal::invalid("suffix", "needs a prompt that is text"));
            }
            (Prompt::Tokens(ids), None) if ids.iter().all(|id| (*id as usize) < size) => {
                Ok(ids.clone())
            }
            (Prompt::Tokens(_), None) => {
                return Err(Refusal::invalid(
                    "prompt",
                    format_args!("may have token ids below {size} only"),
                ));
            }
        };
        fitting("prompt", encoded, context)
    }
}

/// llama.cpp's way to ask for log-probabilities, where 0 asks for none.
pub(super) fn n_probs(fields: &mut Fields) -> Result<Option<usize>> {
    Ok(fields.within("n_probs", 0..=MAX_LOGPROBS)?.filter(|count| *count > 0))
}

pub(super) fn unenforceable(field: &str, cause: &str) -> Refusal {
    Refusal::unsupported(field, format_args!("has a schema that cannot be enforced: {cause}"))
}

/// A prompt must leave room for one token of output. It is never cut.
pub(super) fn fitting(
    field: &str,
    encoded: std::result::Result<Vec<u32>, TooLong>,
    context: usize,
) -> Result<Vec<u32>> {
    let size = match encoded {
        Ok(tokens) if tokens.is_empty() => return Err(Refusal::invalid(field, "is empty")),
        Ok(tokens) if tokens.len() < context => return Ok(tokens),
        Ok(tokens) => tokens.len().to_string(),
        Err(TooLong(least)) => format!("at least {least}"),
    };
    let problem = format!(
        "has {size} tokens, but the model's context is {context} tokens, of which the reply needs one"
    );
    Err(Refusal::in_field("context_length_exceeded", field, problem))
}
