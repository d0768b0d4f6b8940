//! What a provider can be asked for that Tacho cannot price, or cannot keep apart between tenants.

use super::api_error::{ApiError, Code};
use super::request::{Field, Request};
use super::route::Route;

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
}

/// An extra, and the field that asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Asked(pub Extra, pub Field);

impl Request {
    pub fn extras(&self) -> impl Iterator<Item = Asked> {
        let on = |field| self.enables(field);
        let all = [
            (Extra::Store, Field::Store, on(Field::Store)),
            (Extra::Store, Field::Conversation, on(Field::Conversation)),
            (Extra::Store, Field::PreviousResponseId, on(Field::PreviousResponseId)),
            (Extra::Store, Field::Prompt, self.route == Route::Responses && on(Field::Prompt)),
            (Extra::Store, Field::Input, self.has_reference),
            (Extra::HostedTools, Field::McpServers, on(Field::McpServers)),
            (Extra::HostedTools, Field::Container, on(Field::Container)),
            (Extra::ServiceTier, Field::Speed, self.is_fast),
            (Extra::ServiceTier, Field::InferenceGeo, on(Field::InferenceGeo)),
            (Extra::HostedTools, Field::Tools, self.has_hosted_tools),
            // An empty object is enough to turn the search on.
            (Extra::HostedTools, Field::WebSearchOptions, self.has(Field::WebSearchOptions)),
            (Extra::Background, Field::Background, on(Field::Background)),
            (Extra::ServiceTier, Field::ServiceTier, self.has_dearer_tier),
        ];
        all.into_iter().filter(|it| it.2).map(|(extra, field, _)| Asked(extra, field))
    }
}

impl Extra {
    pub(super) fn described(self) -> &'static str {
        match self {
            Extra::Store => "state on the provider's account, which all tenants share",
            Extra::HostedTools => "a tool that the provider runs, which has no price here",
            Extra::Background => "work that goes on after the reply, which cannot be metered",
            Extra::ServiceTier => "a tier that may cost more than the model's price",
        }
    }
}

impl Asked {
    pub fn refusal(self) -> ApiError {
        let Asked(extra, field) = self;
        let what = extra.described();
        let problem =
            format!("asks for {what}. The operator may add \"{extra}\" to the upstream's 'allow'");
        ApiError::in_field(Code::UnsupportedParameter, field.into(), problem)
    }
}
