use serde_json::{Value, json};

use super::*;
use crate::formats::*;
use crate::template::tests::model::{note_tool, tool};

/// A whole reply. Arguments that are not JSON are kept as their text.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<(String, Value)>,
}

impl Reply {
    pub fn of_calls(calls: &[(&str, &Value)]) -> Reply {
        let calls = calls.iter().map(|(name, arguments)| (name.to_string(), (*arguments).clone()));
        Reply { calls: calls.collect(), ..Reply::default() }
    }
}

/// The pieces with neighbours of a kind joined, after checking that they are the same however the text is cut.
fn pieces(parser: &OutputParser, text: &str) -> Vec<Piece> {
    let letters = text.chars().collect::<Vec<_>>();
    let in_steps = |step| {
        let mut parser = parser.clone();
        let chunks = letters
            .chunks(step)
            .map(|chunk| (String::from_iter(chunk), false))
            .chain([(String::new(), true)]);
        let mut joined = Vec::new();
        for piece in chunks.flat_map(|(chunk, is_last)| parser.push(&chunk, is_last)) {
            match (joined.last_mut(), piece) {
                (Some(Piece::Reasoning(text)), Piece::Reasoning(more))
                | (Some(Piece::Content(text)), Piece::Content(more))
                | (Some(Piece::Arguments(text)), Piece::Arguments(more)) => *text += &more,
                (_, piece) => joined.push(piece),
            }
        }
        joined
    };
    let by_letter = in_steps(1);
    for step in (2..24).chain([usize::MAX]) {
        assert_eq!(in_steps(step), by_letter, "{text:?} in steps of {step}");
    }
    by_letter
}

pub fn read_in_any_steps(parser: &OutputParser, text: &str) -> Reply {
    let mut reply = Reply::default();
    for piece in pieces(parser, text) {
        match piece {
            Piece::Reasoning(text) => reply.reasoning += &text,
            Piece::Content(text) => reply.content += &text,
            Piece::Call(name) => reply.calls.push((name, Value::Null)),
            Piece::Arguments(json) => {
                reply.calls.last_mut().unwrap().1 =
                    serde_json::from_str(&json).unwrap_or(json.into())
            }
        }
    }
    reply
}

fn shown(parser: &OutputParser, text: &str) -> String {
    let each = pieces(parser, text).into_iter().map(|piece| match piece {
        Piece::Reasoning(text) => format!("|R:{text}"),
        Piece::Content(text) => format!("|C:{text}"),
        Piece::Call(name) => format!("|T:{name}"),
        Piece::Arguments(text) => format!("|A:{text}"),
    });
    each.collect()
}

/// With a format there are tools, and with a prompt the model reasons.
fn read(text: &str, format: Option<&'static CallFormat>, prompt: Option<&str>) -> String {
    let tools = [tool("add", json!({})), note_tool()];
    let tools = if format.is_some() { &tools[..] } else { &[] };
    let tags = if format == Some(&GEMMA_4) { GEMMA_THOUGHT } else { THINK };
    let tags = prompt.and(Some(&tags));
    shown(
        &OutputParser::new(format.unwrap_or(&HERMES), tools, tags, prompt.unwrap_or_default()),
        text,
    )
}

#[test]
fn reasoning_is_told_from_content() {
    let asked = Some("assistant\n");
    assert_eq!(
        read("<think>\nHm 日本.\n</think>\n\nYes <think> ", None, asked),
        "|R:Hm 日本.|C:Yes <think> "
    );
    assert_eq!(read("Hm.</think>Yes", None, Some("<think>\n")), "|R:Hm.|C:Yes");
    assert_eq!(read("<think>cut </thi", None, asked), "|R:cut </thi");
    assert_eq!(read(" <thin", None, asked), "|C: <thin");
    assert_eq!(read("<think>a</think>", None, None), "|C:<think>a</think>");
    assert_eq!(read("<think>a", None, Some("<think>\n\n</think>\n\n")), "|C:<think>a");
}

