//! The providers in LiteLLM's model names that Tacho can call, and where they are.

pub(super) struct Provider {
    /// What comes before the slash in a model's name.
    pub prefix: &'static str,
    /// Tacho's `kind`.
    pub kind: &'static str,
    /// The URL that applies if no `api_base` is given.
    pub url: Option<&'static str>,
    /// What LiteLLM adds to an `api_base`, unless that ends with it.
    pub path: &'static str,
    /// What the variables `…_API_KEY` and `…_API_BASE` start with, which LiteLLM reads unless it is told otherwise.
    pub variables: &'static str,
    pub is_hosted: bool,
}

const fn hosted(
    prefix: &'static str,
    kind: &'static str,
    url: &'static str,
    variables: &'static str,
) -> Provider {
    Provider { prefix, kind, url: Some(url), path: "", variables, is_hosted: true }
}

const fn own(
    prefix: &'static str,
    kind: &'static str,
    url: Option<&'static str>,
    variables: &'static str,
) -> Provider {
    Provider { prefix, kind, url, path: "", variables, is_hosted: false }
}

const OLLAMA: Provider =
    Provider { path: "/v1", ..own("ollama", "ollama", Some("http://localhost:11434"), "OLLAMA") };

#[rustfmt::skip]
static PROVIDERS: [Provider; 22] = [
    hosted("openai", "openai", "https://api.openai.com/v1", "OPENAI"),
    hosted("text-completion-openai", "openai", "https://api.openai.com/v1", "OPENAI"),
    Provider { url: None, path: "/openai/v1", ..hosted("azure", "azure", "", "AZURE") },
    Provider { path: "/v1", ..hosted("anthropic", "anthropic", "https://api.anthropic.com", "ANTHROPIC") },
    Provider { path: "/openai", ..hosted("gemini", "gemini", "https://generativelanguage.googleapis.com/v1beta", "GEMINI") },
    // Their addresses follow from a region, which `clouds` reads.
    Provider { url: None, path: "/openai/v1", ..hosted("bedrock", "bedrock", "", "AWS_BEDROCK") },
    Provider { url: None, ..hosted("vertex_ai", "vertex", "", "VERTEXAI") },
    hosted("openrouter", "openrouter", "https://openrouter.ai/api/v1", "OPENROUTER"),
    hosted("mistral", "mistral", "https://api.mistral.ai/v1", "MISTRAL"),
    hosted("groq", "groq", "https://api.groq.com/openai/v1", "GROQ"),
    hosted("deepseek", "deepseek", "https://api.deepseek.com/v1", "DEEPSEEK"),
    hosted("xai", "compatible", "https://api.x.ai/v1", "XAI"),
    hosted("together_ai", "compatible", "https://api.together.xyz/v1", "TOGETHERAI"),
    hosted("cerebras", "compatible", "https://api.cerebras.ai/v1", "CEREBRAS"),
    hosted("deepinfra", "compatible", "https://api.deepinfra.com/v1/openai", "DEEPINFRA"),
    own("hosted_vllm", "auto", None, "HOSTED_VLLM"),
    OLLAMA,
    Provider { prefix: "ollama_chat", ..OLLAMA },
    own("llamafile", "auto", Some("http://127.0.0.1:8080/v1"), "LLAMAFILE"),
    own("lm_studio", "auto", None, "LM_STUDIO"),
    own("openai_like", "auto", None, "OPENAI_LIKE"),
    own("custom_openai", "auto", None, "OPENAI"),
];

impl Provider {
    pub fn named(prefix: &str) -> Option<&'static Provider> {
        PROVIDERS.iter().find(|provider| provider.prefix == prefix)
    }

    /// The provider of a model that is written without one.
    pub fn prefix_for(model: &str) -> Option<&'static str> {
        let is_reasoning_model = matches!(model.as_bytes(), [b'o', b'0'..=b'9', ..]);
        // OpenAI's open weights are served by others, and are not in its price list.
        if model.starts_with("gpt-oss") {
            None
        } else if is_reasoning_model
            || ["gpt-", "chatgpt-", "text-embedding-", "ft:"]
                .iter()
                .any(|start| model.starts_with(start))
        {
            Some("openai")
        } else {
            model.starts_with("claude-").then_some("anthropic")
        }
    }
}
