//! Whose entries in the catalogue an upstream is priced by.

use std::sync::Arc;

use super::Entry;
use crate::pricing::RateCard;

/// The catalogue's names for hosted APIs that have no dialect of their own. The others are named as their dialects are.
const BY_HOST: [(&str, &str); 17] = [
    ("ai-gateway.vercel.sh", "vercel_ai_gateway"),
    ("api.cerebras.ai", "cerebras"),
    ("api.cohere.ai", "cohere"),
    ("api.cohere.com", "cohere"),
    ("api.deepinfra.com", "deepinfra"),
    ("api.fireworks.ai", "fireworks_ai"),
    ("api.minimax.io", "minimax"),
    ("api.moonshot.ai", "moonshot"),
    ("api.novita.ai", "novita"),
    ("api.perplexity.ai", "perplexity"),
    ("api.sambanova.ai", "sambanova"),
    ("api.together.ai", "together_ai"),
    ("api.together.xyz", "together_ai"),
    ("api.voyageai.com", "voyage"),
    ("api.x.ai", "xai"),
    ("api.z.ai", "zai"),
    ("dashscope-intl.aliyuncs.com", "dashscope"),
];

/// A provider's own name first, then the other values that its entries have for `litellm_provider`.
const OTHER_NAMES: [(&str, &str); 3] = [
    ("bedrock", "bedrock_converse"),
    ("cohere", "cohere_chat"),
    ("openai", "text-completion-openai"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provider {
    /// As the catalogue's `litellm_provider` has it.
    pub name: String,
    /// The region that the upstream's host always serves in, which may have a surcharge.
    region: Option<String>,
}

impl Provider {
    pub fn new(name: &str, host: &str) -> Provider {
        let region = host.strip_suffix(".api.openai.com").map(str::to_owned);
        let name = name.trim().to_lowercase();
        Provider { name: if name == "vertex" { "vertex_ai".into() } else { name }, region }
    }

    pub fn name_at(host: &str) -> Option<&'static str> {
        BY_HOST
            .into_iter()
            .find(|(known, _)| host.eq_ignore_ascii_case(known))
            .map(|(_, name)| name)
    }

    /// The entry's card at this provider's endpoint.
    pub fn card_of(&self, entry: &Entry) -> Option<Arc<RateCard>> {
        let card = entry.card.clone()?;
        Some(match &self.region {
            Some(region) => Arc::new(Arc::unwrap_or_clone(card).in_region(region)),
            None => card,
        })
    }

    /// Vertex's entries are under names such as `vertex_ai-language-models`.
    pub(super) fn is(&self, owner: &str) -> bool {
        let rest = owner.strip_prefix(&self.name);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
            || OTHER_NAMES.contains(&(&self.name, owner))
    }
}
