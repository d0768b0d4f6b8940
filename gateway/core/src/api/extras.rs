//! What a provider can be asked for that Tacho cannot price, or cannot keep apart between tenants.

use super::endpoint::{Protocol, Route};
use super::error::{ApiError, Code};
use super::request::{Field, Request};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, strum::Display, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Extra {
    Store,
    HostedTools,
    Background,
    ServiceTier,
    OtherModels,
}

/// An extra, and the field that asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestedExtra(pub Extra, pub Field);

impl Request {
    pub fn extras(&self) -> impl Iterator<Item = RequestedExtra> {
        let on = |field| self.enables(field);
        let conversation = match self.route {
            Route::ImageEdits => Field::Images,
            Route::Responses | Route::Compact | Route::Moderations => Field::Input,
            _ => Field::Messages,
        };
        let is_responses = self.route.protocol() == Protocol::Responses;
        let has_stored_cache =
            self.value(Field::ExtraBody).get("google").get("cached_content").is_truthy();
        let all = [
            (Extra::Store, Field::Store, on(Field::Store) && !self.origin().is_kept),
            (Extra::Store, Field::Conversation, on(Field::Conversation)),
            (Extra::Store, Field::PreviousResponseId, on(Field::PreviousResponseId)),
            (Extra::Store, Field::Prompt, is_responses && on(Field::Prompt)),
            (Extra::Store, conversation, self.has_reference),
            (Extra::Store, Field::Thread, on(Field::Thread)),
            (Extra::Store, Field::ExtraBody, has_stored_cache),
            (Extra::OtherModels, Field::Fallbacks, on(Field::Fallbacks)),
            (Extra::OtherModels, Field::Models, on(Field::Models)),
            (Extra::OtherModels, Field::Preset, on(Field::Preset)),
            (Extra::HostedTools, Field::Plugins, on(Field::Plugins)),
            (Extra::HostedTools, Field::SearchParameters, self.has(Field::SearchParameters)),
            (Extra::HostedTools, Field::DataSources, on(Field::DataSources)),
            (Extra::HostedTools, Field::EnableSearch, on(Field::EnableSearch)),
            (Extra::HostedTools, Field::CompoundCustom, on(Field::CompoundCustom)),
            (Extra::HostedTools, Field::McpServers, on(Field::McpServers)),
            (Extra::HostedTools, Field::Container, on(Field::Container)),
            (Extra::ServiceTier, Field::Speed, self.is_fast),
            (Extra::ServiceTier, Field::InferenceGeo, on(Field::InferenceGeo)),
            (Extra::HostedTools, Field::Tools, self.tools.has_hosted),
            (Extra::HostedTools, conversation, self.inline_tools.has_hosted),
            // An empty object is enough to turn the search on.
            (Extra::HostedTools, Field::WebSearchOptions, self.has(Field::WebSearchOptions)),
            (Extra::Background, Field::Background, on(Field::Background)),
            (Extra::ServiceTier, Field::ServiceTier, self.has_premium_tier),
        ];
        all.into_iter()
            .filter(|&(_, _, is_asked)| is_asked)
            .map(|(extra, field, _)| RequestedExtra(extra, field))
    }
}

impl Extra {
    pub(super) fn described(self) -> &'static str {
        match self {
            Extra::Store => "state on the provider's account, which all tenants share",
            Extra::HostedTools => {
                "a tool that the provider runs, which the model's price does not cover"
            }
            Extra::Background => "work that goes on after the reply, which cannot be metered",
            Extra::ServiceTier => "a tier or a region that the model's price has no rates for",
            Extra::OtherModels => "other models, which may be closed to this key",
        }
    }
}

impl RequestedExtra {
    /// Whether it is a hosted tool that is only offered, which a translation leaves out.
    pub fn is_a_declared_tool(self) -> bool {
        matches!(
            self,
            RequestedExtra(Extra::HostedTools, Field::Tools | Field::Input | Field::Messages)
        )
    }

    pub fn refusal(self) -> ApiError {
        let RequestedExtra(extra, field) = self;
        let what = extra.described();
        let problem =
            format!("asks for {what}. The operator may add \"{extra}\" to the upstream's 'allow'");
        ApiError::in_field(Code::UnsupportedParameter, field.into(), problem)
    }
}
