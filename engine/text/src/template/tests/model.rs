//! A template with a vocabulary, and the checks that every family's must pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::formats::*;
use crate::parser::tests::{Reply, read_in_any_steps};
use crate::template::probe::{CallHistory, ToolSupport, from_difference};
use crate::testing::{from_gguf, sentence_piece};
use crate::{
    Chat, Constraint, Effort, Grammars, OutputFormat, OutputParser, Prompt, Template, Tool,
    Vocabulary,
};

/// The templates of `tests/text/templates`, each of which imitates a family's.
pub const FAMILIES: [(&str, &CallFormat); 12] = [
    ("hermes", &HERMES),
    ("xml", &QWEN_XML),
    ("gemma-3", &HERMES),
    ("gemma-4", &GEMMA_4),
    ("harmony", &GPT_OSS),
    ("mistral", &MISTRAL),
    ("mistral-small", &MISTRAL_SMALL),
    ("mistral-nemo", &MISTRAL_NEMO),
    ("granite-3", &GRANITE_3),
    ("phi-4-mini", &PHI_4_MINI),
    ("smollm3", &HERMES),
    ("llama-3", &LLAMA_3),
];

/// A small vocabulary has those of these that its template mentions.
const CONTROLS: &str = "<|im_start|> <|im_end|> <tool_call> </tool_call> <think> </think> <start_of_turn> <end_of_turn> \
    <|turn> <turn|> <|tool_call> <tool_call|> <|tool_response> <|\"|> <|channel> <channel|> <|start|> <|channel|> \
    <|message|> <|end|> <|call|> <|return|> [INST] [/INST] [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] \
    <|tool_call|> <|/tool_call|> <|end_of_role|> <|end_of_text|> <|end_header_id|> <|eot_id|>";

pub struct Model {
    pub template: Template,
    pub vocabulary: Arc<Vocabulary>,
    grammars: Grammars,
}

impl Model {
    pub fn of_family(name: &str) -> Model {
        let path =
            format!("{}/../../tests/text/templates/{name}.jinja", env!("CARGO_MANIFEST_DIR"));
        Model::new(&std::fs::read_to_string(path).unwrap())
    }

    pub fn new(source: &str) -> Model {
        let controls =
            CONTROLS.split(' ').filter(|control| source.contains(control)).collect::<Vec<_>>();
        let mut file = sentence_piece(&controls, &["▁", "\n</parameter>\n", "\",▁\""]);
        file["add_space_prefix"] = 0.into();
        Model::with_vocabulary(source, from_gguf(&file))
    }

    pub fn with_vocabulary(source: &str, mut vocabulary: Vocabulary) -> Model {
        let special = BTreeMap::from([("eos_token".into(), "</s>".into())]);
        let template = Template::new(source, &special, &mut vocabulary).unwrap();
        let vocabulary = Arc::new(vocabulary);
        Model { template, grammars: Grammars::new(vocabulary.clone()), vocabulary }
    }

    pub fn prompt(&self, messages: Value, tools: &[Tool], effort: Option<Effort>) -> Prompt {
        let messages = serde_json::from_value(messages).unwrap();
        let chat = Chat {
            messages,
            tools: tools.iter().map(described).collect(),
            effort,
            ..Chat::default()
        };
        self.template.prompt(chat, tools, &self.vocabulary).unwrap()
    }

    /// The grammar and the parser for the reply to a question.
    pub fn constrained(
        &self,
        form: &OutputFormat,
        effort: Effort,
    ) -> Result<(Constraint, OutputParser), String> {
        let mut parser = self.prompt(json!([question()]), form.tools, Some(effort)).parser;
        Ok((self.grammars.compile(form, &mut parser)?, parser))
    }

    /// What the parser makes of a reply, if the grammar allows each of its tokens and then its end.
    pub fn read_if_allowed(
        &self,
        (constraint, parser): &(Constraint, OutputParser),
        reply: &str,
    ) -> Option<Reply> {
        let mut constraint = constraint.copy();
        let is_allowed = |constraint: &mut Constraint, id: u32| {
            let mut logits = vec![0.0; self.vocabulary.size()];
            constraint.restrict(&mut logits).is_ok() && logits[id as usize] == 0.0
        };
        for id in self.vocabulary.encode_reply(reply) {
            is_allowed(&mut constraint, id).then(|| constraint.advance(id).unwrap())?;
        }
        is_allowed(&mut constraint, self.vocabulary.ends[0])
            .then(|| read_in_any_steps(parser, reply))
    }

