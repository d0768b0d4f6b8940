use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer as _};

use super::Steps;
use super::pre_tokenizers::PreTokenizer;
use crate::testing::{Metadata, from_gguf, sentence_piece};
use crate::{TooLong, Vocabulary};

mod real;

/// The tokens' spellings, with a bar between them.
fn shown(vocabulary: &Vocabulary, ids: &[u32]) -> String {
    let each = ids.iter().map(|id| vocabulary.spelling(*id).escape_ascii().to_string());
    each.collect::<Vec<_>>().join("|")
}

fn raw(vocabulary: &Vocabulary, text: &str) -> String {
    shown(vocabulary, &vocabulary.encode_raw(text, 99).unwrap())
}

fn from_json(mut document: Value, controls: &[(&str, u32)]) -> Vocabulary {
    let added = controls.iter().map(|(content, id)| {
        json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    document["added_tokens"] = added.collect();
    Vocabulary::new(document.to_string().as_bytes(), 300, &[], None).unwrap()
}

fn numbered(tokens: &[&str]) -> Value {
    tokens.iter().copied().zip(0..).collect()
}

#[test]
fn sentence_piece_joins_the_highest_score_first_and_the_leftmost_of_equals() {
    let mut file = sentence_piece(&[], &["bc", "ab", "aa", "▁a", "<s", "▁", "a", "b", "c"]);
    let vocabulary = from_gguf(&file);
    assert_eq!(raw(&vocabulary, "abc aaa"), "<s>| a|bc| |aa|a");
    assert_eq!(raw(&vocabulary, "é</s>a"), r"<s>| |\xc3|\xa9|</s>| a");
    assert_eq!(shown(&vocabulary, &vocabulary.encode_plain("a<s>")), "a|<s|>");
    assert!(vocabulary.adds_prefix_space());

    file["general.architecture"] = "phi3".into();
    assert_eq!(raw(&from_gguf(&file), "</s>\n a"), "<s>|</s>| a");
    file["add_space_prefix"] = 0.into();
    assert_eq!(raw(&from_gguf(&file), "a a"), "<s>|a| a");
    assert!(!from_gguf(&file).adds_prefix_space());
}

#[test]
fn any_text_is_spelt_by_its_plain_tokens_and_none_is_a_control_token() {
    let pieces = ["<s", "s>", "▁▁", "▁a", "ab", "日本", "▁", "a", "日", "</", "</s"];
    let vocabulary = from_gguf(&sentence_piece(&[], &pieces));
    let parts = ["<s>", "</s>", " ", "a", "b", "日", "本", "🙂", "\n", "<0x41>", "\0"];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let text: String = (0..random.usize(..12)).map(|_| random.choice(parts).unwrap()).collect();
        let ids = vocabulary.encode_plain(&text);
        assert_eq!(vocabulary.decode(&ids), text);
        assert!(!ids.iter().any(|id| vocabulary.is_control(*id)), "{text}");
    }
}

#[test]
fn the_prefix_space_goes_where_the_tokeniser_says() {
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let legacy =
        json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]});
    let first =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    for (normalizer, pre_tokenizer, expected) in [
        (legacy, Value::Null, r" a|<s>| a|\n"),
        (Value::Null, first, r" a|<s>|a|\n"),
        (replace, Value::Null, r"a|<s>|a|\n"),
    ] {
        let vocab = numbered(&["<s>", "▁", "a", "▁a", "<0x0A>", "<", "s", ">", "<s"]);
        let document = json!({
            "normalizer": normalizer, "pre_tokenizer": pre_tokenizer,
            "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]},
            "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": ["▁ a", ["<", "s"], "<s >"]},
        });
        let vocabulary = from_json(document, &[("<s>", 0), ("<image>", 300)]);
        assert_eq!(raw(&vocabulary, "a<s>a\n"), expected);
        assert_eq!(shown(&vocabulary, &vocabulary.encode_plain("a a<s>")), "a| a|<s|>");
    }
}

#[test]
fn word_piece_frames_one_text_or_a_pair_from_either_file() {
    let document = json!({
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"unk_token": "[UNK]", "vocab": numbered(&["[UNK]", "[CLS]", "[SEP]", "cafe", "##s", "!"])},
    });
    let gguf = json!({
        "model": "bert", "tokens": ["[UNK]", "[CLS]", "[SEP]", "▁cafe", "s", "▁!"], "token_type": [3, 3, 3, 1, 1, 1],
        "unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2,
    });
    for vocabulary in
        [from_json(document, &[("[UNK]", 0), ("[CLS]", 1), ("[SEP]", 2)]), from_gguf(&gguf)]
    {
        assert_eq!(vocabulary.encode_input("Cafés! cafex", 6), Ok(vec![1, 3, 4, 5, 0, 2]));
        assert_eq!(vocabulary.encode_input("Cafés! cafex", 5), Err(TooLong(6)));
        assert_eq!(
            vocabulary.encode_pair(&vocabulary.encode_unframed("cafes", 9).unwrap(), "!", 9),
            Ok((vec![1, 3, 4, 2, 5, 2], 4))
        );
        assert_eq!(
            vocabulary.encode_pair(&vocabulary.encode_unframed("cafes", 9).unwrap(), "!", 5),
            Err(TooLong(6))
        );
        assert!(vocabulary.encode_input(&" ".repeat(200_000), 8).is_err());
    }
}

