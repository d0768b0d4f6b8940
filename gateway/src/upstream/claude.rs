//! Claude's Messages on a cloud, which has it at a path of its own and takes some of its headers in the body.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::ACCEPT;
use http::{HeaderMap, HeaderName, Uri};
use serde_json::json;
use tacho_cloud::{bedrock, vertex};
use tacho_core::api::dialect::ClaudeHost;
use tacho_core::api::endpoint::{Protocol, Route};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::headers::ANTHROPIC_VERSION;
use tacho_core::wire::json::{Fields, quoted};

use super::{Call, Upstream};
use crate::response::JSON;

const ANTHROPIC_BETA: HeaderName = HeaderName::from_static("anthropic-beta");

/// Bedrock counts a whole request, which needs a cap above any budget for thinking.
const CAP_OF_A_COUNT: u64 = 1_025;

impl Upstream {
    /// Edits a call of Messages for the cloud, and returns its target. `None` if the call is made as it is.
    pub(super) fn put_to_hosted_claude(
        &self,
        call: &mut Call,
        headers: &mut HeaderMap,
    ) -> Result<Option<Uri>, ApiError> {
        let endpoint = &self.config.endpoint;
        let host = self.config.dialect.and_then(|dialect| dialect.claude);
        let Some(host) = host.filter(|_| call.route.protocol() == Protocol::Messages) else {
            return Ok(None);
        };
        let native = format!("/anthropic{}", call.route.path());
        match host {
            ClaudeHost::Azure => return Ok(endpoint.target_replacing("/openai", &native)),
            ClaudeHost::Bedrock if bedrock::is_mantle(endpoint.host()) => {
                let markers = ["/anthropic", "/openai", "/v1"];
                return Ok(markers
                    .into_iter()
                    .find_map(|marker| endpoint.target_replacing(marker, &native)));
            }
            ClaudeHost::Bedrock | ClaudeHost::Vertex => {}
        }
        let body = call.body.concat();
        let mut fields = Fields::parse(&body)?;
        let model = fields.get("model").as_str().unwrap_or_default().into_owned();
        let is_count = call.route == Route::CountTokens;
        let is_stream = fields.get("stream").is_truthy();
        let (marker, path, version) = match (host, is_count) {
            (ClaudeHost::Vertex, true) => {
                ("/endpoints/", Some(vertex::COUNT_TOKENS_PATH.into()), vertex::ANTHROPIC_VERSION)
            }
            (ClaudeHost::Vertex, false) => {
                ("/endpoints/", vertex::messages_path(&model, is_stream), vertex::ANTHROPIC_VERSION)
            }
            (_, true) => {
                ("/openai", bedrock::count_tokens_path(&model), bedrock::ANTHROPIC_VERSION)
            }
            (_, false) => {
                ("/openai", bedrock::invoke_path(&model, is_stream), bedrock::ANTHROPIC_VERSION)
            }
        };
        let path = path.ok_or_else(|| {
            ApiError::in_field(Code::ModelNotFound, "model", "is not the name of a model")
        })?;
        let Some(target) = endpoint.target_replacing(marker, &path) else { return Ok(None) };

        // The clouds have names of their own for the first version, and take a later one as it is.
        let asked = headers.remove(ANTHROPIC_VERSION).filter(|asked| asked != "2023-06-01");
        fields.set(
            "anthropic_version",
            quoted(asked.as_ref().and_then(|asked| asked.to_str().ok()).unwrap_or(version)),
        );
        if host == ClaudeHost::Bedrock || !is_count {
            fields.take("model");
        }
        let body = if host == ClaudeHost::Bedrock {
            for_bedrock(fields, headers, is_count)
        } else {
            fields.to_vec()
        };
        call.body = vec![body.into()];
        Ok(Some(target))
    }
}

fn for_bedrock(mut fields: Fields<'_>, headers: &mut HeaderMap, is_count: bool) -> Vec<u8> {
    fields.take("stream");
    let lists = headers.get_all(ANTHROPIC_BETA).iter().filter_map(|list| list.to_str().ok());
    let betas: Vec<_> = lists
        .flat_map(|list| list.split(','))
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .collect();
    if !betas.is_empty() {
        fields.set("anthropic_beta", json!(betas).to_string());
    }
    headers.remove(ANTHROPIC_BETA);
    headers.insert(ACCEPT, JSON);
    if !is_count {
        return fields.to_vec();
    }
    let thinking = fields
        .get("thinking")
        .get("budget_tokens")
        .as_i64()
        .and_then(|tokens| u64::try_from(tokens).ok());
    fields.set("max_tokens", (CAP_OF_A_COUNT + thinking.unwrap_or(0)).to_string());
    json!({"input": {"invokeModel": {"body": BASE64_STANDARD.encode(fields.to_vec())}}})
        .to_string()
        .into()
}
