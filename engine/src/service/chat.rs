//! Makes a prompt of a chat request.

use serde_json::{Map, Value};

use super::Engine;
use super::error::{Refusal, Result};
use super::fields::Fields;
use super::messages::{Message, inline_tool_messages};
use super::options::MAX_LOGPROBS;
use super::prompts::{Prompts, fitting};
use super::tools::{Tools, answer_schema};
use crate::text::{CallStyle, OutputFormat, OutputParser, Vocabulary};

/// Set by the engine. Through these, a client could write control tokens or leave the prompt open.
const OWN_VARIABLES: [&str; 5] =
    ["messages", "tools", "add_generation_prompt", "bos_token", "eos_token"];

pub(super) fn prompts(mut fields: Fields, engine: &Engine) -> Result<Prompts> {
    let Some(template) = &engine.template else {
        return Err(Refusal::unsupported(
            "messages",
            "cannot be used, since the model has no chat template; use /v1/completions",
        ));
    };
    let messages = fields.require::<Vec<Message>>("messages")?.into_iter().enumerate();
    let mut messages = messages
        .map(|(position, message)| message.for_template(position))
        .collect::<Result<Vec<_>>>()?;
    if messages.is_empty() {
        return Err(Refusal::invalid("messages", "is empty"));
    }
    let mut tools = Tools::take(&mut fields)?;
    let answer = answer_schema(&mut fields)?;
    let variables = variables(&mut fields, &engine.vocabulary)?;
    let logprobs = logprobs(&mut fields)?;
    fields.allow("modalities", &[["text"].into()]);
    fields.finish()?;

    if template.call_style.is_none() {
        inline_tool_messages(&mut messages, &std::mem::take(&mut tools.described));
    }
    for value in messages.iter_mut().chain(&mut tools.described) {
        escape(value, &engine.vocabulary);
    }
    let prompt = template.render(&messages, &tools.described, &variables).map_err(|cause| {
        Refusal::invalid(
            "messages",
            format_args!("is refused by the model's chat template: {cause}"),
        )
    })?;
    let context = engine.summary.context;
    let tokens = fitting("messages", engine.vocabulary.encode_rendered(&prompt, context), context)?;

    let style = template.call_style.unwrap_or(CallStyle::Tagged);
    let names = tools.callable.iter().map(|tool| tool.name.clone()).collect::<Vec<_>>();
    let markup = OutputParser::new(
        (!names.is_empty()).then_some((style, names)),
        template.has_reasoning.then_some(&prompt),
    );
    let Tools { must_call, may_call_several, .. } = tools;
    let form = OutputFormat {
        answer: answer.as_ref(),
        tools: &tools.callable,
        style,
        must_call,
        may_call_several,
    };
    let constraint = (answer.is_some() || tools.need_a_grammar())
        .then(|| engine.grammars.compile(&form, &markup));
    let constraint = constraint.transpose().map_err(|cause| {
        let field = if answer.is_some() && !must_call { "response_format" } else { "tools" };
        Refusal::unsupported(field, format_args!("has a schema that cannot be enforced: {cause}"))
    })?;
    Ok(Prompts {
        each: vec![tokens],
        logprobs,
        max_tokens: context,
        constraint,
        markup: Some(markup),
    })
}

fn variables(fields: &mut Fields, vocabulary: &Vocabulary) -> Result<Map<String, Value>> {
    let mut variables: Map<String, Value> =
        fields.take("chat_template_kwargs")?.unwrap_or_default();
    if let Some(name) = OWN_VARIABLES.iter().find(|name| variables.contains_key(**name)) {
        return Err(Refusal::invalid("chat_template_kwargs", format_args!("may not set {name}")));
    }
    match fields.take::<String>("reasoning_effort")?.as_deref() {
        None => {}
        Some("none") => drop(variables.insert("enable_thinking".into(), false.into())),
        Some(_) => {
            return Err(Refusal::unsupported(
                "reasoning_effort",
                "can only be none, which turns reasoning off",
            ));
        }
    }
    for value in variables.values_mut() {
        escape(value, vocabulary);
    }
    Ok(variables)
}

fn logprobs(fields: &mut Fields) -> Result<Option<usize>> {
    match (fields.take("logprobs")?, fields.within("top_logprobs", 0..=MAX_LOGPROBS)?) {
        (Some(true), count) => Ok(Some(count.unwrap_or(0))),
        (_, None | Some(0)) => Ok(None),
        _ => Err(Refusal::invalid("top_logprobs", "needs 'logprobs' to be true")),
    }
}

/// Every text of the client's, keys too.
fn escape(value: &mut Value, vocabulary: &Vocabulary) {
    match value {
        Value::String(text) => *text = vocabulary.escaped(text),
        Value::Array(items) => {
            for item in items.iter_mut() {
                escape(item, vocabulary);
            }
        }
        Value::Object(members) => {
            *members = std::mem::take(members)
                .into_iter()
                .map(|(key, value)| (vocabulary.escaped(&key), value))
                .collect();
            for member in members.values_mut() {
                escape(member, vocabulary);
            }
        }
        _ => {}
    }
}
