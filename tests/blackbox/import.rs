//! `tacho import litellm`, for the configuration. The interop suite imports a database.

use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

const CONFIG: &str = r#"
include: [more.yaml]
model_list:
  - model_name: chat
    litellm_params: &local
      model: hosted_vllm/org/smol
      api_base: os.environ/VLLM_URL
      api_key: none
      input_cost_per_token: 1.1e-7
      output_cost_per_token: 0.0000044
      weight: 3
      temperature: 0.2
    model_info: {max_input_tokens: 8192, max_output_tokens: 512}
  - model_name: chat
    litellm_params:
      <<: *local
      weight: 1
  - model_name: gpt
    litellm_params: {model: gpt-4o, api_key: sk-secret-marker, rpm: 60}
  - model_name: titan
    litellm_params: {model: sagemaker/titan-text-express-v1, aws_secret_access_key: secret-marker}
router_settings:
  num_retries: 4
  model_group_alias: {default: chat}
  redis_password: secret-marker
litellm_settings:
  fallbacks: [{gpt: [chat, titan]}]
  success_callback: [langfuse]
general_settings:
  master_key: sk-master-secret-marker
  database_url: postgresql://user:secret-marker@db/litellm
"#;

const MORE: &str = r#"
credential_list:
  - credential_name: azure-eu
    credential_values: {api_base: "https://eu.openai.azure.com/", api_key: os.environ/AZURE_EU_KEY}
model_list:
  - model_name: 4.1
    litellm_params: {model: azure/my-deployment, litellm_credential_name: azure-eu, api_version: "2024-10-21"}
    model_info: {base_model: azure/gpt-4.1}
  - model_name: "anthropic/*"
    litellm_params: {model: "anthropic/*"}
"#;

fn import(folder: &TempDir, config: impl AsRef<[u8]>, flags: &[&str]) -> Command {
    std::fs::write(folder.path().join("config.yaml"), config).unwrap();
    std::fs::write(folder.path().join("more.yaml"), MORE).unwrap();
    let mut command = command();
    command
        .current_dir(folder.path())
        .args(["import", "litellm", "--config", "config.yaml"])
        .args(flags);
    for name in ["OPENAI", "ANTHROPIC", "HOSTED_VLLM"] {
        for end in ["API_BASE", "BASE_URL", "API_KEY"] {
            command.env_remove(format!("{name}_{end}"));
        }
    }
    command.env("VLLM_URL", "http://gpu.internal:8000/v1").env_remove("LITELLM_MASTER_KEY");
    command
}

fn read(folder: &TempDir, name: &str) -> String {
    std::fs::read_to_string(folder.path().join(name)).unwrap()
}

#[test]
fn a_configuration_is_carried_over_with_no_secret_and_the_rest_is_listed() {
    let folder = tempfile::tempdir().unwrap();
    let printed = output_of(import(&folder, CONFIG, &[]));
    let written = read(&folder, "tacho.toml");
    let target = |weight| json!({"name": "hosted-vllm", "upstream_model": "org/smol", "weight": weight, "price": {"input": 0.11, "output": 4.4}});
    assert_has(
        &toml::from_str(&written).unwrap(),
        json!({
            "routing": {"retries": 4},
            "upstreams": [
                {"name": "hosted-vllm", "url": "http://gpu.internal:8000/v1"},
                {"kind": "openai", "url": "https://api.openai.com/v1", "api_key_env": "TACHO_OPENAI_KEY"},
                {"kind": "azure", "url": "https://eu.openai.azure.com/openai/v1", "api_key_env": "AZURE_EU_KEY"},
                {"kind": "anthropic", "url": "https://api.anthropic.com/v1", "api_key_env": "ANTHROPIC_API_KEY"},
            ],
            "models": [
                {"name": "chat", "upstreams": [with(target(3), json!({"context_window": 8192})), target(1)], "policy": "weighted", "max_output_tokens": 512, "defaults": {"temperature": 0.2}},
                {"name": "gpt", "fallbacks": ["chat"]},
                {"name": "4.1", "upstreams": [{"upstream_model": "my-deployment", "catalog_model": "azure/gpt-4.1"}]},
                {"name": "anthropic/*", "upstreams": [{"upstream_model": "*"}]},
                {"name": "default", "upstreams": [target(3), target(1)]},
            ],
        }),
    );
    for line in [
        "Set TACHO_OPENAI_KEY",
        "Of the model gpt: rpm",
        "Tacho does not call the provider sagemaker",
        "The fallback titan of the model gpt",
        "router_settings: redis_password",
        "litellm_settings: success_callback",
        "since --database was not given",
    ] {
        assert!(printed.contains(line), "{line}: {printed}");
    }
    assert!(
        ![printed, written.clone(), read(&folder, "tenants.toml")]
            .concat()
            .contains("secret-marker")
    );

    assert!(error_of(import(&folder, CONFIG, &[])).contains("--force"));
    output_of(import(&folder, ["\u{feff}", &CONFIG.replace('\n', "\r\n")].concat(), &["--force"]));
    assert_eq!(read(&folder, "tacho.toml"), written);
}

