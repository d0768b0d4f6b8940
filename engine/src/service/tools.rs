//! The tools of a chat request, and the form that its reply must have.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::error::{Refusal, Result};
use super::fields::Fields;
use crate::text::Tool;

const MAX_TOOLS: usize = 512;

pub(super) struct Tools {
    /// The tools as the client gave them, for the prompt.
    pub described: Vec<Value>,
    /// The tools that the reply may call.
    pub callable: Vec<Tool>,
    pub must_call: bool,
    pub may_call_several: bool,
    /// Whether the prompt may describe tools that are not to be called.
    is_narrowed: bool,
}

impl Tools {
    pub fn take(fields: &mut Fields) -> Result<Tools> {
        let described: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        if described.len() > MAX_TOOLS {
            return Err(Refusal::invalid("tools", format_args!("may have {MAX_TOOLS} at most")));
        }
        let mut callable =
            described.iter().enumerate().map(read_tool).collect::<Result<Vec<_>>>()?;
        let choice = fields.take::<Value>("tool_choice")?.unwrap_or("auto".into());
        let allowed = &choice["allowed_tools"];
        let name_of = |tool: &Value| tool["function"]["name"].as_str().map(str::to_owned);
        let (mode, names) =
            match (choice.as_str(), allowed["mode"].as_str(), allowed["tools"].as_array()) {
                (Some(mode), ..) => (mode, None),
                (None, Some(mode), Some(tools)) => {
                    (mode, Some(tools.iter().filter_map(name_of).collect::<HashSet<_>>()))
                }
                _ => name_of(&choice).map_or(("", None), |name| ("required", Some([name].into()))),
            };
        let must_call = match mode {
            "auto" | "none" => false,
            // The second is Mistral's word for it.
            "required" | "any" => true,
            _ => {
                let problem = "must be auto, none, required, one function or allowed_tools";
                return Err(Refusal::unsupported("tool_choice", problem));
            }
        };
        callable.retain(|tool| {
            mode != "none" && names.as_ref().is_none_or(|names| names.contains(&tool.name))
        });
        if must_call && callable.is_empty() {
            return Err(Refusal::invalid("tool_choice", "asks for a tool that is not in 'tools'"));
        }
        Ok(Tools {
            callable,
            must_call,
            may_call_several: fields.take("parallel_tool_calls")?.unwrap_or(true)
                && name_of(&choice).is_none(),
            is_narrowed: names.is_some(),
            described,
        })
    }

    pub fn need_a_grammar(&self) -> bool {
        !self.callable.is_empty()
            && (self.must_call
                || self.is_narrowed
                || self.callable.iter().any(|tool| tool.is_strict)
                || !self.may_call_several)
    }
}

fn read_tool((position, tool): (usize, &Value)) -> Result<Tool> {
    let place = format!("tools[{position}]");
    let function = &tool["function"];
    if tool["type"] != "function" {
        return Err(Refusal::unsupported(
            &place,
            "is not of the type function, which is the only one that this engine has",
        ));
    }
    let mut parameters = match &function["parameters"] {
        Value::Null => json!({"additionalProperties": false}),
        parameters => parameters.clone(),
    };
    let (Some(name), Some(schema)) =
        (function["name"].as_str().filter(|name| !name.is_empty()), parameters.as_object_mut())
    else {
        return Err(Refusal::invalid(
            &place,
            "needs a function with a name, whose parameters are an object",
        ));
    };
    schema.entry("type").or_insert("object".into());
    // JSON Schema would allow any others, but a tool has no use for arguments that it does not name.
    if schema.contains_key("properties") {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    Ok(Tool { name: name.into(), parameters, is_strict: function["strict"] == true })
}

/// The schema that `response_format` asks for, if it asks for one.
pub(super) fn answer_schema(fields: &mut Fields) -> Result<Option<Value>> {
    let Some(format) = fields.take::<Value>("response_format")? else { return Ok(None) };
    // llama.cpp also takes the schema beside the type.
    match (format["type"].as_str(), format["json_schema"].get("schema").or(format.get("schema"))) {
        (Some("text"), _) => Ok(None),
        (Some("json_object"), None) => Ok(Some(json!({"type": "object"}))),
        (Some("json_schema" | "json_object"), Some(schema))
            if schema.is_object() || *schema == true =>
        {
            Ok(Some(schema.clone()))
        }
        _ => Err(Refusal::invalid(
            "response_format",
            "must be text, json_object, or json_schema with an object as its json_schema.schema",
        )),
    }
}
