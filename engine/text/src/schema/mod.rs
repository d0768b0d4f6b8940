//! JSON Schema: what a schema allows, and its rewriting into what a grammar can enforce.

mod normalise;
mod pattern;

use serde_json::Value;

pub(crate) use self::normalise::normalised;
pub(crate) use self::pattern::{Pattern, format_regex, has_look_around};

/// References may form a circle, so following them stops after this many schemas.
const MAX_VISITS: usize = 64;

/// Longer lists of constants, branches or properties are not examined, which bounds the work on any schema.
const MAX_COMPARED: usize = 64;

const MAX_REFERENCE_BYTES: usize = 1 << 10;

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Types(u8);

impl Types {
    const NAMES: [&str; 6] = ["string", "null", "boolean", "number", "array", "object"];
    pub const STRING: Types = Types(1);
    pub const ANY: Types = Types(0b11_1111);

    /// At least the types that the schema allows. Its references point into `root`.
    pub fn of(schema: &Value, root: &Value) -> Types {
        let mut types = 0;
        let mut pending = vec![schema];
        for _ in 0..MAX_VISITS {
            let Some(schema) = pending.pop() else { return Types(types) };
            let branches =
                ["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema[key].as_array());
            let is_short = |list: &&[Value]| list.len() <= MAX_COMPARED;
            if let Some(names) = schema.get("type").map(one_or_many).filter(is_short) {
                let names = names.iter().filter_map(Value::as_str);
                types = names.fold(types, |types, name| types | Types::named(name).0);
            } else if let Some(values) = constants(schema).filter(is_short) {
                types = values.iter().fold(types, |types, value| types | Types::of_value(value).0);
            } else if let Some(target) = target(schema, root) {
                pending.push(target);
            } else if let Some(branches) =
                branches.filter(|branches| branches.len() <= MAX_COMPARED)
            {
                pending.extend(branches);
            } else if *schema != false {
                break;
            }
        }
        Types::ANY
    }

    pub fn of_value(value: &Value) -> Types {
        Types::named(match value {
            Value::String(_) => "string",
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        })
    }

    pub fn overlaps(self, other: Types) -> bool {
        self.0 & other.0 != 0
    }

    fn named(name: &str) -> Types {
        let name = if name == "integer" { "number" } else { name };
        Types::NAMES
            .iter()
            .position(|known| *known == name)
            .map_or(Types::ANY, |bit| Types(1 << bit))
    }
}

/// The values of `const` or `enum`.
pub(crate) fn constants(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

pub(crate) fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// What the schema's `$ref` points at, if that is within `root`.
pub(crate) fn target<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    let reference =
        schema["$ref"].as_str().filter(|reference| reference.len() <= MAX_REFERENCE_BYTES)?;
    root.pointer(reference.strip_prefix('#')?)
}

/// The schema at the end of a chain of references.
pub(crate) fn resolved<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let chain = std::iter::successors(Some(schema), |schema| target(schema, root));
    chain.take(MAX_VISITS).last().unwrap_or(schema)
}

pub(crate) fn is_required(schema: &Value, property: &str) -> bool {
    one_or_many(&schema["required"]).iter().any(|name| name == property)
}
