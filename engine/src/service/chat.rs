//! Makes a prompt of a chat request.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Engine;
use super::error::{Refusal, Result};
use super::fields::Fields;
use super::messages::Message;
use super::options::MAX_LOGPROBS;
use super::prompts::{Prompts, fitting, n_probs, unenforceable};
use super::tools::{Tools, answer_schema};
use crate::text::{Chat, Effort, OutputFormat, Prompt, PromptError};

/// Set by the engine. Through these, a client could write control tokens or leave the prompt open.
const OWN_VARIABLES: [&str; 5] =
    ["messages", "tools", "add_generation_prompt", "bos_token", "eos_token"];

pub(super) fn prompts(mut fields: Fields, engine: &Engine) -> Result<Prompts> {
    let messages = fields.require::<Vec<Message>>("messages")?.into_iter().enumerate();
    let messages = messages
        .map(|(position, message)| message.for_template(position))
        .collect::<Result<Vec<_>>>()?;
    if messages.is_empty() {
        return Err(Refusal::invalid("messages", "is empty"));
    }
    let mut tools = Tools::take(&mut fields)?;
    let answer = answer_schema(&mut fields)?;
    let variables = variables(&mut fields)?;
    let effort = effort(&mut fields)?;
    let logprobs = logprobs(&mut fields)?;
    fields.allow("echo", &[false.into()]);
    fields.finish()?;

    let template = engine.templates.for_chat(!tools.described.is_empty());
    let template = template.ok_or_else(|| only_completions("messages", "has no chat template"))?;
    let chat = Chat { messages, tools: std::mem::take(&mut tools.described), variables, effort };
    let Prompt { text, mut parser } =
        template.prompt(chat, &tools.callable, &engine.vocabulary).map_err(refusal)?;
    let context = engine.summary.context;
    let tokens = fitting("messages", engine.vocabulary.encode_rendered(&text, context), context)?;

    let Tools { must_call, may_call_several, .. } = tools;
    let form = OutputFormat {
        answer: answer.as_ref(),
        tools: &tools.callable,
        must_call,
        may_call_several,
    };
    let constraint = (answer.is_some() || tools.need_a_grammar())
        .then(|| engine.grammars.compile(&form, &mut parser));
    let constraint = constraint.transpose().map_err(|cause| {
        let field = if answer.is_some() && !must_call { "response_format" } else { "tools" };
        unenforceable(field, &cause)
    })?;
    Ok(Prompts {
        each: vec![tokens],
        logprobs,
        max_tokens: context,
        constraint,
        markup: Some(parser),
        echoes: Vec::new(),
    })
}

fn refusal(error: PromptError) -> Refusal {
    match error {
        PromptError::UnreadableReasoning => only_completions(
            "messages",
            "marks its reasoning in a format that this engine does not read",
        ),
        PromptError::UnreadableCalls => {
            only_completions("tools", "writes calls in a format that this engine does not read")
        }
        PromptError::ToolName(name) => Refusal::invalid(
            "tools",
            format_args!("has a name that this model's calls cannot spell: {name:?}"),
        ),
        PromptError::Refused(cause) => Refusal::invalid(
            "messages",
            format_args!("is refused by the model's chat template: {cause}"),
        ),
    }
}

fn only_completions(field: &str, cause: &str) -> Refusal {
    Refusal::unsupported(
        field,
        format_args!("cannot be used, since the model {cause}; use /v1/completions"),
    )
}

fn variables(fields: &mut Fields) -> Result<Map<String, Value>> {
    let variables: Map<String, Value> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    if let Some(name) = OWN_VARIABLES.iter().find(|name| variables.contains_key(**name)) {
        return Err(Refusal::invalid("chat_template_kwargs", format_args!("may not set {name}")));
    }
    Ok(variables)
}

/// `reasoning_effort`, or else Ollama's `think`, or the `enable_thinking` of Qwen's API.
fn effort(fields: &mut Fields) -> Result<Option<Effort>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected true, false, or an effort such as low or high")]
    enum Thinking {
        Switch(bool),
        Level(Effort),
    }
    let mut effort = fields.take("reasoning_effort")?;
    for name in ["think", "enable_thinking"] {
        let asked = match fields.take(name)? {
            None => continue,
            Some(Thinking::Level(level)) => level,
            Some(Thinking::Switch(false)) => Effort::None,
            Some(Thinking::Switch(true)) => {
                effort.filter(|level| *level != Effort::None).unwrap_or(Effort::Medium)
            }
        };
        if *effort.get_or_insert(asked) != asked {
            return Err(Refusal::invalid(
                name,
                "differs from 'reasoning_effort', which means the same",
            ));
        }
    }
    Ok(effort)
}

fn logprobs(fields: &mut Fields) -> Result<Option<usize>> {
    let of_llama_cpp = n_probs(fields)?;
    match (fields.take("logprobs")?, fields.within("top_logprobs", 0..=MAX_LOGPROBS)?) {
        (Some(true), count) => Ok(count.or(of_llama_cpp).or(Some(0))),
        (_, None | Some(0)) => Ok(of_llama_cpp),
        _ => Err(Refusal::invalid("top_logprobs", "needs 'logprobs' to be true")),
    }
}
