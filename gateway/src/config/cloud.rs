//! What an upstream on Bedrock or Vertex needs of its URL.

use tacho_cloud::bedrock;
use tacho_core::api::dialect::{BEDROCK, ClaudeHost, Dialect, VERTEX};

use super::BaseUrl;

const AWS_DOMAINS: [&str; 3] = [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"];

/// The cloud that has this host name, if one does. Their names hold a region, so they are no fixed list.
pub(super) fn dialect_of_host(host: &str) -> Option<&'static Dialect> {
    let host = host.to_ascii_lowercase();
    let first_label = host.split('.').next().unwrap_or_default();
    if AWS_DOMAINS.iter().any(|domain| host.ends_with(domain)) && bedrock::region(&host).is_some() {
        Some(&BEDROCK)
    } else {
        let is_vertex = first_label == "aiplatform" || first_label.ends_with("-aiplatform");
        (is_vertex && host.ends_with(".googleapis.com")).then_some(&VERTEX)
    }
}

/// The URL of the cloud's OpenAI-shaped routes, for one that names only the host, or the project and the location.
pub(super) fn complete_url(url: BaseUrl, dialect: Option<&Dialect>) -> BaseUrl {
    let path = url.base_path();
    let names_a_location = path.rsplit('/').nth(1) == Some("locations");
    match dialect.and_then(|dialect| dialect.claude) {
        Some(ClaudeHost::Bedrock) if path == "/v1" && !bedrock::is_mantle(url.host()) => {
            url.at("/openai/v1")
        }
        Some(ClaudeHost::Vertex) if names_a_location => {
            url.at(&format!("{path}/endpoints/openapi"))
        }
        _ => url,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clouds_url_is_recognised_and_completed() {
        let completed = |url: &str| {
            let url: BaseUrl = url.parse().unwrap();
            let dialect = dialect_of_host(url.host());
            (dialect.map(|dialect| dialect.name), complete_url(url, dialect).base_path().to_owned())
        };
        for (url, kind, path) in [
            ("https://bedrock-runtime.eu-west-1.amazonaws.com", Some("bedrock"), "/openai/v1"),
            ("https://bedrock-mantle.us-east-1.api.aws/v1", Some("bedrock"), "/v1"),
            ("https://bedrock-runtime.eu-west-1.example.com", None, "/v1"),
            (
                "https://us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5/",
                Some("vertex"),
                "/v1/projects/p/locations/us-east5/endpoints/openapi",
            ),
            (
                "https://aiplatform.googleapis.com/v1/projects/p/locations/global/endpoints/7",
                Some("vertex"),
                "/v1/projects/p/locations/global/endpoints/7",
            ),
        ] {
            assert_eq!(completed(url), (kind, path.to_owned()), "{url}");
        }
    }
}
