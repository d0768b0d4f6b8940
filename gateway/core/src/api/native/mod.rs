//! Puts a request into the form that one kind of upstream takes, where that is not OpenAI's: fill-in-the-middle,
//! tokenising, reranking, Ollama's own routes and whisper.cpp's fields.

mod fim_template;
mod ollama;
mod transcode;
mod whisper;

pub use self::fim_template::FimTemplate;
pub use self::ollama::to_ollama;
pub use self::transcode::Transcoder;
use super::adapt::note_ignored;
use super::dialect::{Dialect, Fim, Tokenizer};
use super::endpoint::Route;
use super::error::{ApiError, Code};
use super::presets::Presets;
use super::request::{Field, Request};
use crate::wire::json::{Fields, quoted};

/// The upstream that a request is being put to.
#[derive(Clone, Copy)]
pub struct NativeTarget<'a> {
    pub dialect: &'a Dialect,
    pub model: &'a str,
    /// The model's `fim_template`.
    pub fim_template: Option<&'a FimTemplate>,
    pub presets: &'a Presets,
}

pub struct Native {
    pub request: Request,
    /// Set if the request goes to a route of the upstream's own, whose reply is not in OpenAI's form.
    pub native_route: Option<NativeRoute>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NativeRoute {
    Infill,
    Mistral,
    OllamaChat,
    OllamaGenerate,
}

impl NativeRoute {
    pub fn is_ollama(self) -> bool {
        matches!(self, NativeRoute::OllamaChat | NativeRoute::OllamaGenerate)
    }
}

/// Whether the upstream does not take the request as it is.
pub fn differs(request: &Request, dialect: &Dialect) -> bool {
    has_own_form(request, dialect) || !request.origin().engine_fields.is_empty()
}

fn has_own_form(request: &Request, dialect: &Dialect) -> bool {
    let is_for_ollama = dialect.has_ollama_routes && request.client_route().is_ollama();
    match request.route {
        Route::Chat => is_for_ollama,
        Route::Completions => {
            is_for_ollama || request.origin().is_fim || request.enables(Field::Suffix)
        }
        Route::Tokenize => true,
        Route::Rerank => dialect.reranks_texts && !request.has(Field::Texts),
        Route::Transcriptions | Route::Translations => dialect.has_whisper_fields,
        _ => false,
    }
}

pub fn request(request: &Request, target: NativeTarget<'_>) -> Result<Native, ApiError> {
    let NativeTarget { dialect, .. } = target;
    let mut fields = Fields::parse(&request.body)?;
    let mut native_route = None;
    let mut unread = Vec::new();
    match request.route {
        _ if !has_own_form(request, dialect) => {}
        Route::Chat => native_route = Some(NativeRoute::OllamaChat),
        Route::Completions => native_route = complete(&mut fields, target, request)?,
        Route::Tokenize => tokenize(&mut fields, dialect)?,
        Route::Rerank => fields.rename("documents", "texts"),
        route => unread = whisper::set_every_field(&mut fields, route, target.presets)?,
    }
    if matches!(native_route, Some(NativeRoute::Infill)) {
        let is_asked = |name: &&str| !matches!(fields.get(name).raw(), b"null" | b"false");
        unread.extend(["echo", "logprobs"].into_iter().filter(is_asked).map(String::from));
    }
    for name in &request.origin().engine_fields {
        let takes = |name| dialect.engine_fields.is_none_or(|names| names.contains(&name));
        match name.as_str() {
            "input_extra" if native_route != Some(NativeRoute::Infill) => unread.push(name.clone()),
            name if takes(name) => {}
            "repeat_penalty" if takes("repetition_penalty") => {
                fields.rename(name, "repetition_penalty")
            }
            _ => unread.push(name.clone()),
        }
    }
    for name in &unread {
        fields.take(name);
    }
    let mut request = request.edited(&fields)?;
    for name in &unread {
        note_ignored(&mut request.origin_mut().ignored, name);
    }
    Ok(Native { request, native_route })
}

/// Writes a completion that fills a gap, or that Ollama's client wants raw.
fn complete(
    fields: &mut Fields<'_>,
    NativeTarget { dialect, model, fim_template, .. }: NativeTarget<'_>,
    request: &Request,
) -> Result<Option<NativeRoute>, ApiError> {
    let origin = request.origin();
    // Ollama's `/v1/completions` puts a prompt with no suffix into the model's chat template.
    let of_raw_prompt = dialect.has_ollama_routes.then_some(NativeRoute::OllamaGenerate);
    if !origin.is_fim && !request.enables(Field::Suffix) {
        return Ok(of_raw_prompt);
    }
    let by_name = (dialect.fim == Fim::Template).then(|| FimTemplate::of_model(model)).flatten();
    let template = fim_template.or(by_name.as_ref());
    let text = |name| fields.get(name).as_str().map(|text| text.into_owned());
    let (Some(prefix), Some(suffix)) = (text("prompt"), text("suffix")) else {
        if template.is_none() && matches!(dialect.fim, Fim::Suffix | Fim::Template) {
            return Ok(None);
        }
        return Err(ApiError::in_field(
            Code::InvalidType,
            "prompt",
            "must be one string, and so must 'suffix'",
        ));
    };
    match (template, dialect.fim) {
        (Some(template), _) => {
            fields.set("prompt", quoted(&template.fill(&prefix, &suffix)));
            fields.take("suffix");
        }
        (None, Fim::Infill) if request.choices() > 1 => {
            let problem = format!("must be 1 to fill a gap on {}", dialect.name);
            return Err(ApiError::in_field(Code::UnsupportedParameter, "n", problem));
        }
        (None, Fim::Infill) => {
            let (prefix, line) = prefix
                .split_at_checked(prefix.len().saturating_sub(origin.infill_prompt_bytes))
                .unwrap_or((&prefix, ""));
            fields.set("input_prefix", quoted(prefix));
            fields.set("prompt", quoted(line));
            fields.rename("suffix", "input_suffix");
            fields.take("response_fields");
            return Ok(Some(NativeRoute::Infill));
        }
        (None, Fim::Mistral) => {
            fields.rename("seed", "random_seed");
            return Ok(Some(NativeRoute::Mistral));
        }
        (None, _) if suffix.is_empty() => drop(fields.take("suffix")),
        // A completion with a `suffix` is OpenAI's own form, and the engine may judge it itself.
        (None, _) if !origin.is_fim => return Ok(None),
        (None, Fim::Template) => {
            let problem = "needs the model's tokens for fill-in-the-middle. The operator may set its 'fim_template'";
            return Err(ApiError::in_field(Code::UnsupportedParameter, "suffix", problem));
        }
        (None, Fim::Suffix) => {}
    }
    Ok(of_raw_prompt)
}

/// The client's names tell whose default it expects: llama.cpp adds no special tokens unless asked, and the others do.
fn tokenize(fields: &mut Fields<'_>, dialect: &Dialect) -> Result<(), ApiError> {
    let (text, special) = match dialect.tokenizer {
        Tokenizer::Content => ("content", "add_special"),
        Tokenizer::Prompt => ("prompt", "add_special_tokens"),
        Tokenizer::Inputs => ("inputs", "add_special_tokens"),
        Tokenizer::Unknown | Tokenizer::None => return Ok(()),
    };
    let Some(given) =
        ["content", "prompt", "inputs"].into_iter().find(|name| !fields.get(name).is_null())
    else {
        return match (fields.get("messages").is_null(), dialect.tokenizer) {
            (false, Tokenizer::Prompt) => Ok(()),
            (false, _) => {
                let problem =
                    format!("cannot be tokenised by {}; give 'content' or 'prompt'", dialect.name);
                Err(ApiError::in_field(Code::UnsupportedParameter, "messages", problem))
            }
            (true, _) => {
                Err(ApiError::in_field(Code::MissingField, "content", "or 'prompt' is required"))
            }
        };
    };
    let asked = ["add_special", "add_special_tokens"].map(|name| fields.take(name));
    let default = if given == "content" { "false" } else { "true" };
    fields.set(
        special,
        asked.into_iter().flatten().next().map_or(default.into(), |json| json.into_owned()),
    );
    fields.rename(given, text);
    Ok(())
}
