//! MiniJinja, set up to give what Jinja2 gives under Transformers.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value, filters};

use super::python::{self, JsonStyle};

/// The template's step limit: enough for any conversation that fits a context, and an end to one that loops for ever.
const FUEL: u64 = 50_000_000;

/// A client may choose the indent through a template's variable.
const MAX_INDENT: usize = 16;

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python::str(value))?));

    // Jinja2's tests ask what Python can do with a value, and it treats an undefined one as empty.
    let is_collection = |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map)
    };
    environment.add_test("iterable", move |value: &Value| {
        is_collection(value) || value.kind() == ValueKind::Iterable
    });
    // MiniJinja's slices and sums of lists are iterables that know their length.
    environment
        .add_test("sequence", move |value: &Value| is_collection(value) || value.len().is_some());
    environment.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
    });
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| {
            if value.is_undefined() { Ok(0) } else { filters::length(value) }
        });
    }
    environment.add_filter("items", |value: &Value| {
        if value.is_undefined() { Ok(python::list(&[])) } else { filters::items(value) }
    });
    environment.add_filter("string", |value: &Value| python::str(value).into_owned());

    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |form: &str| {
        jiff::fmt::strtime::format(form, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    environment
}

/// Jinja2 reads every line ending as a newline. Transformers' `generation` tags only mark text for training.
pub(super) fn prepared(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let without_generation = |tag: &str| {
        let inside = tag.split_once("%}").map_or("", |(inside, _)| inside);
        match inside.trim_matches(['-', '+']).trim() {
            "generation" => tag.replacen("generation", "if true", 1),
            "endgeneration" => tag.replacen("endgeneration", "endif", 1),
            _ => tag.to_owned(),
        }
    };
    source.split("{%").map(without_generation).collect::<Vec<_>>().join("{%")
}

/// Transformers' filter, which takes the options of `json.dumps` and escapes nothing for HTML.
fn to_json(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.chars().take(MAX_INDENT).collect(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
    });
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (item_separator, key_separator) = match separators.as_deref() {
        Some([item, key]) => (&**item, &**key),
        Some(_) => return Err(invalid("tojson takes two separators")),
        None if indent.is_some() => (",", ": "),
        None => (", ", ": "),
    };
    let style = JsonStyle {
        indent: indent.as_deref(),
        item_separator,
        key_separator,
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false),
    };
    Ok(style.dumps(value))
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
