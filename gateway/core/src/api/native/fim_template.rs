//! How a model's prompt holds the text before and after a gap, for an engine that takes only a prompt.

use std::str::FromStr;

const PREFIX: &str = "{prefix}";
const SUFFIX: &str = "{suffix}";

const PIPED: &str = "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>";

/// The words that a model's name has, in lower case, and the template that its makers give.
const BY_NAME: [(&[&str], &str); 5] = [
    (&["qwen", "coder"], PIPED),
    (&["codegemma"], PIPED),
    (&["starcoder"], "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>"),
    (&["deepseek", "coder"], "<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>"),
    (&["codellama"], "<PRE> {prefix} <SUF>{suffix} <MID>"),
];

/// It has `{prefix}` and `{suffix}` once each.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct FimTemplate(String);

impl FimTemplate {
    pub fn of_model(name: &str) -> Option<FimTemplate> {
        let name = name.to_ascii_lowercase();
        let (_, template) =
            BY_NAME.iter().find(|(words, _)| words.iter().all(|word| name.contains(word)))?;
        template.parse().ok()
    }

    /// A client's text may itself have `{suffix}` in it, which stays text.
    pub fn fill(&self, prefix: &str, suffix: &str) -> String {
        let around_prefix = self.0.split(PREFIX).map(|piece| piece.replace(SUFFIX, suffix));
        around_prefix.collect::<Vec<_>>().join(prefix)
    }
}

impl FromStr for FimTemplate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<FimTemplate, Self::Err> {
        let has_both = [PREFIX, SUFFIX].iter().all(|place| text.matches(place).count() == 1);
        has_both
            .then(|| FimTemplate(text.into()))
            .ok_or("expected a text with {prefix} and {suffix} in it, once each")
    }
}

impl TryFrom<String> for FimTemplate {
    type Error = &'static str;

    fn try_from(text: String) -> Result<FimTemplate, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_names_a_placeholder_is_not_filled_in() {
        let template = FimTemplate::of_model("Qwen/Qwen2.5-Coder-7B").unwrap();
        assert_eq!(
            template.fill("f\"{suffix}", "{prefix}\""),
            "<|fim_prefix|>f\"{suffix}<|fim_suffix|>{prefix}\"<|fim_middle|>"
        );
        assert_eq!(FimTemplate::of_model("Qwen3-8B"), None);
        assert!("{prefix}".parse::<FimTemplate>().is_err());
    }
}
