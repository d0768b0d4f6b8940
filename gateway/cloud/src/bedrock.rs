//! Bedrock's host names and paths.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// The body's `anthropic_version` that stands for `anthropic-version: 2023-06-01`.
///
/// Anthropic's SDK 2 puts its own version, `2026-10-21`, in the body unchanged.
pub const ANTHROPIC_VERSION: &str = "bedrock-2023-05-31";

/// botocore leaves only RFC 3986's unreserved characters as they are.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

const SERVICES: [&str; 5] =
    ["bedrock", "bedrock-fips", "bedrock-runtime", "bedrock-runtime-fips", "bedrock-mantle"];

/// The region in a host name such as `bedrock-runtime.us-east-1.amazonaws.com`, `bedrock-mantle.us-east-1.api.aws` or
/// `vpce-0a1b.bedrock-runtime.us-east-1.vpce.amazonaws.com`.
///
/// The domain differs in each AWS partition and is not checked, so this does not prove that a host is Amazon's.
pub fn region(host: &str) -> Option<String> {
    let host = host.to_ascii_lowercase();
    let mut labels = host.split('.').zip(host.split('.').skip(1));
    labels
        .find(|(service, region)| SERVICES.contains(service) && is_region(region))
        .map(|(_, region)| region.into())
}

/// Whether the host is a `bedrock-mantle` endpoint, which serves OpenAI's and Anthropic's own routes and no `invoke`.
pub fn is_mantle(host: &str) -> bool {
    host.split('.').any(|label| label.eq_ignore_ascii_case("bedrock-mantle"))
}

/// The path that invokes a model, given its id or ARN. `None` if a server could read the name as another path.
pub fn invoke_path(model: &str, stream: bool) -> Option<String> {
    model_path(model, if stream { "invoke-with-response-stream" } else { "invoke" })
}

/// The path that counts a request's tokens. `None` as for [`invoke_path`].
pub fn count_tokens_path(model: &str) -> Option<String> {
    model_path(model, "count-tokens")
}

/// The service's name in a SigV4 credential scope.
pub(crate) fn signing_name(host: &str) -> &'static str {
    if is_mantle(host) { "bedrock-mantle" } else { "bedrock" }
}

fn model_path(model: &str, action: &str) -> Option<String> {
    // Dots are not encoded, and a proxy may decode an ARN's slashes before it resolves them.
    if model.split('/').any(|segment| matches!(segment, "" | "." | "..")) {
        return None;
    }
    Some(format!("/model/{}/{action}", utf8_percent_encode(model, ENCODED)))
}

/// Regions are two or more words and a number, as in `us-gov-west-1`.
fn is_region(label: &str) -> bool {
    let Some((words, number)) = label.rsplit_once('-') else { return false };
    let is_word =
        |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase());
    words.contains('-') && words.split('-').all(is_word) && number.parse::<u8>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_is_read_from_each_kind_of_host() {
        for (host, expected) in [
            ("bedrock-runtime.us-east-1.amazonaws.com", Some("us-east-1")),
            ("Bedrock-Runtime.EU-WEST-3.amazonaws.com.", Some("eu-west-3")),
            ("bedrock-runtime-fips.us-gov-west-1.amazonaws.com", Some("us-gov-west-1")),
            ("bedrock-runtime.eusc-de-east-1.amazonaws.eu", Some("eusc-de-east-1")),
            ("bedrock-mantle.ap-northeast-1.api.aws", Some("ap-northeast-1")),
            (
                "vpce-0a1b-c2d3-us-west-2a.bedrock-runtime.us-west-2.vpce.amazonaws.com",
                Some("us-west-2"),
            ),
            ("bedrock-runtime.amazonaws.com", None),
            ("bedrock.proxy-1.example", None),
            ("s3.us-east-1.amazonaws.com", None),
            ("", None),
        ] {
            assert_eq!(region(host).as_deref(), expected, "{host}");
        }
    }

    /// botocore wrote these paths, in `tests/data/make.py`.
    #[test]
    fn paths_equal_botocores() {
        let vectors: Vec<(String, bool, String)> =
            serde_json::from_str(include_str!("../tests/data/paths.json")).unwrap();
        for (model, stream, path) in vectors {
            assert_eq!(invoke_path(&model, stream), Some(path));
        }
        assert_eq!(count_tokens_path("m:0").unwrap(), "/model/m%3A0/count-tokens");
    }

    #[test]
    fn a_model_cannot_leave_its_segment() {
        for model in ["", ".", "..", "../guardrail", "a/../b", "a//b"] {
            assert_eq!(invoke_path(model, false), None, "{model}");
        }
    }
}
