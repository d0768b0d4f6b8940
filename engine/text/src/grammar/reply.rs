//! The grammar of a whole reply: reasoning, and then an answer or calls in the model's format.

use serde_json::{Value, json};

use super::rules::{ANY_TEXT, Result, Rules, Strictness, literal};
use super::values::{Syntax, ValueRules};
use super::{OutputFormat, Tool};
use crate::OutputParser;
use crate::formats::{CallBody, CallFormat, harmony, mistral, xml};
use crate::schema::normalised;

/// `strictness` applies to the tools that are not strict.
pub(super) fn lark(
    form: &OutputFormat,
    parser: &OutputParser,
    strictness: Strictness,
) -> Result<String> {
    let mut rules = Rules::default();
    let format = parser.format;
    let answer = form.answer.filter(|_| !form.must_call);
    let answer = answer
        .map(|schema| value(&mut rules, schema, Syntax::Json, Strictness::Exact))
        .transpose()?;
    let each_call = form.tools.iter().map(|tool| call(&mut rules, format, tool, strictness));
    let each_call = each_call.collect::<Result<Vec<_>>>()?;
    let call = (!each_call.is_empty()).then(|| rules.rule(each_call.join(" | "))).transpose()?;
    let reply = Reply { form, parser, answer, call };
    let start = if format.body == CallBody::Harmony {
        reply.in_messages(&mut rules)
    } else {
        reply.in_tags(&mut rules)
    };
    rules.into_lark(&start?)
}

/// With the rules for the answer, if it has a schema, and for any one call, if there are tools.
struct Reply<'a> {
    form: &'a OutputFormat<'a>,
    parser: &'a OutputParser,
    answer: Option<String>,
    call: Option<String>,
}

impl Reply<'_> {
    fn in_tags(self, rules: &mut Rules) -> Result<String> {
        let CallFormat { open, close, padding, separator, body, .. } = *self.parser.format;
        let more = |next: String| {
            if self.form.may_call_several { format!("({next})*") } else { String::new() }
        };
        let is_free = self.answer.is_none() && !self.form.must_call;
        let mut choices = Vec::from_iter(self.answer);
        if let Some(call) = &self.call {
            let [start, between, padding, end] = [open, separator, padding, close].map(literal);
            let (after_tag, further) = if body == CallBody::List {
                // Some templates have a space after the tag.
                (
                    format!(
                        r#"("[" | " [") {call} {} "]" {end}"#,
                        more(format!("{between} {call}"))
                    ),
                    String::new(),
                )
            } else {
                let after_tag = format!("{padding} {call} {padding} {end}");
                let further = more(format!("{between} {start} {after_tag}"));
                (after_tag, further)
            };
            if is_free && !open.is_empty() {
                let tagged = format!(
                    "{} {after_tag}",
                    rules.text_through(self.parser.format.opening_tags())?
                );
                let further = if body == CallBody::List { further } else { more(tagged.clone()) };
                // Free text has room for reasoning already.
                return Ok(format!("{ANY_TEXT} | {tagged} {further}"));
            }
            choices.push(format!("{start} {after_tag} {further}"));
            choices.extend(is_free.then(|| r"/[^{\s](?s:.*)/".into()));
        }
        let mut before =
            if self.parser.drops_prefix_space { r#"" "? "#.to_owned() } else { String::new() };
        if let Some(tags) = &self.parser.tags {
            let rest = format!(r"{} /\n{{1,2}}/?", rules.text_through([&*tags.close])?);
            if self.parser.may_reason() {
                before += &format!("({} {rest})?", literal(&tags.open));
            } else if self.parser.is_reasoning() {
                before = rest;
            }
        }
        Ok(format!("{before} ({})", choices.join(" | ")))
    }

    /// gpt-oss ends its reply after one call.
    fn in_messages(self, rules: &mut Rules) -> Result<String> {
        let header =
            |channel| literal(&format!("{}{channel}{}", harmony::CHANNEL, harmony::MESSAGE));
        let rest = format!("{} {}", rules.text_through([harmony::END])?, literal(harmony::START));
        let mut before = format!("({} {rest})?", header("analysis"));
        if self.answer.is_none() {
            before += &format!(" ({} {rest})?", header("commentary"));
        }
        let answer = format!("{} {}", header("final"), self.answer.as_deref().unwrap_or(ANY_TEXT));
        let choices = self.call.into_iter().chain((!self.form.must_call).then_some(answer));
        Ok(format!("{before} ({})", choices.collect::<Vec<_>>().join(" | ")))
    }
}

/// One call of the tool, within any tags.
fn call(
    rules: &mut Rules,
    format: &CallFormat,
    tool: &Tool,
    strictness: Strictness,
) -> Result<String> {
    let strictness = if tool.is_strict { Strictness::Exact } else { strictness };
    let any_object = json!({"type": "object"});
    let schema = if strictness == Strictness::AnyObject { &any_object } else { &tool.parameters };
    let syntax = match format.body {
        CallBody::Xml => Syntax::XmlParameters,
        CallBody::Gemma => Syntax::Gemma,
        _ => Syntax::Json,
    };
    let arguments = value(rules, schema, syntax, strictness)?;
    let name = &tool.name;
    let id = format!("/[A-Za-z0-9]{{{}}}/", mistral::ID_LENGTH);
    let object = |key| {
        format!("{} {arguments}", literal(&format!(r#"{{"name": {}, "{key}": "#, json!(name))))
    };
    Ok(match format.body {
        CallBody::Object { arguments_key } => format!(r#"{} "}}""#, object(arguments_key)),
        // The id is the model's habit, and is not used.
        CallBody::List if format.has_ids => {
            format!(r#"{} ({} {id} "\"")? "}}""#, object("arguments"), literal(r#", "id": ""#))
        }
        CallBody::List => format!(r#"{} "}}""#, object("arguments")),
        CallBody::Mistral => {
            let id = if format.has_ids {
                format!("({} {id})?", literal(mistral::CALL_ID))
            } else {
                String::new()
            };
            format!("{} {id} {} {arguments}", literal(name), literal(mistral::ARGS))
        }
        CallBody::Xml => {
            let start = literal(&format!("{}{name}>\n", xml::FUNCTION));
            format!("{start} {arguments} {}", literal(xml::FUNCTION_END))
        }
        CallBody::Gemma => format!("{} {arguments}", literal(&format!("call:{name}"))),
        CallBody::Harmony => {
            use harmony::{CHANNEL, CONSTRAIN, MESSAGE, RECIPIENT};
            let channel_first = literal(&format!("{CHANNEL}commentary {RECIPIENT}{name}"));
            let recipient_first = literal(&format!(" {RECIPIENT}{name}{CHANNEL}commentary"));
            let kinds = ["", " json", &format!(" {CONSTRAIN}json")]
                .map(|kind| literal(&format!("{kind}{MESSAGE}")));
            format!("({channel_first} | {recipient_first}) ({}) {arguments}", kinds.join(" | "))
        }
    })
}

fn value(
    rules: &mut Rules,
    schema: &Value,
    syntax: Syntax,
    strictness: Strictness,
) -> Result<String> {
    let normalised = normalised(schema);
    if syntax == Syntax::Json && !normalised.has_look_around {
        rules.json(normalised.schema, strictness)
    } else {
        ValueRules::new(rules, &normalised.schema, strictness).root(syntax)
    }
}
