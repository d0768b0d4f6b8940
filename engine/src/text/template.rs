//! A model's chat template, run as Transformers runs it.

use std::io;

use minijinja::value::{Kwargs, Value as Jinja};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_json::{Map, Value, json};

use super::CallStyle;
use crate::error::{LoadError, Result};

const NAME: &str = "chat template";

/// The template's step limit: enough for any conversation that fits a context, and an end to one that loops for ever.
const FUEL: u64 = 50_000_000;

pub(crate) struct Template {
    environment: Environment<'static>,
    /// `None` if it takes no notice of tools.
    pub call_style: Option<CallStyle>,
    pub has_reasoning: bool,
}

impl Template {
    pub fn new(source: String, start: Option<&str>, end: Option<&str>) -> Result<Template> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_global("bos_token", start.unwrap_or_default());
        environment.add_global("eos_token", end.unwrap_or_default());
        environment.add_filter("tojson", to_json);
        environment
            .add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", |form: &str| {
            jiff::fmt::strtime::format(form, &jiff::ZonedDateTime::now()).map_err(invalid)
        });
        // These tags only mark text for training.
        let plain = [("endgeneration", "endif"), ("generation", "if true")].iter().fold(
            source.clone(),
            |source, (tag, plain)| {
                ["{% ", "{%- "].iter().fold(source, |source, open| {
                    source.replace(&format!("{open}{tag} "), &format!("{open}{plain} "))
                })
            },
        );
        environment.add_template_owned(NAME, plain).map_err(|cause| {
            LoadError(format!("the model's chat template cannot be read: {cause}"))
        })?;

        let mut template =
            Template { environment, call_style: None, has_reasoning: source.contains("<think>") };
        let tool = json!({"type": "function", "function": {"name": "probe_4f1", "description": "", "parameters": {"type": "object", "properties": {}}}});
        let probe =
            template.render(&[json!({"role": "user", "content": "a"})], &[tool], &Map::new());
        if probe.is_ok_and(|prompt| prompt.contains("probe_4f1")) {
            template.call_style = Some(if source.contains("<tool_call>") {
                CallStyle::Tagged
            } else {
                CallStyle::Bare
            });
        }
        Ok(template)
    }

    /// The error is for the client, whose messages the template may have refused.
    pub fn render(
        &self,
        messages: &[Value],
        tools: &[Value],
        more: &Map<String, Value>,
    ) -> std::result::Result<String, String> {
        let context = minijinja::context! {
            messages,
            tools => Some(tools).filter(|tools| !tools.is_empty()),
            add_generation_prompt => true,
            ..Jinja::from_serialize(more)
        };
        let rendered =
            self.environment.get_template(NAME).and_then(|template| template.render(context));
        rendered
            .map_err(|error| error.detail().map_or_else(|| error.kind().to_string(), Into::into))
    }
}

/// JSON as Python's `json.dumps` writes it, which is what models were trained on: keys in their order, a space after
/// commas and colons, and nothing escaped for HTML.
pub(crate) fn spaced_json(value: &impl Serialize) -> String {
    written(value, Spaced)
}

fn to_json(value: &Jinja, options: Kwargs) -> std::result::Result<String, Error> {
    let separators: Option<Vec<String>> = options.get("separators")?;
    Ok(match options.get::<Option<usize>>("indent")? {
        Some(indent) => written(value, PrettyFormatter::with_indent(&b" ".repeat(indent.min(16)))),
        None if separators.is_some_and(|given| given.concat() == ",:") => {
            written(value, serde_json::ser::CompactFormatter)
        }
        None => spaced_json(value),
    })
}

fn written(value: &impl Serialize, formatter: impl Formatter) -> String {
    let mut json = Vec::new();
    // Only a key that is not text could fail, and JSON from a client has none.
    let _ = value.serialize(&mut Serializer::with_formatter(&mut json, formatter));
    String::from_utf8_lossy(&json).into_owned()
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        is_first: bool,
    ) -> io::Result<()> {
        out.write_all(if is_first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        is_first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, is_first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
