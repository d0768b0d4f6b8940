//! The families' real chat templates.

use std::fs;

use serde_json::Value;

use super::model::Model;
use crate::Vocabulary;
use crate::formats::*;
use crate::testing::{Metadata, real_files};

const TEMPLATES: [(&str, &CallFormat); 19] = [
    ("Qwen-Qwen2.5-7B-Instruct", &HERMES),
    ("Qwen-Qwen3-0.6B", &HERMES),
    ("Qwen3-Coder", &QWEN_XML),
    ("Qwen3.5-4B", &QWEN_XML),
    ("google-gemma-2-2b-it", &HERMES),
    ("google-gemma-4-31B-it", &GEMMA_4),
    ("openai-gpt-oss-120b", &GPT_OSS),
    ("granite-3.1-1b-a400m-instruct", &GRANITE_3),
    ("ibm-granite-granite-3.3-2B-Instruct", &GRANITE_3),
    ("granite-4.0-350m", &HERMES),
    ("ibm-granite-granite-4.1", &HERMES),
    ("mistralai-Ministral-3-14B-Reasoning-2512", &MISTRAL),
    ("unsloth-mistral-Devstral-Small-2507", &MISTRAL),
    ("Mistral-Small-3.2-24B-Instruct-2506", &MISTRAL_SMALL),
    ("mistralai-Mistral-Nemo-Instruct-2407", &MISTRAL_NEMO),
    ("microsoft-Phi-3.5-mini-instruct", &HERMES),
    ("SmolLM3-3B", &HERMES),
    ("HuggingFaceTB-SmolLM3-3B", &HERMES),
    ("meta-llama-Llama-3.1-8B-Instruct", &LLAMA_3),
];

fn source(name: &str) -> String {
    fs::read_to_string(real_files().join(format!("templates/{name}.jinja"))).unwrap()
}

#[test]
#[ignore = "needs the files that tests/text/run fetches"]
fn real_templates_render_as_in_transformers() {
    let expected: Value =
        serde_json::from_slice(&fs::read(real_files().join("prompts.json")).unwrap()).unwrap();
    for (name, _) in TEMPLATES {
        let mut renderer = Model::new(&source(name)).template.renderer;
        renderer.0.add_function("strftime_now", |_: &str| "2026-01-02");
        let cases = expected[name].as_array().unwrap();
        assert!(cases.iter().any(|case| case["prompt"].is_string()), "{name}");
        for case in cases {
            let list = |key| case[key].as_array().map_or(&[][..], Vec::as_slice);
            let prompt = renderer.render(
                list("messages"),
                list("tools"),
                case["variables"].as_object().unwrap(),
                true,
            );
            assert_eq!(
                prompt.as_deref().ok(),
                case["prompt"].as_str(),
                "{name}: {:?}",
                prompt.as_ref().err()
            );
        }
    }
}

#[test]
#[ignore = "needs the files that tests/text/run fetches"]
fn real_templates_calls_are_read_enforced_and_sent_back() {
    // Gemma 2 refuses a system message, where the tools would be described.
    for (name, format) in TEMPLATES.into_iter().filter(|(name, _)| !name.contains("gemma-2")) {
        Model::new(&source(name)).check_calls(name, format);
    }
}

#[test]
#[ignore = "needs the files that tests/text/run fetches"]
fn real_vocabularies_carry_their_families_calls() {
    let gemma = Metadata::read(&real_files().join("llama.cpp/ggml-vocab-gemma-4.gguf"));
    let gemma = Vocabulary::from_gguf(&gemma).unwrap();
    assert_eq!(gemma.decode(&gemma.ends), "<eos><|tool_response><turn|>");
    Model::with_vocabulary(&source("google-gemma-4-31B-it"), gemma)
        .check_calls("Gemma 4", &GEMMA_4);
    for (name, format) in [
        ("granite-3.1-1b-a400m-instruct", &GRANITE_3),
        ("granite-4.0-350m", &HERMES),
        ("SmolLM3-3B", &HERMES),
    ] {
        let json = fs::read(real_files().join(name).join("tokenizer.json")).unwrap();
        Model::with_vocabulary(&source(name), Vocabulary::new(&json, 1 << 17, &[], None).unwrap())
            .check_calls(name, format);
    }
}
