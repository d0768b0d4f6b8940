//! The paths of Claude on Vertex. Each follows `/v1/projects/{project}/locations/{location}`.

/// The body's `anthropic_version` that stands for `anthropic-version: 2023-06-01`.
///
/// Anthropic's SDK 2 puts its own version, `2026-10-21`, in the body unchanged.
pub const ANTHROPIC_VERSION: &str = "vertex-2023-10-16";

/// Counts a request's tokens. The model stays in the body.
pub const COUNT_TOKENS_PATH: &str = "/publishers/anthropic/models/count-tokens:rawPredict";

/// The path of a Messages request. `None` if the name cannot be a model's id.
///
/// Other characters are refused and not encoded, since the id becomes part of a resource name once it is decoded.
pub fn messages_path(model: &str, stream: bool) -> Option<String> {
    let is_id = model.starts_with(|first: char| first.is_ascii_alphanumeric())
        && model.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._@".contains(&byte))
        && model != "count-tokens";
    let method = if stream { "streamRawPredict" } else { "rawPredict" };
    is_id.then(|| format!("/publishers/anthropic/models/{model}:{method}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_names_the_model_and_the_method() {
        let path = |stream| messages_path("claude-sonnet-4-5@20250929", stream).unwrap();
        assert_eq!(
            path(false),
            "/publishers/anthropic/models/claude-sonnet-4-5@20250929:rawPredict"
        );
        assert_eq!(
            path(true),
            "/publishers/anthropic/models/claude-sonnet-4-5@20250929:streamRawPredict"
        );
    }

    #[test]
    fn a_model_cannot_leave_its_segment() {
        for model in [
            "",
            "..",
            "a/b",
            "a%2Fb",
            "a\\b",
            "a:predict",
            "a?b",
            "a#b",
            "a;b",
            "a b",
            "é",
            "count-tokens",
        ] {
            assert_eq!(messages_path(model, false), None, "{model}");
        }
    }
}
