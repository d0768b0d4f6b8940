//! What a request asks to have continued, in tokens.

use serde::Deserialize;

use super::error::{Refusal, Result};
use super::fields::Fields;
use super::options::MAX_LOGPROBS;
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
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Given {
    One(Prompt),
    Several(Vec<Prompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// The prompts of a request for completions.
pub(super) fn raw(
    mut fields: Fields,
    vocabulary: &Vocabulary,
    context: usize,
    most: usize,
) -> Result<Prompts> {
    let given = match fields.require("prompt")? {
        Given::One(prompt) => vec![prompt],
        Given::Several(prompts) => prompts,
    };
    let logprobs = fields.within("logprobs", 0..=MAX_LOGPROBS)?;
    fields.allow("echo", &[false.into()]);
    fields.allow("suffix", &["".into()]);
    fields.finish()?;
    if given.len() > most {
        return Err(Refusal::invalid(
            "prompt",
            format_args!("may be a list of {most} at most, with this 'n'"),
        ));
    }
    let encode = |prompt| match prompt {
        Prompt::Text(text) => fitting("prompt", vocabulary.encode_raw(&text, context), context),
        Prompt::Tokens(ids) if ids.iter().all(|id| (*id as usize) < vocabulary.size()) => {
            fitting("prompt", Ok(ids), context)
        }
        Prompt::Tokens(_) => Err(Refusal::invalid(
            "prompt",
            format_args!("may have token ids below {} only", vocabulary.size()),
        )),
    };
    let each = given.into_iter().map(encode).collect::<Result<_>>()?;
    Ok(Prompts { each, logprobs, max_tokens: USUAL_MAX_TOKENS, constraint: None, markup: None })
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
