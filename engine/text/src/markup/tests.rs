use super::*;

/// The pieces as one string, after checking that it is the same however the text is cut.
fn read(text: &str, style: Option<CallStyle>, prompt: Option<&str>) -> String {
    let letters = text.chars().collect::<Vec<_>>();
    let in_steps = |step| {
        let calls = style.map(|style| (style, vec!["add".into()]));
        let tags = prompt.map(|_| ReasoningTags::think());
        let mut markup = OutputParser::new(calls, tags.as_ref(), prompt.unwrap_or_default());
        let mut pieces = letters
            .chunks(step)
            .flat_map(|chunk| markup.push(&String::from_iter(chunk), false))
            .collect::<Vec<_>>();
        pieces.extend(markup.push("", true));
        let (mut all, mut last_kind) = (String::new(), "");
        for piece in pieces {
            let (kind, text) = match piece {
                Piece::Reasoning(text) => ("|R:", text),
                Piece::Content(text) => ("|C:", text),
                Piece::Call(name) => ("|T:", name),
                Piece::Arguments(text) => ("|A:", text),
            };
            all.extend([
                if std::mem::replace(&mut last_kind, kind) == kind { "" } else { kind },
                &text,
            ]);
        }
        all
    };
    (2..=letters.len())
        .for_each(|step| assert_eq!(in_steps(step), in_steps(1), "in steps of {step}"));
    in_steps(1)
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
    let read = |text| read(text, Some(CallStyle::Tagged), Some(""));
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
    let read = |text: &str| read(text, Some(CallStyle::Bare { arguments_key: "parameters" }), None);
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
