use serde_json::{Value, json};

use crate::parser::tests::{Reply, read_in_any_steps};
use crate::template::tests::model::{FAMILIES, Model, tool};
use crate::{Effort, OutputFormat, Tool};

/// One family for each syntax of arguments.
const SYNTAXES: [&str; 3] = ["hermes", "xml", "gemma-4"];

/// Whether each of the values can be a call's argument `value`. The error is the grammar's refusal.
fn allows(model: &Model, tool: Tool, values: &[&Value]) -> Result<Vec<bool>, String> {
    let form =
        OutputFormat { answer: None, tools: &[tool], must_call: true, may_call_several: false };
    let grammar = model.constrained(&form, Effort::None)?;
    let is_allowed = |value: &&Value| {
        let call = [("f", &json!({"value": value}))];
        model.read_if_allowed(&grammar, &model.written(&call)) == Some(Reply::of_calls(&call))
    };
    Ok(values.iter().map(is_allowed).collect())
}

fn taking(value: &Value) -> Tool {
    tool("f", json!({"type": "object", "properties": {"value": value}, "required": ["value"]}))
}

#[test]
fn schemas_are_enforced_as_zod_and_pydantic_write_them() {
    let cases: Value =
        serde_json::from_str(include_str!("../../../../tests/text/schemas.json")).unwrap();
    let mut wrong = Vec::new();
    for family in SYNTAXES {
        let model = Model::of_family(family);
        for (name, case) in cases.as_object().unwrap() {
            let allowed = allows(
                &model,
                tool("f", case["schema"].clone()),
                &[&case["valid"], &case["invalid"]],
            );
            if allowed != Ok(vec![true, false]) {
                wrong.push(format!("{name}, in {family}: {allowed:?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn look_aheads_and_the_corners_of_objects_and_arrays_are_enforced() {
    let text = |pattern: &str| json!({"type": "string", "pattern": pattern});
    let optional = json!({"type": "object", "properties": {"a": {"type": "null"}, "b": {"const": 1}, "c": false}, "additionalProperties": false});
    let cases = [
        (text(r"^(?!\.)(?!.*\.\.)[\w.]*\w@\w+$"), json!(["a.b@c"]), json!([".a@c", "a..b@c"])),
        (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), json!(["1.5", "-.5"]), json!(["+.", "1e3"])),
        (text(r"^(?=.*\d)(?=.*[A-Z]).{3,}$"), json!(["a1B"]), json!(["abC", "1B"])),
        (text(r"b[|$]|^c$"), json!(["ab|c", "c"]), json!(["cc", "b"])),
        (
            json!({"type": "string", "minLength": 2, "maxLength": 3}),
            json!(["日本", "a\nb"]),
            json!(["a", "abcd"]),
        ),
        (
            json!({"anyOf": [{"not": {}}, {"enum": ["a", 1, null, [true]]}]}),
            json!(["a", 1, null, [true]]),
            json!(["b", 2]),
        ),
        (
            json!({"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 3}),
            json!([[1, 2], [1, 2, 3]]),
            json!([[1], [1, 2, 3, 4]]),
        ),
        (json!({"type": "array", "maxItems": 0}), json!([[]]), json!([[1]])),
        (optional, json!([{}, {"b": 1}, {"a": null, "b": 1}]), json!([{"b": 2}, {"c": 1}])),
        (
            json!({"type": "object", "propertyNames": {"pattern": "^x"}}),
            json!([{"xa": 1, "xb": "c"}]),
            json!([{"a": 1}]),
        ),
        (json!(true), json!([1, "a", {"b": [null]}]), json!([])),
    ];
    for family in SYNTAXES {
        let model = Model::of_family(family);
        for (schema, valid, invalid) in &cases {
            for (values, expected) in [(valid, true), (invalid, false)] {
                let values = values.as_array().unwrap().iter().collect::<Vec<_>>();
                assert_eq!(
                    allows(&model, taking(schema), &values),
                    Ok(vec![expected; values.len()]),
                    "{family}: {schema}"
                );
            }
        }
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_only_for_a_strict_tool() {
    for family in SYNTAXES {
        let model = Model::of_family(family);
        for (schema, value) in [
            (json!({"type": "array", "uniqueItems": true}), json!([1])),
            (json!({"type": "string", "pattern": "a(?=b)"}), json!("ab")),
            (json!({"type": "string", "pattern": "("}), json!("ab")),
            (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), json!(0.5)),
            (json!({"$ref": "other.json"}), json!(1)),
        ] {
            assert!(allows(&model, taking(&schema), &[]).is_err(), "{family}: {schema}");
            let loose = Tool { is_strict: false, ..taking(&schema) };
            assert_eq!(allows(&model, loose, &[&value]), Ok(vec![true]), "{family}: {schema}");
        }
    }
}

#[test]
fn a_schema_that_multiplies_or_goes_in_circles_allows_nothing() {
    let multiplying = (0..12)
        .fold(json!({}), |inner, _| json!({"properties": {"a": inner}, "anyOf": vec![true; 6]}));
    for family in ["xml", "gemma-4"] {
        for schema in [&multiplying, &json!({"$ref": "#/properties/value"})] {
            let allowed = allows(&Model::of_family(family), taking(schema), &[&json!(1)]);
            assert_ne!(allowed, Ok(vec![true]), "{family}");
        }
    }
}

#[test]
fn whatever_a_grammar_allows_is_read_as_calls_that_keep_to_the_schema() {
    let properties = json!({
        "name": {"type": "string", "maxLength": 5}, "size": {"type": "integer", "minimum": 1, "maximum": 99},
        "kind": {"enum": ["x\"y", "日本"]}, "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    });
    let tools = [tool(
        "f",
        json!({"type": "object", "properties": properties, "required": ["name", "size"], "additionalProperties": false}),
    )];
    let mut random = fastrand::Rng::with_seed(1);
    for (family, _) in FAMILIES {
        let model = Model::of_family(family);
        let vocabulary = &model.vocabulary;
        let form =
            OutputFormat { answer: None, tools: &tools, must_call: true, may_call_several: false };
        let (start, parser) = model.constrained(&form, Effort::None).unwrap();
        for _ in 0..10 {
            let mut constraint = start.copy();
            let mut ids = Vec::new();
            loop {
                // Markers are made likely, so that free text ends, and so that they turn up within strings.
                let weight = |id| if vocabulary.is_control(id) { 1.1 } else { 1.0 };
                let mut logits = (0..vocabulary.size() as u32)
                    .map(|id| random.f32() * weight(id))
                    .collect::<Vec<_>>();
                constraint.restrict(&mut logits).unwrap();
                let id = (0..logits.len()).max_by(|a, b| logits[*a].total_cmp(&logits[*b])).unwrap()
                    as u32;
                if vocabulary.ends.contains(&id) {
                    break;
                }
                constraint.advance(id).unwrap();
                ids.push(id);
            }
            let text = vocabulary.decode(&ids);
            let [(name, arguments)] = &read_in_any_steps(&parser, &text).calls[..] else {
                panic!("{family}: {text}")
            };
            let is_valid = arguments["name"].as_str().is_some_and(|name| name.chars().count() <= 5)
                && arguments["size"].as_u64().is_some_and(|size| (1..100).contains(&size))
                && arguments.get("kind").is_none_or(|kind| kind == "x\"y" || kind == "日本")
                && arguments
                    .get("flags")
                    .is_none_or(|flags| flags.as_array().unwrap().iter().all(Value::is_boolean));
            assert!(name == "f" && is_valid, "{family}: {text} gives {arguments}");
        }
    }
}
