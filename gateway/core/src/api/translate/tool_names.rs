//! The names of tools, fitted to what every upstream takes, and the way back to the client's own.

use std::collections::HashMap;

use twox_hash::XxHash3_64;

/// OpenAI's limit, which is the lowest.
const MAX_NAME_BYTES: usize = 64;

/// A tool as the client knows it. Its texts have their escapes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct ToolName {
    pub namespace: String,
    pub name: String,
    pub kind: ToolKind,
}

/// Upstreams are sent functions only. These are what a function can stand for in Responses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum ToolKind {
    Function,
    /// A custom tool takes free text, as the function's `input`.
    Custom,
    Builtin(&'static BuiltinTool),
}

/// A tool that Responses defines and the client runs. Its calls are items of a type of their own.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct BuiltinTool {
    /// The tool's type, which is also the name of its function.
    pub name: &'static str,
    pub call_type: &'static str,
    pub output_type: &'static str,
    /// The member of a call that holds the function's arguments.
    pub payload: &'static str,
    pub description: &'static str,
    pub parameters: &'static str,
}

pub(super) static BUILTIN_TOOLS: [BuiltinTool; 4] = [
    BuiltinTool {
        name: "tool_search",
        call_type: "tool_search_call",
        output_type: "tool_search_output",
        payload: "arguments",
        description: "Finds more tools.",
        parameters: r#"{"type":"object","properties":{"query":{"type":"string"}},"required":["query"]}"#,
    },
    BuiltinTool {
        name: "shell",
        call_type: "shell_call",
        output_type: "shell_call_output",
        payload: "action",
        description: "Runs shell commands, one after another.",
        parameters: r#"{"type":"object","properties":{"commands":{"type":"array","items":{"type":"string"}},"timeout_ms":{"type":"integer"}},"required":["commands"]}"#,
    },
    BuiltinTool {
        name: "local_shell",
        call_type: "local_shell_call",
        output_type: "local_shell_call_output",
        payload: "action",
        description: "Runs a program with its arguments.",
        parameters: r#"{"type":"object","properties":{"type":{"enum":["exec"]},"command":{"type":"array","items":{"type":"string"}},"env":{"type":"object"},"working_directory":{"type":"string"},"timeout_ms":{"type":"integer"}},"required":["type","command","env"]}"#,
    },
    BuiltinTool {
        name: "apply_patch",
        call_type: "apply_patch_call",
        output_type: "apply_patch_call_output",
        payload: "operation",
        description: "Creates, changes or deletes one file. Each line of a diff begins with +, - or a space, and @@ begins a hunk.",
        parameters: r#"{"type":"object","properties":{"type":{"enum":["create_file","update_file","delete_file"]},"path":{"type":"string"},"diff":{"type":"string"}},"required":["type","path"]}"#,
    },
];

#[derive(Default)]
pub(super) struct ToolNames {
    by_function: HashMap<String, ToolName>,
}

pub(super) fn is_word_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_' || letter == '-'
}

impl ToolName {
    pub fn function(name: &str) -> ToolName {
        ToolName { namespace: String::new(), name: name.into(), kind: ToolKind::Function }
    }

    pub fn builtin(tool: &'static BuiltinTool) -> ToolName {
        ToolName { kind: ToolKind::Builtin(tool), ..ToolName::function(tool.name) }
    }

    /// Whether they are one tool. A call in the history need not have the kind that its tool is declared with.
    pub fn is(&self, other: &ToolName) -> bool {
        self.namespace == other.namespace && self.name == other.name
    }
}

impl ToolNames {
    /// The name of the tool's function. It is the same in every request, unless two tools would share it.
    pub fn function_for(&mut self, tool: ToolName) -> String {
        let ToolName { namespace, name, .. } = &tool;
        let joined =
            if namespace.is_empty() { name.clone() } else { format!("{namespace}__{name}") };
        let is_valid =
            (1..=MAX_NAME_BYTES).contains(&joined.len()) && joined.chars().all(is_word_letter);
        let function =
            if is_valid && self.by_function.get(&joined).is_none_or(|known| known.is(&tool)) {
                joined
            } else {
                let digest = format!(
                    "_{:08x}",
                    XxHash3_64::oneshot(format!("{namespace}\"{name}").as_bytes()) as u32
                );
                let letters = joined.replace(|letter| !is_word_letter(letter), "_");
                // The end is kept, since that is where a namespaced name says what the tool does.
                let kept = &letters[letters.len().saturating_sub(MAX_NAME_BYTES - digest.len())..];
                format!(
                    "{}{digest}",
                    kept.trim_start_matches(|letter: char| !letter.is_ascii_alphabetic())
                )
            };
        self.by_function.entry(function.clone()).or_insert(tool);
        function
    }

    /// The function for a name in chat's form, which an earlier step of the same translation may have fitted already.
    pub fn function_for_chat(&mut self, name: &str) -> String {
        if self.by_function.contains_key(name) {
            name.into()
        } else {
            self.function_for(ToolName::function(name))
        }
    }

    /// A model may call a function that nobody declared. That is passed on as it is.
    pub fn tool_of(&self, function: &str) -> ToolName {
        self.by_function.get(function).cloned().unwrap_or_else(|| ToolName::function(function))
    }

    /// The request is freed at the first output, and only the names that changed need outlast it.
    pub fn forget_unchanged(&mut self) {
        self.by_function
            .retain(|function, tool| tool.kind != ToolKind::Function || tool.name != *function);
        self.by_function.shrink_to_fit();
    }
}
