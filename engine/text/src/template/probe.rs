//! Learns how a model writes reasoning and tool calls, by having its template render examples of them.

use serde_json::{Map, Value, json};

use super::Renderer;
use super::history::ToolPlacement;
use crate::formats::{
    CALL_FORMATS, CallBody, CallFormat, REASONING_TAGS, RESPONSE_TAGS, ReasoningTags, THINK,
    harmony,
};
use crate::{OutputParser, Piece, Tool, Vocabulary};

/// Texts that no template has of its own.
const ANSWER: &str = "Answer4f1";
const THOUGHT: &str = "Thought4f1";
const INSTRUCTION: &str = "Instruction4f1";
const TOOLS: [&str; 2] = ["first_4f1", "second_4f1"];
const VALUES: [&str; 2] = ["One4f1", "Two4f1"];
/// Some templates refuse an id that is not nine characters long.
const IDS: [&str; 2] = ["call4f1a0", "call4f1a1"];

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Reasoning {
    None,
    Tagged(ReasoningTags),
    /// In a message of its own, as gpt-oss has it.
    Channel,
    /// The template sets reasoning apart in a way that the output parser does not know.
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ToolSupport {
    /// The template takes no notice of tools.
    None,
    Native {
        format: &'static CallFormat,
        placement: ToolPlacement,
        history: CallHistory,
    },
    /// The template asks for calls in a format that the output parser does not know.
    Unreadable,
}

/// What a template does with the calls of an earlier turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallHistory {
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
        .and_then(|(before, after)| Some((before.trim_end(), after.split_once(ANSWER)?.0.trim())))
        .filter(|(_, close)| !close.is_empty());
    let known =
        |is_it: &dyn Fn(&str) -> bool| REASONING_TAGS.into_iter().find(|tags| is_it(&tags.close));
    let tags = match around_thought {
        Some((before, _))
            if before.ends_with(&format!("{}analysis{}", harmony::CHANNEL, harmony::MESSAGE)) =>
        {
            return Reasoning::Channel;
        }
        Some((before, close)) => {
            let is_closing_tag = close.starts_with("</") || close.starts_with("[/");
            let learnt = ReasoningTags {
                open: close.replacen('/', "", 1).into(),
                close: close.to_owned().into(),
                ..THINK
            };
            let tags = known(&|known| known == close).or(is_closing_tag.then_some(learnt));
            let Some(tags) = tags.filter(|tags| before.ends_with(&*tags.open)) else {
                return Reasoning::Unreadable;
            };
            Some(ReasoningTags { is_in_content: false, ..tags })
        }
        // Many templates leave earlier reasoning out, and some never mention it.
        None => {
            known(&|close| source.contains(close) || source.contains(&close.replacen('/', "", 1)))
                .or_else(|| known(&|close| vocabulary.is_added_token(close)))
        }
    };
    let answer_tags = if source.contains(&RESPONSE_TAGS.concat()) { RESPONSE_TAGS } else { &[] };
    tags.map_or(Reasoning::None, |tags| Reasoning::Tagged(ReasoningTags { answer_tags, ..tags }))
}

/// Whether the prompt asks the model to reason, even with the template's switches off.
pub(super) fn always_asks_for(tags: &ReasoningTags, renderer: &Renderer) -> bool {
    let switches = Map::from_iter(super::effort::SWITCHES.map(|name| (name.into(), false.into())));
    renderer
        .render(&[question()], &[], &switches, true)
        .is_ok_and(|prompt| prompt.contains(&*tags.open))
}

/// Whether the template refuses or drops a system message that is not the first.
pub(super) fn loses_later_system_messages(renderer: &Renderer) -> bool {
    let system = |text| json!({"role": "system", "content": text});
    let shows = |messages: &[Value]| {
        renderer
            .render(messages, &[], &Map::new(), true)
            .is_ok_and(|prompt| prompt.contains(INSTRUCTION))
    };
    shows(&[system(INSTRUCTION), question()])
        && !shows(&[system("System"), system(INSTRUCTION), question()])
}

