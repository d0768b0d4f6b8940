//! Rules for the values of a schema, where llguidance's own will not do: in the syntaxes that are
//! not JSON, and in JSON with a pattern that looks ahead.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::rules::{Result, Rules, Strictness};
use crate::schema::{constants, one_or_many, target};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Syntax {
    Json,
    Gemma,
    /// The parameters of a call in Qwen's XML.
    XmlParameters,
    /// The value of one of them, with its closing tag. A string is bare, and the rest is JSON.
    XmlValue,
}

/// Keywords that restrict a value, and that only llguidance's JSON has, or nothing does.
const UNSUPPORTED: [&str; 16] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "unevaluatedItems",
    "unevaluatedProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "$dynamicRef",
    "$recursiveRef",
    "oneOf",
    "allOf",
];

/// Keywords that restrict nothing.
const ANNOTATIONS: [&str; 12] = [
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "$schema",
    "$id",
    "$defs",
    "definitions",
    "discriminator",
    "readOnly",
    "writeOnly",
];

const NUMBER_KEYWORDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];

pub(super) struct ValueRules<'a> {
    pub rules: &'a mut Rules,
    root: &'a Value,
    strictness: Strictness,
    /// The rules that may refer to themselves: those of references, and under `None` that of any value.
    recursive: HashMap<(Option<String>, Syntax), String>,
}

impl<'a> ValueRules<'a> {
    pub fn new(rules: &'a mut Rules, root: &'a Value, strictness: Strictness) -> ValueRules<'a> {
        ValueRules { rules, root, strictness, recursive: HashMap::new() }
    }

    pub fn root(mut self, syntax: Syntax) -> Result<String> {
        self.value(self.root, syntax)
    }

    /// Gives the name of a rule for the schema's values.
    pub fn value(&mut self, schema: &Value, syntax: Syntax) -> Result<String> {
        let mut keywords = match schema {
            Value::Bool(true) => Map::new(),
            Value::Object(keywords) => {
                let restricting =
                    keywords.iter().filter(|(keyword, _)| !ANNOTATIONS.contains(&keyword.as_str()));
                restricting.map(|(keyword, value)| (keyword.clone(), value.clone())).collect()
            }
            _ => return Err("a part of it allows nothing".into()),
        };
        self.rules.spend(serde_json::to_string(&keywords).map_or(0, |text| text.len()))?;
        if keywords.is_empty() {
            let types = json!({"type": ["string", "number", "boolean", "null", "array", "object"]});
            return self.recursive(None, &types, syntax);
        } else if let Some(reference) = keywords.shift_remove("$ref") {
            let target = target(schema, self.root).ok_or("a reference points outside it")?;
            if keywords.keys().any(|keyword| keyword != "type") {
                self.cannot_enforce("a keyword beside $ref")?;
            }
            return self.recursive(Some(reference.to_string()), target, syntax);
        }
        for keyword in ["anyOf", "allOf", "oneOf"] {
            let Some(Value::Array(branches)) = keywords.get(keyword).cloned() else { continue };
            if keyword != "anyOf" && branches.len() > 1 {
                self.cannot_enforce(keyword)?;
            }
            keywords.shift_remove(keyword);
            return self.any_of(&branches, &keywords, syntax);
        }
        if let Some(keyword) = UNSUPPORTED.iter().find(|keyword| keywords.contains_key(**keyword)) {
            self.cannot_enforce(keyword)?;
        }
        let choices = match constants(schema) {
            Some(values) => values.iter().map(|value| self.constant(value, syntax)).collect(),
            None => self.of_each_type(schema, syntax),
        };
        self.choice(choices?)
    }

    /// An error for a strict schema. Any other goes on without the keyword.
    pub fn cannot_enforce(&self, what: &str) -> Result<()> {
        match self.strictness {
            Strictness::Exact => {
                Err(format!("it has {what}, which is not implemented for this model's format"))
            }
            Strictness::BestEffort | Strictness::AnyObject => Ok(()),
        }
    }

    fn recursive(
        &mut self,
        reference: Option<String>,
        schema: &Value,
        syntax: Syntax,
    ) -> Result<String> {
        let key = (reference, syntax);
        if let Some(name) = self.recursive.get(&key) {
            return Ok(name.clone());
        }
        let name = self.rules.new_name("recursive");
        self.recursive.insert(key, name.clone());
        let body = self.value(schema, syntax)?;
        self.rules.define(&name, &body)?;
        Ok(name)
    }

    /// The keywords beside a choice apply to each of its branches.
    fn any_of(
        &mut self,
        branches: &[Value],
        shared: &Map<String, Value>,
        syntax: Syntax,
    ) -> Result<String> {
        let mut choices = Vec::new();
        for branch in branches.iter().filter(|branch| **branch != false) {
            let mut merged = branch.as_object().cloned().unwrap_or_default();
            for (keyword, value) in shared {
                if merged.entry(keyword).or_insert(value.clone()) != value {
                    self.cannot_enforce(&format!("{keyword} both beside a choice and in it"))?;
                }
            }
            choices.push(self.value(&merged.into(), syntax)?);
        }
        self.choice(choices)
    }

    fn choice(&mut self, choices: Vec<String>) -> Result<String> {
        if choices.is_empty() {
            return Err("a part of it allows nothing".into());
        }
        self.rules.rule(choices.join(" | "))
    }

    fn of_each_type(&mut self, schema: &Value, syntax: Syntax) -> Result<Vec<String>> {
        let has = |keywords: &[&str]| keywords.iter().any(|keyword| schema.get(keyword).is_some());
        let implied = match () {
            () if has(&["properties", "additionalProperties", "required"]) => json!("object"),
            () if has(&["items", "prefixItems"]) => json!("array"),
            () => json!(["string", "number", "boolean", "null", "array", "object"]),
        };
        let types = one_or_many(schema.get("type").unwrap_or(&implied)).iter();
        let types = types.filter(|name| syntax != Syntax::XmlParameters || *name == "object");
        types.map(|name| self.of_type(name.as_str().unwrap_or_default(), schema, syntax)).collect()
    }

    fn of_type(&mut self, name: &str, schema: &Value, syntax: Syntax) -> Result<String> {
        match name {
            "string" => self.string(schema, syntax),
            "null" => self.constant(&Value::Null, syntax),
            "boolean" => Ok(format!(
                "{} | {}",
                self.constant(&true.into(), syntax)?,
                self.constant(&false.into(), syntax)?
            )),
            _ if syntax == Syntax::XmlValue => {
                let json = self.of_type(name, schema, Syntax::Json)?;
                Ok(format!("{json} {}", super::strings::xml_value_end()))
            }
            "number" | "integer" => {
                let bounds = NUMBER_KEYWORDS
                    .iter()
                    .filter_map(|keyword| Some((*keyword, schema.get(keyword)?.clone())));
                self.rules.json(bounds.chain([("type", name.into())]).collect(), self.strictness)
            }
            "array" => self.array(schema, syntax),
            "object" => self.object(schema, syntax),
            _ => Err(format!("it has the type {name:?}, which JSON does not")),
        }
    }
}
