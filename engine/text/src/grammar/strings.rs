//! Rules for a schema's strings, keys and constants.
//!
//! A string that is not escaped is one terminal with its delimiters, since llguidance's lexer would
//! otherwise take the closing one for more of the string.

use serde_json::{Value, json};

use super::rules::{ANY_TEXT, Result, Strictness, literal, regex};
use super::values::{Syntax, ValueRules};
use crate::formats::xml::{PARAMETER, PARAMETER_END};
use crate::formats::{GEMMA_QUOTE, is_plain_name};
use crate::schema::{Pattern, format_regex, has_look_around};
use crate::template::spaced_json;

const STRING_KEYWORDS: [&str; 4] = ["pattern", "format", "minLength", "maxLength"];

/// A key that needs no quotes in any syntax.
const PLAIN_KEY: &str = r"/[\w.$@-]{1,64}/";

pub(super) fn xml_value_end() -> String {
    literal(&format!("\n{PARAMETER_END}\n"))
}

impl ValueRules<'_> {
    pub fn string(&mut self, schema: &Value, syntax: Syntax) -> Result<String> {
        if syntax == Syntax::Json && !schema["pattern"].as_str().is_some_and(has_look_around) {
            let keywords = STRING_KEYWORDS
                .iter()
                .filter_map(|keyword| Some((*keyword, schema.get(keyword)?.clone())));
            return self
                .rules
                .json(keywords.chain([("type", "string".into())]).collect(), Strictness::Exact);
        }
        let without = |text| format!("~({ANY_TEXT} {} {ANY_TEXT})", literal(text));
        let (open, inside, close) = match syntax {
            // Only the strings that need no escapes.
            Syntax::Json => (literal("\""), r#"/[^"\\\x00-\x1f]*/"#.into(), literal("\"")),
            Syntax::Gemma => (literal(GEMMA_QUOTE), without(GEMMA_QUOTE), literal(GEMMA_QUOTE)),
            Syntax::XmlValue | Syntax::XmlParameters => {
                (String::new(), without(PARAMETER_END), xml_value_end())
            }
        };
        let inside = self.restricted(&format!("{ANY_TEXT} & {inside}"), schema)?;
        self.rules.terminal(format!("{open} {inside} {close}"))
    }

    /// A member's key, with what comes between it and the value.
    pub fn key(&mut self, name: &str, syntax: Syntax) -> Result<String> {
        Ok(literal(&match syntax {
            Syntax::Json | Syntax::XmlValue => format!("{}: ", json!(name)),
            Syntax::Gemma => gemma_key(name)?,
            Syntax::XmlParameters => format!("{PARAMETER}{}>\n", unescaped(name, ">")?),
        }))
    }

    /// As [`Self::key`], for any key that the schema allows.
    pub fn free_key(&mut self, schema: &Value, syntax: Syntax) -> Result<String> {
        Ok(match syntax {
            Syntax::Json | Syntax::XmlValue => {
                format!(r#"{} ": ""#, self.string(schema, Syntax::Json)?)
            }
            Syntax::Gemma => format!(
                r#"({} | {}) ":""#,
                self.restricted(PLAIN_KEY, schema)?,
                self.string(schema, syntax)?
            ),
            Syntax::XmlParameters => {
                format!(r#"{} {} ">\n""#, literal(PARAMETER), self.restricted(PLAIN_KEY, schema)?)
            }
        })
    }

    pub fn constant(&mut self, value: &Value, syntax: Syntax) -> Result<String> {
        let in_xml = |text: &str| {
            Ok(literal(&format!("{}\n{PARAMETER_END}\n", unescaped(text, PARAMETER_END)?)))
        };
        let with_python =
            |python| Ok(format!("{} | {}", in_xml(&value.to_string())?, in_xml(python)?));
        match (syntax, value) {
            (Syntax::Json, _) => Ok(literal(&spaced_json(value))),
            (Syntax::Gemma, _) => Ok(literal(&in_gemma(value)?)),
            (Syntax::XmlParameters, _) => Err("its arguments are a constant".into()),
            (Syntax::XmlValue, Value::String(text)) => in_xml(text),
            // Qwen's templates write these as Python does, and so the model may.
            (Syntax::XmlValue, Value::Null) => with_python("None"),
            (Syntax::XmlValue, Value::Bool(flag)) => {
                with_python(if *flag { "True" } else { "False" })
            }
            (Syntax::XmlValue, _) => in_xml(&spaced_json(value)),
        }
    }

    /// A terminal for those texts of `base` that a string's schema allows.
    fn restricted(&mut self, base: &str, schema: &Value) -> Result<String> {
        let mut demands = vec![base.to_owned()];
        demands.extend(schema["format"].as_str().and_then(format_regex).as_deref().map(regex));
        let [least, most] = ["minLength", "maxLength"].map(|keyword| schema[keyword].as_u64());
        if least.or(most).is_some() {
            let most = most.map_or(String::new(), |most| most.min(u32::MAX.into()).to_string());
            demands.push(format!("/(?s:.{{{},{most}}})/", least.unwrap_or(0)));
        }
        match schema["pattern"].as_str().map(Pattern::parse) {
            Some(Ok(Pattern { required, forbidden })) => {
                demands.extend(required.iter().map(|expression| regex(expression)));
                demands
                    .extend(forbidden.iter().map(|expression| format!("~{}", regex(expression))));
            }
            Some(Err(cause)) => self.cannot_enforce("a pattern").map_err(|_| cause)?,
            None => {}
        }
        self.rules.terminal(demands.join(" & "))
    }
}

fn in_gemma(value: &Value) -> Result<String> {
    let joined = |parts: Result<Vec<String>>| parts.map(|parts| parts.join(","));
    Ok(match value {
        Value::String(text) => {
            format!("{GEMMA_QUOTE}{}{GEMMA_QUOTE}", unescaped(text, GEMMA_QUOTE)?)
        }
        Value::Array(items) => format!("[{}]", joined(items.iter().map(in_gemma).collect())?),
        Value::Object(members) => {
            let members =
                members.iter().map(|(name, value)| Ok(gemma_key(name)? + &in_gemma(value)?));
            format!("{{{}}}", joined(members.collect())?)
        }
        scalar => scalar.to_string(),
    })
}

fn gemma_key(name: &str) -> Result<String> {
    let is_bare = is_plain_name(name) && !name.contains([':', ',']);
    Ok(if is_bare { name.to_owned() } else { in_gemma(&name.into())? } + ":")
}

/// A text that is written as it is cannot have the delimiter that ends it.
fn unescaped<'a>(text: &'a str, end: &str) -> Result<&'a str> {
    if text.contains(end) {
        return Err(format!(
            "a name or a constant has {end}, which this model's format cannot write"
        ));
    }
    Ok(text)
}
