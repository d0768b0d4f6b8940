//! What `tacho serve` prints once it is serving: all that is needed to make a first request.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tacho_core::api::capability::Capability;
use tacho_core::wire::json::quoted;
use tacho_store::AdminTokens;

use super::location;
use crate::upstream::{Model, ModelRegistry, Upstream};

const MODELS_SHOWN: usize = 8;

pub(super) struct Banner<'a> {
    pub proxy: String,
    pub admin: String,
    pub data_dir: &'a Path,
    pub token_file: Option<PathBuf>,
    pub first_key: Option<String>,
    pub registry: &'a ModelRegistry,
}

impl fmt::Display for Banner<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let base_url = format!("{}/v1", self.proxy);
        let admin_url = &self.admin;
        let token = self
            .token_file
            .as_ref()
            .map_or(AdminTokens::VARIABLE.into(), |file| file.display().to_string());
        let models = self.registry.models();

        writeln!(out, "Tacho {} is serving.\n", env!("CARGO_PKG_VERSION"))?;
        writeln!(out, "  Base URL   {base_url}")?;
        if let Some(key) = &self.first_key {
            writeln!(out, "  API key    {key}\n             (shown only this once)")?;
        }
        writeln!(out, "  Admin API  {admin_url} (token in {token})")?;
        writeln!(out, "  Dashboard  {admin_url}/")?;
        writeln!(out, "  Data       {}", self.data_dir.display())?;
        for upstream in &self.registry.upstreams {
            writeln!(out, "  Upstream   {}", describe(upstream))?;
        }
        if !models.is_empty() {
            let names: Vec<&str> =
                models.iter().take(MODELS_SHOWN).map(|model| &*model.config.name).collect();
            let more = models.len() - names.len();
            let more = if more > 0 { format!(" and {more} more") } else { String::new() };
            writeln!(out, "  Models     {}{more}", names.join(", "))?;
        }

        if self.first_key.is_none() {
            let is_usual = location::data_dir(None).is_ok_and(|usual| usual == self.data_dir);
            let folder = format!(" --data-dir {}", shell_quoted(&self.data_dir.to_string_lossy()));
            writeln!(
                out,
                "\nTo make a key:\n\n  tacho keys create{}",
                if is_usual { "" } else { &folder }
            )?;
        }
        if self.registry.upstreams.is_empty() {
            return writeln!(
                out,
                "\nThere is no engine behind it. Start it with --model, --upstream or --config."
            );
        }
        let (path, body) = first_request(&models);
        writeln!(out, "\nTo try it:\n\n  curl -i {base_url}{path} \\")?;
        writeln!(
            out,
            "    -H \"Authorization: Bearer {}\" \\",
            self.first_key.as_deref().unwrap_or("$KEY")
        )?;
        writeln!(out, "    -d {}", shell_quoted(&body))
    }
}

/// The path and the body of a request that one of the models serves: a chat, if any of them can.
fn first_request(models: &[Arc<Model>]) -> (&'static str, String) {
    let chat = r#""messages":[{"role":"user","content":"Hello"}],"max_tokens":64"#;
    let examples = [
        (Capability::Chat, "/chat/completions", chat),
        (Capability::Embeddings, "/embeddings", r#""input":"Hello""#),
        (Capability::Rerank, "/rerank", r#""query":"Hello","documents":["Goodbye","Hi"]"#),
    ];
    let served = examples.into_iter().find_map(|(capability, path, fields)| {
        let can =
            |model: &&Arc<Model>| model.capabilities().is_none_or(|all| all.contains(&capability));
        Some((&*models.iter().find(can)?.config.name, path, fields))
    });
    let any_name = models.first().map_or("MODEL", |model| &model.config.name);
    let (name, path, fields) = served.unwrap_or((any_name, "/chat/completions", chat));
    (path, format!(r#"{{"model":{},{fields}}}"#, quoted(name)))
}

fn describe(upstream: &Upstream) -> String {
    if let Some(model) = upstream.describe_model() {
        return format!("built in: {model}");
    }
    let endpoint = &upstream.config.endpoint;
    let kind = upstream.known_dialect().map_or("kind not known yet", |dialect| dialect.name);
    match upstream.last_discovered().and_then(|discover| discover.problem.clone()) {
        Some(problem) => {
            format!("{endpoint} ({kind})\n             {problem} It will be asked again.")
        }
        None => format!("{endpoint} ({kind})"),
    }
}

/// An upstream chooses its models' names, and this is meant to be pasted into a shell.
fn shell_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
