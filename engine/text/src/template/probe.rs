//! Learns how a model writes reasoning and tool calls, by having its template render examples of them.

use serde_json::{Map, Value, json};

use super::Renderer;
use crate::markup::{CALL, THINK};
use crate::{CallStyle, OutputParser, Piece, ReasoningTags, Vocabulary};

/// Texts that no template has of its own.
const ANSWER: &str = "Answer4f1";
const THOUGHT: &str = "Thought4f1";
const TOOLS: [&str; 2] = ["first_4f1", "second_4f1"];
const VALUES: [&str; 2] = ["One4f1", "Two4f1"];

#[derive(Debug, PartialEq, Eq)]
pub enum Reasoning {
    None,
    Tagged(ReasoningTags),
    /// The template sets reasoning apart in a way that the output parser does not know.
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolSupport {
    /// The template takes no notice of tools.
    None,
    Native {
        style: CallStyle,
        history: CallHistory,
    },
    /// The template asks for calls in a format that the output parser does not know.
    Unreadable,
}

/// What a template does with the calls of an earlier turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallHistory {
    Rendered,
    /// It refuses a turn with several calls, or drops all but one.
    OnePerTurn,
    Dropped,
}

impl Reasoning {
    pub fn tags(&self) -> Option<&ReasoningTags> {
        if let Reasoning::Tagged(tags) = self { Some(tags) } else { None }
    }
}

pub(super) fn reasoning(renderer: &Renderer, source: &str, vocabulary: &Vocabulary) -> Reasoning {
    let turn = json!({"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT, "thinking": THOUGHT});
    let rendered = after_question(renderer, turn, &[]).unwrap_or_default();
    let around_thought = rendered
        .split_once(THOUGHT)
        .and_then(|(before, after)| Some((before.trim_end(), after.split_once(ANSWER)?.0.trim())));
    match around_thought {
        Some((before, close)) if !close.is_empty() => {
            let open = close.replacen('/', "", 1);
            let is_closing_tag = close.starts_with("</") || close.starts_with("[/");
            if is_closing_tag && before.ends_with(&open) {
                Reasoning::Tagged(ReasoningTags { open, close: close.into() })
            } else {
                Reasoning::Unreadable
            }
        }
        // Many templates leave earlier reasoning out, and some never mention it.
        _ if THINK.iter().any(|tag| source.contains(tag) || vocabulary.is_added_token(tag)) => {
            Reasoning::Tagged(ReasoningTags::think())
        }
        _ => Reasoning::None,
    }
}

pub(super) fn tool_support(
    renderer: &Renderer,
    reasoning: &Reasoning,
    vocabulary: &Vocabulary,
) -> ToolSupport {
    let tools = TOOLS.map(tool);
    let Some(prompt) = render(renderer, &[question()], &tools, true) else {
        return ToolSupport::Unreadable;
    };
    if !prompt.contains(TOOLS[0]) {
        return ToolSupport::None;
    }
    let with_calls = |count| after_question(renderer, calling_turn(count), &tools);
    let Some(with_call) = with_calls(1) else { return ToolSupport::Unreadable };
    if !with_call.contains(VALUES[0]) {
        // With no call to read, the format is known only if the prompt shows the model an example.
        let is_example = |text: &str| text.trim_start().starts_with("{\"name\"");
        return if prompt.split(CALL[0]).skip(1).any(is_example) {
            ToolSupport::Native { style: CallStyle::Tagged, history: CallHistory::Dropped }
        } else {
            ToolSupport::Unreadable
        };
    }

    let answering_turn = json!({"role": "assistant", "content": ANSWER});
    let with_answer = after_question(renderer, answering_turn, &tools).unwrap_or_default();
    let reply = vocabulary.as_generated(from_difference(&with_call, &with_answer));
    let arguments_key = if reply.contains("\"parameters\"") { "parameters" } else { "arguments" };
    let styles = [CallStyle::Tagged, CallStyle::Bare { arguments_key }];
    let Some(style) = styles.into_iter().find(|style| reads_the_call(*style, reasoning, &reply))
    else {
        return ToolSupport::Unreadable;
    };
    let has_both =
        with_calls(2).is_some_and(|text| VALUES.iter().all(|value| text.contains(value)));
    let history = if has_both { CallHistory::Rendered } else { CallHistory::OnePerTurn };
    ToolSupport::Native { style, history }
}

/// Whether the output parser finds the example's call in a reply, with no content before it.
fn reads_the_call(style: CallStyle, reasoning: &Reasoning, reply: &str) -> bool {
    let calls = Some((style, TOOLS.map(String::from).into()));
    let mut pieces = OutputParser::new(calls, reasoning.tags(), "").push(reply, true);
    pieces.retain(|piece| !matches!(piece, Piece::Reasoning(_)));
    let [Piece::Call(name), Piece::Arguments(json), ..] = &pieces[..] else { return false };
    name == TOOLS[0] && serde_json::from_str(json).ok() == Some(arguments(0))
}

/// `text` from where it differs from `other`. A tag that the two only begin alike is kept whole.
fn from_difference<'a>(text: &'a str, other: &str) -> &'a str {
    let common = text.bytes().zip(other.bytes()).take_while(|(ours, theirs)| ours == theirs);
    let common = &text[..text.floor_char_boundary(common.count())];
    &text[common.rfind(['>', ']', '\n', ' ']).map_or(0, |last| last + 1)..]
}

fn after_question(renderer: &Renderer, turn: Value, tools: &[Value]) -> Option<String> {
    render(renderer, &[question(), turn], tools, false)
}

/// Some templates demand a system message, and others refuse one.
fn render(
    renderer: &Renderer,
    messages: &[Value],
    tools: &[Value],
    opens_reply: bool,
) -> Option<String> {
    let with_system = [&[json!({"role": "system", "content": "System"})], messages].concat();
    [messages, &with_system]
        .into_iter()
        .find_map(|messages| renderer.render(messages, tools, &Map::new(), opens_reply).ok())
}

fn question() -> Value {
    json!({"role": "user", "content": "Question"})
}

fn tool(name: &str) -> Value {
    let properties = json!({"text": {"type": "string", "description": "A text"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["text"]});
    json!({"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}})
}

fn calling_turn(calls: usize) -> Value {
    // Some templates refuse an id that is not nine characters long.
    let call = |number: usize| json!({"id": format!("call0000{number}"), "type": "function", "function": {"name": TOOLS[number], "arguments": arguments(number)}});
    json!({"role": "assistant", "content": "", "tool_calls": (0..calls).map(call).collect::<Value>()})
}

fn arguments(call: usize) -> Value {
    json!({"text": VALUES[call]})
}
