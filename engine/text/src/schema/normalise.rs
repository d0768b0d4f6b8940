//! Rewrites the idioms of Zod and Pydantic into keywords that a grammar can enforce.

use serde_json::{Map, Value, json};

use super::{
    MAX_COMPARED, Pattern, Types, constants, format_regex, has_look_around, is_required, resolved,
};

/// The largest integer that a float holds exactly. Bounds beyond it are narrowed to it.
const MAX_BOUND: i64 = (1 << 53) - 1;

const SUBSCHEMAS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"];
const NAMED_SUBSCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

pub(crate) struct Normalised {
    pub schema: Value,
    /// Whether a pattern looks ahead or behind, which llguidance's JSON cannot.
    pub has_look_around: bool,
}

pub(crate) fn normalised(root: &Value) -> Normalised {
    let mut schema = if *root == true { json!({}) } else { root.clone() };
    let mut has_look_around = false;
    rewrite(&mut schema, root, &mut has_look_around);
    Normalised { schema, has_look_around }
}

fn rewrite(schema: &mut Value, root: &Value, found_look_around: &mut bool) {
    // Zod 3 writes an optional value as a choice between this and the value.
    if schema["not"] == json!({}) {
        *schema = false.into();
    }
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.retain(|keyword, value| match &**keyword {
        "deprecated" | "contentSchema" => false,
        "uniqueItems" => *value != false,
        // JSON Schema makes a format that is not known an annotation.
        "format" => value.as_str().and_then(format_regex).is_some(),
        _ => true,
    });
    for bound in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"] {
        let inwards = if bound.ends_with("aximum") { MAX_BOUND } else { -MAX_BOUND };
        if keywords
            .get(bound)
            .and_then(Value::as_f64)
            .is_some_and(|value| value / inwards as f64 > 1.0)
        {
            keywords[bound] = inwards.into();
        }
    }
    if let Some(pattern) =
        keywords.get("pattern").and_then(Value::as_str).filter(|pattern| has_look_around(pattern))
    {
        // Zod writes its own pattern for a format beside the format's name.
        if keywords.contains_key("format") && Pattern::parse(pattern).is_err() {
            keywords.shift_remove("pattern");
        } else {
            *found_look_around = true;
        }
    }
    rewrite_one_of(keywords, root);

    for (keyword, value) in keywords.iter_mut() {
        let inner = match value {
            Value::Array(schemas) if SUBSCHEMAS.contains(&&**keyword) => Vec::from_iter(schemas),
            Value::Object(schemas) if NAMED_SUBSCHEMAS.contains(&&**keyword) => {
                schemas.values_mut().collect()
            }
            _ if SUBSCHEMAS.contains(&&**keyword) => vec![value],
            _ => Vec::new(),
        };
        for schema in inner {
            rewrite(schema, root, found_look_around);
        }
    }
    rewrite_property_names(keywords, root);
}

/// A choice of exactly one is a choice of any, where no value can fit two branches.
fn rewrite_one_of(keywords: &mut Map<String, Value>, root: &Value) {
    let Some(Value::Array(branches)) = keywords.get("oneOf") else { return };
    let are_exclusive = || {
        let differs =
            |(at, branch)| branches[..at].iter().all(|other| are_disjoint(branch, other, root));
        branches.len() <= MAX_COMPARED && branches.iter().enumerate().all(differs)
    };
    if !keywords.contains_key("anyOf")
        && (keywords.contains_key("discriminator") || are_exclusive())
    {
        let branches = keywords.shift_remove("oneOf").unwrap_or_default();
        keywords.insert("anyOf".into(), branches);
    }
}

fn are_disjoint(first: &Value, second: &Value, root: &Value) -> bool {
    let constants_differ = |first: &Value, second: &Value| {
        let both = constants(first).zip(constants(second));
        let both = both.filter(|(first, second)| first.len() * second.len() <= MAX_COMPARED);
        both.is_some_and(|(first, second)| !first.iter().any(|value| second.contains(value)))
    };
    let (first, second) = (resolved(first, root), resolved(second, root));
    let mut properties = first["properties"].as_object().into_iter().flatten().take(MAX_COMPARED);
    !Types::of(first, root).overlaps(Types::of(second, root))
        || constants_differ(first, second)
        || properties.any(|(name, property)| {
            constants_differ(property, &second["properties"][name]) && is_required(first, name)
        })
}

/// A record's keys may be any string, one of a list, or match a pattern.
fn rewrite_property_names(keywords: &mut Map<String, Value>, root: &Value) {
    let Some(names) = keywords.get("propertyNames").map(|names| resolved(names, root)) else {
        return;
    };
    let is_plain = |keyword: &&String| ["type", "title", "description"].contains(&keyword.as_str());
    let demands = names
        .as_object()
        .into_iter()
        .flat_map(Map::keys)
        .filter(|keyword| !is_plain(keyword))
        .collect::<Vec<_>>();
    let is_record =
        !keywords.contains_key("properties") && !keywords.contains_key("patternProperties");
    let values = keywords.get("additionalProperties").cloned().unwrap_or(true.into());
    let replacement = match (&demands[..], constants(names), names["pattern"].as_str()) {
        ([], ..) if *names != false => None,
        // Each name gets a copy of the values' schema, so nested records would grow without a limit.
        ([_], Some(names), _) if is_record && names.len() * values.to_string().len() < 1 << 16 => {
            let each = names.iter().filter_map(|name| Some((name.as_str()?, values.clone())));
            Some(("properties", each.collect::<Value>()))
        }
        ([_], _, Some(pattern)) if is_record => {
            Some(("patternProperties", json!({pattern: values})))
        }
        _ => return,
    };
    keywords.shift_remove("propertyNames");
    if let Some((keyword, schemas)) = replacement {
        keywords.insert(keyword.into(), schemas);
        keywords.insert("additionalProperties".into(), false.into());
    }
}
