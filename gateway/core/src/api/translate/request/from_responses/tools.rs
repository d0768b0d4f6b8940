//! The tools of a Responses request. Chat has only functions, so each of the others becomes one.

use std::collections::HashSet;

use super::Reader;
use crate::api::error::Code;
use crate::api::node::{Members, Node, Result};
use crate::api::tools::Runner;
use crate::api::translate::tool_names::{BUILTIN_TOOLS, BuiltinTool, ToolKind, ToolName};
use crate::api::write::{Object, string};

/// A namespace's name is kept with each of its tools.
const MAX_NAMESPACE_BYTES: usize = 256;

impl Reader<'_, '_> {
    pub(super) fn declare_all(&mut self, tools: &Node<'_>) -> Result<()> {
        tools.items()?.try_for_each(|tool| self.declare(&tool, ""))
    }

    /// The `tools` of a `configuration_update`.
    pub(super) fn update_tools(&mut self, update: &Node<'_>) -> Result<()> {
        let mut members = update.object()?;
        let replacements = members.take("replace");
        if replacements.is_some() {
            self.tools.withdraw_all(update)?;
        }
        for entries in replacements.into_iter().chain(members.take("add")) {
            for entry in entries.items()? {
                let mut entry = entry.object()?;
                match entry.take("definition") {
                    Some(tool) => self.declare(&tool, "")?,
                    None => self.set_offered(&entry.require("reference")?, true)?,
                }
            }
        }
        if let Some(references) = members.take("remove") {
            references.items()?.try_for_each(|reference| self.set_offered(&reference, false))?;
        }
        Ok(())
    }

    /// Chat's `tool_choice`.
    pub(super) fn choose(&mut self, choice: &Node<'_>) -> Result<String> {
        if choice.is_text() {
            return self.mode(choice.text()?, choice);
        }
        let mut members = choice.object()?;
        let kind = members.text("type")?;
        if kind == "allowed_tools" {
            let allowed = members.require("tools")?;
            self.tools.withdraw_all(choice)?;
            allowed.items()?.try_for_each(|reference| self.set_offered(&reference, true))?;
            return self.mode(members.text_or("mode", "auto")?, choice);
        }
        match self.function_of(kind, &mut members)? {
            Some(function) => self.tools.named_choice(&function, choice),
            None => Err(choice.of_unknown_type(kind)),
        }
    }

    /// The function for the `namespace` and the `name` among these members.
    pub(super) fn function_named(
        &mut self,
        members: &mut Members<'_>,
        kind: ToolKind,
    ) -> Result<String> {
        let namespace = members.text_or("namespace", "")?.into();
        let name = members.text("name")?.into();
        Ok(self.draft.tool_names.function_for(ToolName { namespace, name, kind }))
    }

    /// The functions for a list of tools that has been declared.
    pub(super) fn functions_in(&mut self, tools: &Node<'_>) -> Result<Vec<String>> {
        let mut functions = Vec::new();
        for tool in tools.items()? {
            let mut members = tool.object()?;
            let name = members.text_or("name", "")?;
            let is_namespace = members.text("type")? == "namespace";
            let Some(inner) = members.take("tools").filter(|_| is_namespace) else {
                functions.push(self.draft.tool_names.function_for(ToolName::function(name)));
                continue;
            };
            for inner in inner.items()? {
                let inner = ToolName::function(inner.object()?.text_or("name", "")?);
                functions.push(
                    self.draft
                        .tool_names
                        .function_for(ToolName { namespace: name.into(), ..inner }),
                );
            }
        }
        Ok(functions)
    }

    fn mode(&self, mode: &str, choice: &Node<'_>) -> Result<String> {
        if mode == "required" { self.tools.required_choice(choice) } else { Ok(string(mode)) }
    }

    /// The function that a reference of this type means. A hosted tool has none.
    fn function_of(&mut self, kind: &str, members: &mut Members<'_>) -> Result<Option<String>> {
        Ok(match kind {
            "function" => Some(self.function_named(members, ToolKind::Function)?),
            "custom" => Some(self.function_named(members, ToolKind::Custom)?),
            _ => builtin(kind)
                .map(|tool| self.draft.tool_names.function_for(ToolName::builtin(tool))),
        })
    }