pub(super) fn tool_support(
    renderer: &Renderer,
    reasoning: &Reasoning,
    vocabulary: &Vocabulary,
) -> ToolSupport {
    let tools = TOOLS.map(tool);
    if render(renderer, &[question()], &tools, true).is_none() {
        return ToolSupport::Unreadable;
    }
    let Some((placement, prompt)) = ToolPlacement::ALL.into_iter().find_map(|placement| {
        let mut messages = vec![question()];
        let mut variables = Map::new();
        let listed = placement.place(&tools, &mut messages, &mut variables);
        let prompt = renderer.render(&messages, listed, &variables, true).ok();
        let prompt = prompt.or_else(|| render(renderer, &messages, listed, true))?;
        prompt.contains(TOOLS[0]).then_some((placement, prompt))
    }) else {
        return ToolSupport::None;
    };
    let native = |format: Option<&'static CallFormat>, history| {
        format.map_or(ToolSupport::Unreadable, |format| ToolSupport::Native {
            format,
            placement,
            history,
        })
    };

    let with_calls = |count| after_question(renderer, calling_turn(count), &tools);
    let Some(with_call) = with_calls(1) else { return ToolSupport::Unreadable };
    if !with_call.contains(VALUES[0]) {
        // With no call to read, the format is known only if the prompt shows it.
        let unspaced = |text: &str| text.replace(char::is_whitespace, "");
        let is_hinted = |format: &&CallFormat| {
            format.hint.is_some_and(|hint| unspaced(&prompt).contains(&unspaced(hint)))
        };
        return native(CALL_FORMATS.into_iter().find(is_hinted), CallHistory::Dropped);
    }
    let answering_turn = json!({"role": "assistant", "content": ANSWER});
    let with_answer = after_question(renderer, answering_turn, &tools).unwrap_or_default();
    let turn = from_difference(&with_call, &with_answer);
    let format =
        CALL_FORMATS.into_iter().find(|format| is_written_in(format, turn, reasoning, vocabulary));
    let has_both =
        with_calls(2).is_some_and(|text| VALUES.iter().all(|value| text.contains(value)));
    native(format, if has_both { CallHistory::Rendered } else { CallHistory::OnePerTurn })
}

/// Whether the turn has the format's marks, and the output parser finds the example's call in it with
/// no content before.
fn is_written_in(
    format: &'static CallFormat,
    turn: &str,
    reasoning: &Reasoning,
    vocabulary: &Vocabulary,
) -> bool {
    let reply = vocabulary.as_generated(turn, &format.markers());
    let has_key = match format.body {
        CallBody::Object { arguments_key } if format.open.is_empty() => {
            reply.contains(&format!("\"{arguments_key}\""))
        }
        _ => true,
    };
    let has_marks = reply.contains(format.open) && reply.contains(format.close) && has_key;
    let tools = [Tool { name: TOOLS[0].into(), parameters: parameters(), is_strict: false }];
    let mut pieces = OutputParser::new(format, &tools, reasoning.tags(), "").push(&reply, true);
    pieces.retain(|piece| !matches!(piece, Piece::Reasoning(_)));
    let [Piece::Call(name), Piece::Arguments(json), ..] = &pieces[..] else { return false };
    has_marks
        && (!format.has_ids || reply.contains(IDS[0]) || format.body == CallBody::List)
        && name == TOOLS[0]
        && serde_json::from_str(json).ok() == Some(arguments(0))
}

/// `text` from where it differs from `other`. A tag that the two only begin alike is kept whole.
pub(super) fn from_difference<'a>(text: &'a str, other: &str) -> &'a str {
    let common = text.bytes().zip(other.bytes()).take_while(|(ours, theirs)| ours == theirs);
    let (common, rest) = text.split_at(text.floor_char_boundary(common.count()));
    if rest.starts_with(' ') {
        return rest;
    }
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

fn parameters() -> Value {
    json!({"type": "object", "properties": {"text": {"type": "string", "description": "A text"}}, "required": ["text"]})
}

fn tool(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters()}})
}

fn calling_turn(calls: usize) -> Value {
    let call = |number: usize| {
        let function = json!({"name": TOOLS[number], "arguments": arguments(number)});
        json!({"id": IDS[number], "type": "function", "function": function})
    };
    json!({"role": "assistant", "content": "", "tool_calls": (0..calls).map(call).collect::<Value>()})
}

fn arguments(call: usize) -> Value {
    json!({"text": VALUES[call]})
}
