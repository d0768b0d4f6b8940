//! Real vocabularies, against the ids that llama.cpp and Transformers give.

use std::fs;

use serde_json::{Value, json};

use crate::Vocabulary;
use crate::testing::{Metadata, real_files};

fn llama_cpp_vocabulary(name: &str) -> Vocabulary {
    let path = real_files().join(format!("llama.cpp/ggml-vocab-{name}.gguf"));
    // llama.cpp composes accents only where a file asks for it. We also do where the family's own tokeniser does.
    Vocabulary::from_gguf(&Metadata::read(&path).with(&json!({"normalizer.nfc": 0}))).unwrap()
}

#[test]
#[ignore = "needs the files that tests/text/run fetches"]
fn gguf_vocabularies_pass_llama_cpp_s_tests() {
    let names = "bert-bge command-r gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder";
    let mut wrong = Vec::new();
    for name in names.split(' ') {
        let vocabulary = llama_cpp_vocabulary(name);
        let read = |kind| {
            fs::read_to_string(
                real_files().join(format!("llama.cpp/ggml-vocab-{name}.gguf.{kind}")),
            )
        };
        let (texts, expected) = (read("inp").unwrap(), read("out").unwrap());
        let texts = texts.split_terminator("\n__ggml_vocab_test__\n").collect::<Vec<_>>();
        assert!(texts.len() > 40 && texts.len() == expected.lines().count(), "{name}");
        for (text, expected) in texts.into_iter().zip(expected.lines()) {
            let expected = expected
                .split_whitespace()
                .map(|id| id.parse::<u32>().unwrap())
                .collect::<Vec<_>>();
            if vocabulary.encode_unframed(text, 9_999).unwrap() != expected {
                wrong.push((name, text.to_owned()));
            }
            let is_lossless = name != "bert-bge";
            assert!(
                !is_lossless || vocabulary.decode(&vocabulary.encode_plain(text)) == text,
                "{name}: {text:?}"
            );
        }
    }
    assert_eq!(wrong, []);
}

#[test]
#[ignore = "needs the files that tests/text/run fetches"]
fn real_tokenisers_give_the_ids_that_transformers_does() {
    let expected: Value =
        serde_json::from_slice(&fs::read(real_files().join("ids.json")).unwrap()).unwrap();
    let mut wrong = Vec::new();
    for (name, model) in expected.as_object().unwrap() {
        let json = fs::read(real_files().join(name).join("tokenizer.json")).unwrap();
        let mut forms = vec![(
            "json",
            Vocabulary::new(&json, model["size"].as_u64().unwrap() as usize, &[], None).unwrap(),
        )];
        forms.extend(
            model["llama.cpp"].as_str().map(|name| ("llama.cpp", llama_cpp_vocabulary(name))),
        );
        forms.extend(model.get("gguf").map(|members| ("gguf", crate::testing::from_gguf(members))));
        for (form, vocabulary) in &forms {
            for case in model["texts"].as_array().unwrap() {
                if json!(vocabulary.encode_input(case[0].as_str().unwrap(), 9_999).unwrap())
                    != case[1]
                {
                    wrong.push(format!("{name} from {form}: {}", case[0]));
                }
            }
            for case in model["pairs"].as_array().unwrap() {
                let pair = vocabulary.encode_pair(
                    &vocabulary.encode_unframed(case[0].as_str().unwrap(), 9_999).unwrap(),
                    case[1].as_str().unwrap(),
                    9_999,
                );
                if json!(pair.unwrap()) != case[2] {
                    wrong.push(format!("{name} from {form}: {} with {}", case[0], case[1]));
                }
            }
        }
    }
    assert!(expected.as_object().unwrap().len() >= 8 && wrong.is_empty(), "{wrong:#?}");
}
