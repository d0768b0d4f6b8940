//! The ways of splitting text into words that GGUF files name, and do not describe.

use serde_json::{Value, json};

pub(super) struct PreTokenizer {
    /// Values of `tokenizer.ggml.pre`.
    names: &'static [&'static str],
    /// Each splits what the one before has left, and is given in parts that are joined.
    patterns: &'static [&'static [&'static str]],
    /// Whether the family's own tokeniser composes accents first, where the file does not say.
    is_nfc: bool,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub ignores_merges: bool,
    /// Whether a prompt starts with the start token, where the file does not say.
    pub adds_start: bool,
}

const GPT_2: &[&str] =
    &[r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"];

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const OR_WORD: &str = r"|[^\r\n\p{L}\p{N}]?\p{L}+";
const OR_DIGIT: &str = r"|\p{N}";
const OR_THREE_DIGITS: &str = r"|\p{N}{1,3}";
const OR_SIGNS: &str = r"| ?[^\s\p{L}\p{N}]+[\r\n]*";
const OR_SIGNS_AND_SLASHES: &str = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*";
const OR_SPACES: &str = r"|\s*[\r\n]+|\s+(?!\S)|\s+";
const LOWER_CASE_WORD: &str =
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+";
const UPPER_CASE_WORD: &str =
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*";

const GPT_4: &[&str] = &[CONTRACTION, OR_WORD, OR_THREE_DIGITS, OR_SIGNS, OR_SPACES];
const QWEN_2: &[&str] = &[CONTRACTION, OR_WORD, OR_DIGIT, OR_SIGNS, OR_SPACES];
/// Qwen2's, with combining marks counted as letters.
const QWEN_3_5: &[&str] = &[
    CONTRACTION,
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    OR_DIGIT,
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    OR_SPACES,
];
const GPT_4O: &[&str] = &[
    LOWER_CASE_WORD,
    CONTRACTION,
    "?|",
    UPPER_CASE_WORD,
    CONTRACTION,
    "?",
    OR_THREE_DIGITS,
    OR_SIGNS_AND_SLASHES,
    OR_SPACES,
];
const TEKKEN: &[&str] =
    &[LOWER_CASE_WORD, "|", UPPER_CASE_WORD, OR_DIGIT, OR_SIGNS_AND_SLASHES, OR_SPACES];
const MINICPM_5: &[&str] = &[CONTRACTION, OR_WORD, r"|\p{N}+", OR_SIGNS, OR_SPACES];

const PLAIN: PreTokenizer = PreTokenizer {
    names: &[],
    patterns: &[],
    is_nfc: false,
    ignores_merges: false,
    adds_start: false,
};

const ALL: [PreTokenizer; 11] = [
    PreTokenizer {
        names: &["gpt-2", "phi-2", "roberta-bpe", "jina-v2-code", "jina-v2-de", "jina-v2-es"],
        patterns: &[GPT_2],
        ..PLAIN
    },
    PreTokenizer {
        names: &["mpt", "olmo", "modern-bert"],
        patterns: &[GPT_2],
        is_nfc: true,
        ..PLAIN
    },
    PreTokenizer {
        names: &["smollm", "starcoder", "refact", "command-r"],
        patterns: &[&[r"\p{N}"], GPT_2],
        ..PLAIN
    },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"],
        patterns: &[GPT_4],
        ignores_merges: true,
        adds_start: true,
        ..PLAIN
    },
    PreTokenizer { names: &["smaug-bpe"], patterns: &[GPT_4], ignores_merges: true, ..PLAIN },
    PreTokenizer { names: &["dbrx"], patterns: &[GPT_4], ..PLAIN },
    PreTokenizer {
        names: &["qwen2", "deepseek-r1-qwen"],
        patterns: &[QWEN_2],
        is_nfc: true,
        ..PLAIN
    },
    PreTokenizer { names: &["qwen35"], patterns: &[QWEN_3_5], is_nfc: true, ..PLAIN },
    PreTokenizer { names: &["gpt-4o"], patterns: &[GPT_4O], ..PLAIN },
    PreTokenizer {
        names: &["tekken", "pixtral"],
        patterns: &[TEKKEN],
        ignores_merges: true,
        adds_start: true,
        ..PLAIN
    },
    PreTokenizer {
        names: &["minicpm5"],
        patterns: &[&[r"\p{N}{1,3}"], MINICPM_5],
        ignores_merges: true,
        ..PLAIN
    },
];

impl PreTokenizer {
    pub fn named(name: &str) -> Result<&'static PreTokenizer, String> {
        ALL.iter().find(|row| row.names.contains(&name)).ok_or_else(|| {
            let known =
                ALL.iter().flat_map(|row| row.names).copied().collect::<Vec<_>>().join(", ");
            format!("it splits text as {name:?}, which is not supported; these are: {known}")
        })
    }

    /// The `normalizer` and `pre_tokenizer` that `tokenizer.json` would have.
    pub fn steps(&self, is_nfc: Option<bool>) -> Value {
        let splits = self.patterns.iter().map(|parts| {
            json!({"type": "Split", "pattern": {"Regex": parts.concat()}, "behavior": "Isolated", "invert": false})
        });
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        json!({
            "normalizer": is_nfc.unwrap_or(self.is_nfc).then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits.chain([bytes]).collect::<Value>()},
        })
    }
}
