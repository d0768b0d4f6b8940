//! A model's chat templates, run as Transformers runs them.

mod chat;
mod effort;
mod history;
mod jinja;
mod probe;
mod python;
mod repair;

use std::collections::BTreeMap;

use minijinja::{Environment, Value as Jinja};
use serde_json::{Map, Value};

pub use self::chat::{Chat, Prompt, PromptError};
pub use self::effort::Effort;
use self::probe::{Reasoning, ToolSupport};
pub(crate) use self::python::spaced_json;
use crate::Vocabulary;
use crate::error::{Error, Result};
use crate::formats::CallBody;

const NAME: &str = "chat template";

/// What a model's files say of its chat templates.
#[derive(Default)]
pub struct TemplateSources {
    pub default: Option<String>,
    /// The template named `tool_use`, for a chat that has tools.
    pub tool_use: Option<String>,
    /// Variables such as `bos_token`, with their tokens' spellings.
    pub special_tokens: BTreeMap<String, String>,
}

pub struct Templates {
    default: Option<Template>,
    tool_use: Option<Template>,
}

pub struct Template {
    renderer: Renderer,
    tools: ToolSupport,
    reasoning: Reasoning,
    /// Whether it asks the model to reason, and has no switch for that.
    always_reasons: bool,
    loses_later_system_messages: bool,
}

struct Renderer(Environment<'static>);

impl Templates {
    /// Also tells the vocabulary which markers the model's replies are read by.
    pub fn new(sources: TemplateSources, vocabulary: &mut Vocabulary) -> Result<Templates> {
        let mut compile = |source: Option<String>| {
            source.map(|source| Template::new(&source, &sources.special_tokens, vocabulary))
        };
        Ok(Templates {
            default: compile(sources.default).transpose()?,
            tool_use: compile(sources.tool_use).transpose()?,
        })
    }

    pub fn for_chat(&self, has_tools: bool) -> Option<&Template> {
        self.tool_use.as_ref().filter(|_| has_tools).or(self.default.as_ref())
    }
}

impl Template {
    fn new(
        source: &str,
        special_tokens: &BTreeMap<String, String>,
        vocabulary: &mut Vocabulary,
    ) -> Result<Template> {
        let renderer = Renderer::new(source, special_tokens)?;
        let reasoning = probe::reasoning(&renderer, source, vocabulary);
        if let Some(tags) = reasoning.tags() {
            vocabulary.add_history_markers(&[&tags.open, &tags.close]);
            vocabulary.add_markers(tags.answer_tags);
        }
        let template = Template {
            tools: probe::tool_support(&renderer, &reasoning, vocabulary),
            always_reasons: reasoning
                .tags()
                .is_some_and(|tags| probe::always_asks_for(tags, &renderer)),
            loses_later_system_messages: probe::loses_later_system_messages(&renderer),
            renderer,
            reasoning,
        };
        let format = template.call_format();
        vocabulary.add_markers(&format.markers());
        // A client may have kept a call as the assistant's text. gpt-oss's markers could forge a turn there.
        if format.body != CallBody::Harmony {
            vocabulary.add_history_markers(&format.markers());
        }
        Ok(template)
    }
}

impl Renderer {
    fn new(source: &str, special_tokens: &BTreeMap<String, String>) -> Result<Renderer> {
        let mut environment = jinja::environment();
        // Templates add these two to strings, also for a model that has no such token.
        environment.add_global("bos_token", "");
        environment.add_global("eos_token", "");
        for (name, spelling) in special_tokens {
            environment.add_global(name.clone(), spelling.clone());
        }
        environment.add_global("documents", ());
        environment
            .add_template_owned(NAME, jinja::prepared(source))
            .map_err(|cause| Error(format!("the model's chat template cannot be read: {cause}")))?;
        Ok(Renderer(environment))
    }

    fn render(
        &self,
        messages: &[Value],
        tools: &[Value],
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> std::result::Result<String, String> {
        let own = [
            ("messages", python::list(messages)),
            ("tools", if tools.is_empty() { Jinja::from(()) } else { python::list(tools) }),
            ("add_generation_prompt", add_generation_prompt.into()),
        ];
        let given = variables.iter().map(|(name, value)| (&**name, python::from_json(value)));
        let context = given.chain(own).collect::<Jinja>();
        let rendered = self.0.get_template(NAME).and_then(|template| template.render(context));
        rendered
            .map_err(|error| error.detail().map_or_else(|| error.kind().to_string(), Into::into))
    }
}

#[cfg(test)]
pub(crate) mod tests;