#[test]
fn tagged_calls_are_found_anywhere() {
    let read = |text| read(text, Some(&HERMES), Some(""));
    let two = "<think>a</think>\nSure.\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": [\"}\\\"</tool_call>\"]}}\n</tool_call>\n\
               <tool_call>{\"arguments\": {\"b\": 2}, \"name\": \"other\"}</tool_call>\n";
    assert_eq!(
        read(two),
        "|R:a|C:Sure.|T:add|A:{\"a\": [\"}\\\"</tool_call>\"]}|T:other|A:{\"b\":2}"
    );
    assert_eq!(read("<tool_call>{\"name\": \"add\"}"), "|T:add|A:{}");
    assert_eq!(
        read("<tool_call>{\"name\": \"add\", \"arguments\": {\"a\": 1"),
        "|T:add|A:{\"a\": 1"
    );
    for text in [
        "<tool_call>no JSON</tool_call>",
        "<tool_call>{broken}</tool_call>",
        "<tool_call>{\"na",
        "a < b <tool ",
        "<tool_call>]",
    ] {
        assert_eq!(read(text), format!("|C:{text}"));
    }
}

#[test]
fn a_bare_call_must_open_the_reply_and_name_a_tool() {
    let read = |text: &str| read(text, Some(&LLAMA_3), None);
    let two = "\n{\"name\": \"add\", \"parameters\": {\"a\": 1}}; {\"name\": \"add\", \"parameters\": {}}";
    assert_eq!(read(two), "|T:add|A:{\"a\": 1}|T:add|A:{}");
    for (after, expected) in [
        ("\n{\"name\": \"add\"},{\"name\": \"add\"};\n", "|T:add|A:{}|T:add|A:{}"),
        ("{\"name\": \"add\"}", "|T:add|A:{}"),
        ("\n\nDone {\"name\": \"add\"}", "|C:Done {\"name\": \"add\"}"),
        ("; {\"name\": \"Ann\"}", "|C:; {\"name\": \"Ann\"}"),
    ] {
        assert_eq!(
            read(&format!("{{\"name\": \"add\"}}{after}")),
            format!("|T:add|A:{{}}{expected}")
        );
    }
    for text in ["{\"name\": \"Ann\", \"parameters\": {}}", "Like {\"name\": \"add\"}", " {", "  "]
    {
        assert_eq!(read(text), format!("|C:{text}"));
    }
}

#[test]
fn a_list_of_calls_may_lack_its_tag_if_it_opens_the_reply() {
    let read = |text: &str| read(text, Some(&PHI_4_MINI), None);
    let list = r#"[{"name": "add", "arguments": {"a": 1}}, {"name": "note"}]"#;
    let calls = r#"|T:add|A:{"a": 1}|T:note|A:{}"#;
    assert_eq!(
        read(&format!("So:<|tool_call|> {list}<|/tool_call|> Done")),
        format!("|C:So:{calls}|C:Done")
    );
    assert_eq!(read(list), calls);
    for text in ["[1, 2]", "[{\"name\": \"Ann\"}]", "[a](b)", "<|tool_call|>none"] {
        assert_eq!(read(text), format!("|C:{text}"));
    }
}

#[test]
fn xml_values_are_typed_by_the_tool_s_schema() {
    let call = |parameters: &[(&str, &str)]| {
        let each = parameters
            .iter()
            .map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n"));
        let text = format!(
            "<tool_call>\n<function=note>\n{}</function>\n</tool_call>",
            each.collect::<String>()
        );
        read(&text, Some(&QWEN_XML), None)
    };
    assert_eq!(
        call(&[("text", "7"), ("count", "7"), ("done", "True")]),
        r#"|T:note|A:{"text": "7", "count": 7, "done": true}"#
    );
    assert_eq!(
        call(&[("count", "many"), ("other", "[1]"), ("more", "\"a\"")]),
        r#"|T:note|A:{"count": "many", "other": [1], "more": "\"a\""}"#
    );
    assert_eq!(call(&[("text", "\n </param \n")]), r#"|T:note|A:{"text": "\n </param \n"}"#);
    let read = |text| read(text, Some(&QWEN_XML), None);
    assert_eq!(
        read("<tool_call><function=note><parameter=text>a</parameter></tool_call>"),
        r#"|T:note|A:{"text": "a"}"#
    );
    assert_eq!(
        read("<tool_call><function=note><parameter=text>\ncut"),
        r#"|T:note|A:{"text": "cut"#
    );
    assert_eq!(read("<tool_call>no <b>call"), "|C:<tool_call>no <b>call");
}

#[test]
fn gemma_may_quote_keys_reason_again_and_call_while_it_reasons() {
    let read = |text| read(text, Some(&GEMMA_4), Some(""));
    assert_eq!(
        read(
            "<|channel>thought\nHm<|tool_call>call:add{\"a b\": [1e3,None,{}], <|\"|>c<|\"|>:word<tool_call|>"
        ),
        r#"|R:Hm|T:add|A:{"a b": [1e3, null, {}], "c": "word"}"#
    );
    assert_eq!(read("Yes<|channel>thought\nHm<channel|>No<channel|>"), "|C:Yes|R:Hm|C:No");
}

#[test]
fn gpt_oss_s_messages_go_by_their_headers() {
    let read = |text| read(text, Some(&GPT_OSS), None);
    let reply = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait<|end|>\
        <|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{\"a\":\"<|end|>\"}";
    assert_eq!(read(reply), "|R:Hm|C:Wait|T:add|A:{\"a\":\"<|end|>\"}");
    assert_eq!(read("<|channel|>final <|constrain|>json<|message|>{}"), "|C:{}");
    assert_eq!(read("No header"), "|C:No header");
    assert_eq!(read("<|channel|>anal"), "");
}

#[test]
fn any_text_is_read_the_same_wherever_it_is_cut() {
    let mut random = fastrand::Rng::with_seed(1);
    for format in CALL_FORMATS {
        let long = "日".repeat(90);
        let mut parts = vec![
            " ", "\n", "{", "}", "[", "]", ",", ":", "\"", "\\", ">", "<", "1", "note", "text",
            &long,
        ];
        parts.extend([
            "call:note{",
            "{\"name\": \"note\", \"arguments\": ",
            "to=functions.note",
            "final",
            "<function=note>",
        ]);
        parts.extend(["<|channel>thought", "<channel|>", "<think>", "</think>"]);
        parts.extend(format.markers().repeat(3));
        for _ in 0..150 {
            let text: String =
                (0..random.usize(..16)).map(|_| *random.choice(&parts).unwrap()).collect();
            let read = read(&text, Some(format), Some(""));
            assert!(!read.starts_with("|A:"), "{text}");
        }
    }
}