#[test]
fn unigram_takes_the_best_path_from_either_file() {
    let tokens = ["<s>", "</s>", "<unk>", "▁", "▁ab", "▁a", "bc", "c"];
    let scores = [0, 0, 0, -1, -1, -2, -2, -9];
    let marks = json!({"type": "Metaspace", "replacement": "▁", "add_prefix_space": true});
    let document = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marks]},
        "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1], "trim_offsets": true, "add_prefix_space": true},
        "model": {"unk_id": 2, "vocab": tokens.iter().zip(scores).collect::<Vec<_>>()},
    });
    let gguf = json!({
        "model": "t5", "tokens": tokens, "scores": scores, "token_type": [3, 3, 2, 1, 1, 1, 1, 1],
        "add_space_prefix": 1, "remove_extra_whitespaces": 1, "add_bos_token": 1,
        "bos_token_id": 0, "eos_token_id": 1, "seperator_token_id": 1,
    });
    for vocabulary in
        [from_json(document, &[("<s>", 0), ("</s>", 1), ("<unk>", 2)]), from_gguf(&gguf)]
    {
        assert_eq!(vocabulary.encode_input(" abc  ab 日本c", 99), Ok(vec![0, 5, 6, 4, 3, 2, 7, 1]));
        assert_eq!(
            vocabulary.encode_pair(&vocabulary.encode_unframed("a", 9).unwrap(), "ab", 99),
            Ok((vec![0, 5, 1, 1, 4, 1], 6))
        );
    }
}

#[test]
fn the_named_pre_tokenisers_split_as_their_families_do() {
    for (name, expected) in [
        ("gpt-4o", "It's|Camel|Case| |123|45|./"),
        ("tekken", "It|'s|Camel|Case| |1|2|3|4|5|./"),
        ("minicpm5", "It|'s|CamelCase| |123|45|./"),
    ] {
        let steps = Steps::deserialize(PreTokenizer::named(name).unwrap().steps(None)).unwrap();
        let mut words = PreTokenizedString::from("It'sCamelCase 12345./");
        steps.pre_tokenizer.unwrap().pre_tokenize(&mut words).unwrap();
        let words = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
        let words = words.into_iter().map(|(word, ..)| word.replace('Ġ', " "));
        assert_eq!(words.collect::<Vec<_>>().join("|"), expected);
    }
}

#[test]
fn each_family_s_end_tokens_are_known() {
    let ends = |controls: &[&str]| {
        let vocabulary = from_gguf(&sentence_piece(controls, &[]));
        vocabulary.decode(&vocabulary.ends)
    };
    assert_eq!(ends(&["<|user|>", "<|end|>"]), "</s><|end|>");
    assert_eq!(ends(&["<|end|>", "<|return|>", "<|call|>"]), "</s><|return|><|call|>");
    assert_eq!(ends(&["<start_of_turn>", "<end_of_turn>"]), "</s><end_of_turn>");
    assert_eq!(ends(&["<|turn>", "<turn|>", "<|tool_response>"]), "</s><turn|><|tool_response>");
}

#[test]
fn a_tokeniser_that_is_unsound_is_refused_with_the_cause() {
    for (changes, cause) in [
        (json!({"model": "rwkv"}), "\"rwkv\" is not supported"),
        (json!({"model": "gpt2", "pre": "other"}), "splits text as \"other\""),
        (json!({"model": "gemma4", "merges": ["a"]}), "only one part"),
        (json!({"model": "gemma4", "merges": ["<0x00> <0x01>"]}), "not in the vocabulary"),
        (json!({"model": "bert", "seperator_token_id": 999}), "beyond the 259"),
        (json!({"model": "t5"}), "no token for unknown"),
        (
            json!({"model": "t5", "unknown_token_id": 0, "precompiled_charsmap": [4, 0, 0, 0, 9, 9, 9, 9, 0]}),
            "corrupt",
        ),
        (json!({"scores": [1]}), "no score"),
        (json!({"token_type": [1]}), "no type"),
    ] {
        let mut file = sentence_piece(&[], &[]);
        file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let error = Vocabulary::from_gguf(&Metadata::of(&file)).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
