use serde_json::json;

use self::model::Model;
use super::history::ToolPlacement;
use super::probe::CallHistory;
use super::*;
use crate::formats::{BARE_JSON, HERMES, ReasoningTags, THINK};

mod families;
pub(crate) mod model;
mod real;

fn template(source: &str) -> Template {
    let json = include_bytes!("../../../../tests/checkpoints/llama3/tokenizer.json");
    Model::with_vocabulary(source, Vocabulary::new(json, 1_024, &[], None).unwrap()).template
}

#[test]
fn values_behave_and_print_as_in_jinja2() {
    let expected: Value =
        serde_json::from_str(include_str!("../../../../tests/checkpoints/jinja.json")).unwrap();
    let variables = expected["variables"].as_object().unwrap();
    for case in expected["cases"].as_array().unwrap() {
        let renderer = Renderer::new(case[0].as_str().unwrap(), &BTreeMap::new()).unwrap();
        let rendered = renderer.render(&[json!({"role": "user"})], &[], variables, true);
        assert_eq!(rendered.as_deref(), Ok(case[1].as_str().unwrap()), "{}", case[0]);
    }
}

#[test]
fn the_format_of_calls_is_what_the_template_renders() {
    let support = |instructions: &str, calls: &str| {
        let source = format!(
            "{{{{ tools | tojson }}}}{instructions}{{% for turn in messages %}}<|start_header_id|>\
             {{{{ turn.content }}}}{{% if turn.tool_calls %}}{{% set calls = turn.tool_calls | map(attribute='function') | list %}}\
             {calls}{{% endif %}}<|eot_id|>{{% endfor %}}"
        );
        template(&source).tools
    };
    let each = |call: &str| format!("{{% for call in calls %}}{call}{{% endfor %}}");
    let native =
        |format, history| ToolSupport::Native { format, placement: ToolPlacement::Usual, history };
    let bare = &BARE_JSON;

    let spelt_in_parts = each("{{ '<tool' ~ '_call>' ~ call | tojson }}</tool_call>");
    assert_eq!(support("", &spelt_in_parts), native(&HERMES, CallHistory::Rendered));
    assert_eq!(
        support("Never write <tool_call>.", &each("<|python_tag|>{{ call | tojson }}")),
        native(bare, CallHistory::Rendered)
    );
    assert_eq!(support("", "{{ calls[0] | tojson }}"), native(bare, CallHistory::OnePerTurn));
    assert_eq!(
        support("Write <tool_call>\n{\"name\": ...}", ""),
        native(&HERMES, CallHistory::Dropped)
    );
    for calls in [
        each("<tool_call><function={{ call.name }}>{{ call.arguments.text }}</tool_call>"),
        each("<tool_call>{{ call.name }}{{ call.arguments | tojson }}</tool_call>"),
        each("[CALL]{{ call | tojson }}"),
        "<tool_call>{{ calls | tojson }}</tool_call>".into(),
        "{{ calls | tojson }}".into(),
        String::new(),
    ] {
        assert_eq!(support("", &calls), ToolSupport::Unreadable, "{calls}");
    }
    assert_eq!(template("<tool_call>{{ messages[0].content }}").tools, ToolSupport::None);
}

#[test]
fn the_tags_of_reasoning_are_what_the_template_renders() {
    let reasoning = |turn: &str| {
        template(&format!("{{% for turn in messages %}}{turn}{{% endfor %}}")).reasoning
    };
    let between = |open: &str, close: &str| {
        reasoning(&format!("{open}{{{{ turn.reasoning_content }}}}{close}{{{{ turn.content }}}}"))
    };
    let tags = ReasoningTags { open: "[HM]".into(), close: "[/HM]".into(), ..THINK };
    assert_eq!(between("[HM]\n", "\n[/HM]\n"), Reasoning::Tagged(tags));
    assert_eq!(between("Thinking: ", " Answer: "), Reasoning::Unreadable);
    assert_eq!(reasoning("{{ turn.content.split('</think>')[-1] }}"), Reasoning::Tagged(THINK));
    assert_eq!(reasoning("{{ turn.content }}"), Reasoning::None);
}

#[test]
fn a_template_that_demands_a_system_message_is_not_taken_to_ignore_tools() {
    let source = "{% if messages[0].role != 'system' %}{{ raise_exception('no system message') }}{% endif %}\
        {{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}\
        <function={{ c.function.name }}>{{ c.function.arguments.text }}</function>{% endfor %}{% endfor %}";
    assert_eq!(template(source).tools, ToolSupport::Unreadable);
}
