//! Where a deployment on Bedrock or Vertex is, by LiteLLM's settings and variables.

use serde_json::Value;

use super::source::{LiteLlmConfig, take};

/// What LiteLLM puts before a model's id to choose one of Bedrock's routes.
const BEDROCK_STYLES: [&str; 2] = ["converse/", "invoke/"];

pub(super) struct CloudDeployment {
    pub url: String,
    pub region: Option<String>,
    pub auth: &'static str,
    /// The model as the cloud's OpenAI-shaped routes and Messages name it.
    pub model: String,
}

/// `None` for any other `kind`. The error says why the deployment cannot be carried over.
pub(super) fn deployment(
    kind: &str,
    model: &str,
    parameters: &mut Value,
    source: &LiteLlmConfig,
) -> Result<Option<CloudDeployment>, String> {
    let mut setting = |key: &str, variables: &[&str]| {
        let given = take(parameters, key).map(|value| source.resolve(&value)).transpose();
        let given = given.map_err(|variable| format!("the variable {variable} is not set here"))?;
        Ok::<_, String>(given.or_else(|| variables.iter().find_map(|name| source.variable(name))))
    };
    Ok(Some(match kind {
        "bedrock" => {
            let region = setting("aws_region_name", &["AWS_REGION_NAME", "AWS_REGION"])?
                .ok_or("it has no `aws_region_name`")?;
            let url = setting("aws_bedrock_runtime_endpoint", &["AWS_BEDROCK_RUNTIME_ENDPOINT"])?;
            CloudDeployment {
                url: url
                    .unwrap_or_else(|| format!("https://bedrock-runtime.{region}.amazonaws.com")),
                region: Some(region),
                auth: "aws",
                model: BEDROCK_STYLES
                    .iter()
                    .fold(model, |model, style| model.strip_prefix(style).unwrap_or(model))
                    .into(),
            }
        }
        "vertex" => {
            let project = setting("vertex_project", &["VERTEXAI_PROJECT"])?
                .ok_or("it has no `vertex_project`")?;
            let location =
                setting("vertex_location", &["VERTEXAI_LOCATION"])?.unwrap_or("us-central1".into());
            let host = match location.as_str() {
                "global" => "aiplatform.googleapis.com".into(),
                "us" | "eu" => format!("aiplatform.{location}.rep.googleapis.com"),
                _ => format!("{location}-aiplatform.googleapis.com"),
            };
            CloudDeployment {
                url: format!("https://{host}/v1/projects/{project}/locations/{location}"),
                region: None,
                auth: "google",
                model: if model.starts_with("gemini") {
                    format!("google/{model}")
                } else {
                    model.into()
                },
            }
        }
        _ => return Ok(None),
    }))
}