#[test]
fn the_files_serve_an_app_that_used_the_master_key() {
    let (folder, upstream) = (tempfile::tempdir().unwrap(), Upstream::start());
    let config = format!(
        "model_list:\n- model_name: chat\n  litellm_params: {{model: openai/smol, api_base: '{}/v1'}}\ngeneral_settings: {{master_key: sk-1234}}",
        upstream.url()
    );
    output_of(import(&folder, config, &[]));
    let tacho = Tacho::with_config(&read(&folder, "tacho.toml"));
    let mut apply = tacho.cli(&["apply"]);
    apply.arg(folder.path().join("tenants.toml"));
    output_of(apply);
    assert_eq!(tacho.client.bearer("sk-1234").post(CHAT, request(true)).status, 200);
    assert_has(&tacho.nth_receipt(1), json!({"tenant": "litellm", "cost": "0.00"}));
    assert_eq!(upstream.last_post().json()["model"], "smol");
}

#[test]
fn addresses_and_prices_are_those_that_litellm_would_use() {
    let folder = tempfile::tempdir().unwrap();
    let config = "model_list:
- {model_name: a, litellm_params: {model: openai/responses/gpt-5, input_cost_per_token: os.environ/PRICE}}
- {model_name: b, litellm_params: {model: openai/gpt-oss-120b, api_base: 'http://gpu.internal/v1', api_key: none}}
- {model_name: c, litellm_params: {model: azure/o_series/mine, api_base: 'https://eu.openai.azure.com/openai'}}
- {model_name: d, litellm_params: {model: openai/sora}, model_info: {mode: video_generation}}";
    let mut command = import(&folder, config, &[]);
    command.envs([
        ("OPENAI_BASE_URL", "http://proxy.internal/v1"),
        ("OPENAI_API_KEY", "secret-marker"),
        ("PRICE", "2e-6"),
    ]);
    let printed = output_of(command);
    let target = |model, price| json!({"upstreams": [{"upstream_model": model, "price": price}]});
    assert_has(
        &toml::from_str(&read(&folder, "tacho.toml")).unwrap(),
        json!({
            "upstreams": [{"url": "http://proxy.internal/v1", "api_key_env": "OPENAI_API_KEY"}, {}, {"url": "https://eu.openai.azure.com/openai/v1"}],
            "models": [target("gpt-5", json!({"input": 2.0})), target("gpt-oss-120b", json!({"input": 0})), {"upstreams": [{"upstream_model": "mine"}]}],
        }),
    );
    for line in [
        "openai: http://proxy.internal/v1",
        "no rate for output",
        "Give the model c a catalog_model",
        "its mode, video_generation",
    ] {
        assert!(printed.contains(line), "{line}: {printed}");
    }
}

#[test]
fn clouds_sound_and_request_defaults_are_carried_over() {
    let folder = tempfile::tempdir().unwrap();
    let config = "model_list:
- {model_name: a, litellm_params: {model: 'bedrock/converse/eu.anthropic.claude-x-v1:0', aws_region_name: eu-west-1, aws_secret_access_key: secret-marker}}
- {model_name: b, litellm_params: {model: vertex_ai/gemini-x, vertex_project: p, vertex_location: global}}
- {model_name: c, litellm_params: {model: hosted_vllm/whisper, api_base: 'http://gpu.internal/v1', input_cost_per_second: 0.0001}, model_info: {mode: audio_transcription}}
- {model_name: d, litellm_params: {model: hosted_vllm/qwen, api_base: 'http://gpu.internal/v1', extra_body: {top_k: 20, n: 2}, additional_drop_params: [user]}}";
    let printed = output_of(import(&folder, config, &[]));
    let written = read(&folder, "tacho.toml");
    assert_has(
        &toml::from_str(&written).unwrap(),
        json!({
            "upstreams": [
                {"kind": "bedrock", "url": "https://bedrock-runtime.eu-west-1.amazonaws.com/openai/v1", "auth": "aws", "region": "eu-west-1"},
                {"kind": "vertex", "url": "https://aiplatform.googleapis.com/v1/projects/p/locations/global", "auth": "google"},
                {},
            ],
            "models": [
                {"upstreams": [{"upstream_model": "eu.anthropic.claude-x-v1:0"}]},
                {"upstreams": [{"upstream_model": "google/gemini-x"}]},
                {"upstreams": [{"price": {"second": 0.0001}}], "capabilities": ["transcription"]},
                {"defaults": {"top_k": 20}, "drop": ["user"]},
            ],
        }),
    );
    for line in [
        "standard credentials of aws",
        "Of the model a: aws_secret_access_key",
        "Of the model d: extra_body",
    ] {
        assert!(printed.contains(line), "{line}: {printed}");
    }
    assert!(![printed, written].concat().contains("secret-marker"));
}

#[test]
fn a_file_that_is_not_litellm_s_is_refused_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    for (config, cause) in [
        ("model_list:\n  - a: [secret-marker\n b: }", "config.yaml, line "),
        ("services: {}", "is it LiteLLM's configuration?"),
        ("", "is it LiteLLM's configuration?"),
        ("include: [config.yaml]", "includes itself"),
        ("include: [absent.yaml]", "cannot read absent.yaml"),
    ] {
        let error = error_of(import(&folder, config, &[]));
        assert!(error.contains(cause) && !error.contains("secret-marker"), "{error}");
    }
    let error =
        error_of(import(&folder, CONFIG, &["--database", "mysql://user:secret-marker@db/x"]));
    assert!(
        error.contains("--database: expected postgres://") && !error.contains("secret-marker"),
        "{error}"
    );
    assert!(!folder.path().join("tacho.toml").exists());
}