    fn set_offered(&mut self, reference: &Node<'_>, is_offered: bool) -> Result<()> {
        let mut members = reference.object()?;
        let functions = match members.text("type")? {
            "namespace" => {
                let namespace = members.text("name")?;
                self.namespaces.get(namespace).cloned().unwrap_or_default()
            }
            kind => HashSet::from_iter(self.function_of(kind, &mut members)?),
        };
        reference.count_as(functions.len())?;
        for function in functions.iter() {
            self.tools.set_offered(function, is_offered);
        }
        Ok(())
    }

    fn declare(&mut self, tool: &Node<'_>, namespace: &str) -> Result<()> {
        let mut members = tool.object()?;
        let kind = members.text("type")?;
        let is_local = members.text_or("execution", "")? == "client"
            || members
                .take("environment")
                .is_some_and(|place| place.value.get("type").inner() == b"local");
        let is_hosted = match Runner::of_type(kind.as_bytes()) {
            Runner::Client => false,
            Runner::Provider => true,
            Runner::Either => !is_local,
        };
        let (kind, name) = match (kind, builtin(kind)) {
            _ if is_hosted => {
                self.tools.note_hosted();
                self.draft.note_ignored_tool(kind);
                return Ok(());
            }
            ("namespace", _) if namespace.is_empty() => {
                return self.declare_namespace(tool, members);
            }
            ("function", _) => (ToolKind::Function, members.text("name")?),
            ("custom", _) => (ToolKind::Custom, members.text("name")?),
            (_, Some(builtin)) => (ToolKind::Builtin(builtin), builtin.name),
            _ => return Err(tool.of_unknown_type(kind)),
        };
        let name = self.draft.tool_names.function_for(ToolName {
            namespace: namespace.into(),
            name: name.into(),
            kind,
        });
        let description = members.take("description").map(|text| text.to_string());
        let parameters = members.take("parameters").map(|schema| schema.to_string());
        let (description, parameters) = match kind {
            ToolKind::Function => (description, parameters),
            ToolKind::Custom => (description, Some(text_parameter(members.take("format")))),
            ToolKind::Builtin(tool) => (
                description.or(Some(string(tool.description))),
                parameters.or(Some(tool.parameters.into())),
            ),
        };
        let function = Object::default()
            .text("name", &name)
            .with_some("description", description)
            .with_some("parameters", parameters)
            .with_some("strict", members.take("strict"));
        if !namespace.is_empty() {
            self.namespaces.entry(namespace.into()).or_default().insert(name.clone());
        }
        self.tools.declare(name, function);
        Ok(())
    }

    fn declare_namespace(&mut self, tool: &Node<'_>, mut members: Members<'_>) -> Result<()> {
        let name = members.text("name")?;
        let tools = members.require("tools")?;
        if !(1..=MAX_NAMESPACE_BYTES).contains(&name.len()) {
            let problem = format!("must have a name of 1 to {MAX_NAMESPACE_BYTES} bytes");
            return Err(tool.error(Code::InvalidValue, problem));
        }
        tools.items()?.try_for_each(|tool| self.declare(&tool, name))
    }
}

fn builtin(kind: &str) -> Option<&'static BuiltinTool> {
    BUILTIN_TOOLS.iter().find(|tool| tool.name == kind)
}

/// The parameters of a custom tool's function, which takes the tool's text as `input`.
fn text_parameter(format: Option<Node<'_>>) -> String {
    let grammar = format
        .map(|format| format.value.get("definition").escaped())
        .filter(|text| !text.is_empty());
    let grammar = grammar.map(|grammar| string(format_args!(r"Text in this grammar:\n{grammar}")));
    let input = Object::default()
        .with("input", Object::of_type("string").with_some("description", grammar));
    Object::of_type("object").with("properties", input).with("required", r#"["input"]"#).to_string()
}
