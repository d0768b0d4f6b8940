//! Rules for a schema's arrays and objects.

use serde_json::{Value, json};

use super::rules::{Result, literal};
use super::values::{Syntax, ValueRules};
use crate::schema::{is_required, one_or_many};

/// llguidance writes a repeated rule out, so a higher `maxItems` is narrowed to this.
const MAX_REPEATS: u64 = 10_000;

impl Syntax {
    pub fn separator(self) -> &'static str {
        match self {
            Syntax::Json | Syntax::XmlValue => ", ",
            Syntax::Gemma => ",",
            Syntax::XmlParameters => "",
        }
    }

    /// The syntax of a member's value.
    fn inner(self) -> Syntax {
        if self == Syntax::XmlParameters { Syntax::XmlValue } else { self }
    }
}

impl ValueRules<'_> {
    pub fn array(&mut self, schema: &Value, syntax: Syntax) -> Result<String> {
        // Before 2020, a tuple's schemas were a list in `items`.
        let (leading, further) = match schema["items"].as_array() {
            Some(leading) => (&leading[..], schema.get("additionalItems")),
            None => (
                schema["prefixItems"].as_array().map_or(&[][..], Vec::as_slice),
                schema.get("items"),
            ),
        };
        let further = further.unwrap_or(&Value::Bool(true));
        let least = schema["minItems"].as_u64().unwrap_or(0);
        let room = (*further == false).then_some(leading.len() as u64);
        let most = schema["maxItems"]
            .as_u64()
            .map(|most| most.min(MAX_REPEATS))
            .into_iter()
            .chain(room)
            .min();
        if least > most.unwrap_or(MAX_REPEATS) {
            return Err("an array cannot have as many items as it must".into());
        }
        // The first item has no separator, so it is written out like a tuple's.
        let written_out = (leading.len().max(1) as u64).min(most.unwrap_or(u64::MAX));
        let separator = literal(syntax.separator());
        let mut rest = String::new();
        if most != Some(written_out) {
            let most = most.map_or(String::new(), |most| (most - written_out).to_string());
            rest = format!(
                "({separator} {}){{{},{most}}}",
                self.value(further, syntax)?,
                least.saturating_sub(written_out)
            );
        }
        for position in (0..written_out).rev() {
            let item = self.value(leading.get(position as usize).unwrap_or(further), syntax)?;
            let before = if position == 0 { "" } else { &separator };
            rest = self.rules.rule(format!("{before} {item} {rest}"))?
                + if position < least { "" } else { "?" };
        }
        Ok(format!(r#""[" {rest} "]""#))
    }

    /// An object that names its properties gets no others, which no schema forbids.
    pub fn object(&mut self, schema: &Value, syntax: Syntax) -> Result<String> {
        let others = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let described = schema["properties"].as_object().into_iter().flatten();
        let mut named = described.map(|(name, schema)| (&**name, schema)).collect::<Vec<_>>();
        let required = one_or_many(&schema["required"]).iter().filter_map(Value::as_str);
        named.extend(
            required
                .filter(|name| schema["properties"].get(name).is_none())
                .map(|name| (name, others)),
        );
        named.retain(|(name, property)| **property != false || is_required(schema, name));
        if syntax == Syntax::Gemma {
            // Its template sorts keys, and so the model does.
            named.sort_by_key(|(name, _)| name.to_lowercase());
        }
        let patterns =
            schema["patternProperties"].as_object().into_iter().flatten().collect::<Vec<_>>();
        if patterns.len() > usize::from(named.is_empty()) {
            self.cannot_enforce("patternProperties beside other properties")?;
        }
        let members = match patterns.first() {
            _ if !named.is_empty() => self.named_members(&named, schema, syntax)?,
            Some((pattern, values)) => {
                self.free_members(&json!({"pattern": pattern}), values, syntax)?
            }
            None if *others == false => String::new(),
            None => self.free_members(&json!({}), others, syntax)?,
        };
        Ok(if syntax == Syntax::XmlParameters {
            format!(r#"{members} """#)
        } else {
            format!(r#""{{" {members} "}}""#)
        })
    }

    /// The members in order, of which those that are not required may be left out.
    fn named_members(
        &mut self,
        named: &[(&str, &Value)],
        schema: &Value,
        syntax: Syntax,
    ) -> Result<String> {
        let separator = literal(syntax.separator());
        // For the members from some place on: the rule after an earlier member, and the rule where none came before.
        let mut following = String::new();
        let mut first_choices = Vec::new();
        let mut may_be_empty = true;
        for (name, property) in named.iter().rev() {
            let member =
                format!("{} {}", self.key(name, syntax)?, self.value(property, syntax.inner())?);
            let is_required = is_required(schema, name);
            if is_required {
                first_choices.clear();
                may_be_empty = false;
            }
            first_choices.push(format!("{member} {following}"));
            let optional = if is_required { "" } else { "?" };
            following = self.rules.rule(format!("({separator} {member}){optional} {following}"))?;
        }
        Ok(format!("({}){}", first_choices.join(" | "), if may_be_empty { "?" } else { "" }))
    }

    fn free_members(&mut self, keys: &Value, values: &Value, syntax: Syntax) -> Result<String> {
        let member =
            format!("{} {}", self.free_key(keys, syntax)?, self.value(values, syntax.inner())?);
        Ok(format!("({member} ({} {member})*)?", literal(syntax.separator())))
    }
}
