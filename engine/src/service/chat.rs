//! Makes a prompt of a chat request.

use serde_json::{Map, Value};

use super::Engine;
use super::error::{Refusal, Result};
use super::fields::Fields;
use super::messages::{Message, inline_calls, inline_tool_messages, split_parallel_calls};
use super::options::MAX_LOGPROBS;
use super::prompts::{Prompts, fitting};
use super::tools::{Tools, answer_schema};
use crate::text::{
    CallHistory, CallStyle, OutputFormat, OutputParser, Reasoning, Template, ToolSupport,
    Vocabulary,
};

/// Set by the engine. Through these, a client could write control tokens or leave the prompt open.
const OWN_VARIABLES: [&str; 5] =
    ["messages", "tools", "add_generation_prompt", "bos_token", "eos_token"];

pub(super) fn prompts(mut fields: Fields, engine: &Engine) -> Result<Prompts> {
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

    let template = template(engine, &tools)?;
    for message in &mut messages {
        escape_message(message, &engine.vocabulary);
    }
    for tool in &mut tools.described {
        escape(tool, &engine.vocabulary);
    }
    let mut style = CallStyle::Tagged;
    match template.tools {
        ToolSupport::None => {
            inline_tool_messages(&mut messages, &std::mem::take(&mut tools.described))
        }
        ToolSupport::Native { style: own, history } => {
            style = own;
            match history {
                CallHistory::Rendered => {}
                CallHistory::OnePerTurn => messages = split_parallel_calls(messages),
                CallHistory::Dropped => inline_calls(&mut messages),
            }
        }
        ToolSupport::Unreadable => {}
    }
    let mut prompt = template.render(&messages, &tools.described, &variables).map_err(|cause| {
        Refusal::invalid(
            "messages",
            format_args!("is refused by the model's chat template: {cause}"),
        )
    })?;
    // Some templates open the reasoning whatever they are told.
    if variables.get("enable_thinking") == Some(&Value::Bool(false))
        && let Some(tags) = template.reasoning.tags()
        && prompt.trim_end().ends_with(&tags.open)
    {
        prompt.extend(["\n", &tags.close, "\n\n"]);
    }
    let context = engine.summary.context;
    let tokens = fitting("messages", engine.vocabulary.encode_rendered(&prompt, context), context)?;

    let names = tools.callable.iter().map(|tool| tool.name.clone()).collect::<Vec<_>>();
    let markup = OutputParser::new(
        (!names.is_empty()).then_some((style, names)),
        template.reasoning.tags(),
        &prompt,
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

/// The template for a chat, if the engine can read what the model would reply to it.
fn template<'a>(engine: &'a Engine, tools: &Tools) -> Result<&'a Template> {
    let refusal = |field, cause| {
        let problem = format!("cannot be used, since the model {cause}; use /v1/completions");
        Err(Refusal::unsupported(field, problem))
    };
    match engine.templates.for_chat(!tools.described.is_empty()) {
        None => refusal("messages", "has no chat template"),
        Some(template) if template.reasoning == Reasoning::Unreadable => {
            refusal("messages", "marks its reasoning in a format that this engine does not read")
        }
        Some(template)
            if template.tools == ToolSupport::Unreadable && !tools.callable.is_empty() =>
        {
            refusal("tools", "writes calls in a format that this engine does not read")
        }
        Some(template) => Ok(template),
    }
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

fn escape_message(message: &mut Value, vocabulary: &Vocabulary) {
    let reply = message["content"].as_str().filter(|_| message["role"] == "assistant");
    let reply = reply.map(|text| vocabulary.escaped_reply(text));
    escape(message, vocabulary);
    if let Some(reply) = reply {
        message["content"] = reply.into();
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
