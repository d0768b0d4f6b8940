//! The tools of a chat request, gathered from wherever the client's protocol declares them.

use std::collections::HashMap;

use crate::api::node::{Node, Result};
use crate::api::write::{Object, array, string};

#[derive(Default)]
pub(super) struct ToolList {
    /// The tools, in the order of their first declaration, so that later ones leave a prompt's start as it was.
    tools: Vec<Tool>,
    positions: HashMap<String, usize>,
    has_left_out_hosted: bool,
}

struct Tool {
    function: Object,
    is_offered: bool,
}

impl ToolList {
    /// A later declaration of a name takes the place of the earlier.
    pub fn declare(&mut self, name: String, function: Object) {
        let tool = Tool { function, is_offered: true };
        match self.positions.get(&name) {
            Some(&position) => self.tools[position] = tool,
            None => {
                self.positions.insert(name, self.tools.len());
                self.tools.push(tool);
            }
        }
    }

    pub fn set_offered(&mut self, name: &str, is_offered: bool) {
        if let Some(&position) = self.positions.get(name) {
            self.tools[position].is_offered = is_offered;
        }
    }

    /// `cause` is the part of the request that asks for it.
    pub fn withdraw_all(&mut self, cause: &Node<'_>) -> Result<()> {
        cause.count_as(self.tools.len())?;
        for tool in self.tools.iter_mut() {
            tool.is_offered = false;
        }
        Ok(())
    }

    pub fn note_hosted(&mut self) {
        self.has_left_out_hosted = true;
    }

    /// A hosted tool may be left out only while the model is free not to call it. `given` is the client's choice.
    pub fn required_choice(&self, given: &Node<'_>) -> Result<String> {
        if self.has_left_out_hosted && self.tools.is_empty() {
            return Err(given.untranslatable("requires a hosted tool"));
        }
        Ok(string("required"))
    }

    pub fn named_choice(&self, name: &str, given: &Node<'_>) -> Result<String> {
        if self.has_left_out_hosted && !self.positions.contains_key(name) {
            return Err(given.untranslatable("requires a hosted tool"));
        }
        Ok(as_function(&Object::default().text("name", name)))
    }

    /// Engines refuse a choice among no tools.
    pub fn write(self, choice: Option<String>, is_parallel: Option<bool>, body: &mut Object) {
        let offered = self.tools.iter().filter(|tool| tool.is_offered);
        let tools = offered.map(|tool| as_function(&tool.function)).collect::<Vec<_>>();
        if tools.is_empty() {
            let is_idle = |choice: &String| ["\"auto\"", "\"none\""].contains(&choice.as_str());
            return body.add_some("tool_choice", choice.filter(|choice| !is_idle(choice)));
        }
        body.add("tools", array(&tools));
        body.add_some("tool_choice", choice);
        body.add_some("parallel_tool_calls", is_parallel);
    }
}

fn as_function(function: &Object) -> String {
    Object::of_type("function").with("function", function).to_string()
}