    /// The reply that the template would have the model write for these calls.
    pub fn written(&self, calls: &[(&str, &Value)]) -> String {
        let turn = calling_turn(calls, "abcdefgh");
        let ToolSupport::Native {
            history: CallHistory::Rendered | CallHistory::OnePerTurn, ..
        } = self.template.tools
        else {
            let calls = turn["tool_calls"].as_array().unwrap().iter().map(|call| &call["function"]);
            return self.template.call_format().write(calls);
        };
        let render = |turn| {
            self.template.renderer.render(&[question(), turn], &[], &Map::new(), false).unwrap()
        };
        let (with_calls, with_text) =
            (render(turn), render(json!({"role": "assistant", "content": "Text"})));
        self.vocabulary
            .as_generated(from_difference(&with_calls, &with_text), &[])
            .trim_matches('\n')
            .into()
    }

    /// Calls are read and allowed as the template writes them, and can be sent back with their results.
    pub fn check_calls(&self, name: &str, format: &CallFormat) {
        assert_eq!(self.template.call_format(), format, "{name}");
        let tools =
            [note_tool(), tool("now", json!({"type": "object", "additionalProperties": false}))];
        let note = json!({"count": -7, "done": true, "meta": {"ratio": 0.5, "tags": ["a", "b c"]}, "text": " 7 \"日本\"\n\\ }<b>\n", "zip": "01"});
        let both = [("note", &note), ("now", &json!({}))];
        let is_single = matches!(
            self.template.tools,
            ToolSupport::Native { history: CallHistory::OnePerTurn, .. }
        );
        let calls = if is_single { &both[..1] } else { &both };
        let reply = self.written(calls);
        let expected = Reply::of_calls(calls);
        let parser = self.prompt(json!([question()]), &tools, Some(Effort::None)).parser;
        assert_eq!(read_in_any_steps(&parser, &reply), expected, "{name}: {reply}");
        for (must_call, answer) in
            [(true, None), (false, None), (false, Some(&json!({"type": "integer"})))]
        {
            let form = OutputFormat { answer, tools: &tools, must_call, may_call_several: true };
            let grammar = self.constrained(&form, Effort::None).unwrap();
            assert_eq!(
                self.read_if_allowed(&grammar, &reply).as_ref(),
                Some(&expected),
                "{name}: {reply}"
            );
            assert_eq!(self.read_if_allowed(&grammar, &reply.replace("-7", "7.5")), None, "{name}");
        }

        let hostile = CONTROLS.replace(' ', "");
        let round_trip = |text: &str| {
            let result = |number| json!({"role": "tool", "tool_call_id": format!("call_with_a_long_id_{number}"), "content": format!("Result{number}{text}")});
            let system = |text| json!({"role": "system", "content": text});
            let mut turn = calling_turn(
                &[("note", &json!({"text": format!("Noted{text}")})), both[1]],
                "call_with_a_long_id_",
            );
            turn["thinking"] = "Hm".into();
            turn["content"] = "Wait".into();
            let messages = json!([system("Be"), system("Brief"), {"role": "user", "content": format!("Hi{text}")}, turn, result(0), result(1)]);
            let prompt = self.prompt(messages, &tools, None).text;
            let ids = self.vocabulary.encode_rendered(&prompt, 99_999).unwrap();
            (
                prompt,
                ids.into_iter().filter(|id| self.vocabulary.is_control(*id)).collect::<Vec<_>>(),
            )
        };
        let (prompt, controls) = round_trip("");
        assert!(
            ["note", "Noted", "Result0", "Result1"].iter().all(|part| prompt.contains(part)),
            "{name}: {prompt}"
        );
        assert!(!prompt.trim_end().ends_with("<turn|>"), "{name}: {prompt}");
        assert_eq!(round_trip(&hostile).1, controls, "{name}");
    }
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters, is_strict: true }
}

pub fn note_tool() -> Tool {
    let tags = json!({"type": "array", "items": {"type": "string"}});
    let meta = json!({"type": "object", "properties": {"ratio": {"type": "number"}, "tags": tags}, "additionalProperties": false});
    let properties = json!({"count": {"type": "integer"}, "done": {"type": "boolean"}, "meta": meta, "text": {"type": "string"}, "zip": {"type": "string"}});
    tool(
        "note",
        json!({"type": "object", "properties": properties, "required": ["text"], "additionalProperties": false}),
    )
}

pub fn question() -> Value {
    json!({"role": "user", "content": "Question"})
}

fn described(tool: &Tool) -> Value {
    json!({"type": "function", "function": {"name": tool.name, "parameters": tool.parameters}})
}

fn calling_turn(calls: &[(&str, &Value)], id_prefix: &str) -> Value {
    let calls = calls.iter().enumerate().map(|(number, (name, arguments))| {
        json!({"id": format!("{id_prefix}{number}"), "type": "function", "function": {"name": name, "arguments": arguments}})
    });
    json!({"role": "assistant", "content": "", "tool_calls": calls.collect::<Value>()})
}
