//! Puts a request into the form that one kind of upstream takes, where that is not OpenAI's: fill-in-the-middle,
//! tokenising, reranking and whisper.cpp's translation.

mod fim_template;
mod transcode;

pub use self::fim_template::FimTemplate;
pub use self::transcode::Transcoder;
use super::adapt::note_ignored;
use super::dialect::{Dialect, Fim, Tokenizer};
use super::endpoint::Route;
use super::error::{ApiError, Code};
use super::request::{Field, Request};
use crate::wire::json::Fields;

/// The upstream that a request is being put to.
#[derive(Clone, Copy)]
pub struct NativeTarget<'a> {
    pub dialect: &'a Dialect,
    pub model: &'a str,
    /// The model's `fim_template`.
    pub fim_template: Option<&'a FimTemplate>,
}

pub struct Native {
    pub request: Request,
    /// Set if the request goes to the upstream's own route for fill-in-the-middle, whose reply is no completion.
    pub fim_route: Option<FimRoute>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FimRoute {
    Infill,
    Mistral,
}

/// Whether the upstream does not take the request as it is.
pub fn differs(request: &Request, dialect: &Dialect) -> bool {
    has_own_form(request, dialect) || (dialect.hosted && !request.origin().engine_fields.is_empty())
}

fn has_own_form(request: &Request, dialect: &Dialect) -> bool {
    match request.route {
        Route::Completions => request.origin().is_fim || request.enables(Field::Suffix),
        Route::Tokenize => true,
        Route::Rerank => dialect.reranks_texts && !request.has(Field::Texts),
        Route::Translations => dialect.translates_by_field,
        _ => false,
    }
}

pub fn request(request: &Request, target: NativeTarget<'_>) -> Result<Native, ApiError> {
    let NativeTarget { dialect, .. } = target;
    let origin = request.origin();
    let mut fields = Fields::parse(&request.body)?;
    let mut fim_route = None;
    match request.route {
        _ if !has_own_form(request, dialect) => {}
        Route::Completions => fim_route = fill_in_the_middle(&mut fields, target, origin.is_fim)?,
        Route::Tokenize => tokenize(&mut fields, dialect)?,
        Route::Rerank => fields.rename("documents", "texts"),
        _ => fields.set("translate", "true"),
    }
    let is_unread = |name: &&String| match (name.as_str(), fim_route) {
        ("input_extra", route) => route != Some(FimRoute::Infill),
        ("min_tokens", Some(FimRoute::Mistral)) => false,
        _ => dialect.hosted,
    };
    let unread: Vec<_> = origin.engine_fields.iter().filter(is_unread).collect();
    for name in &unread {
        fields.take(name);
    }
    let mut request = request.edited(&fields)?;
    for name in unread {
        note_ignored(&mut request.origin_mut().ignored, name);
    }
    Ok(Native { request, fim_route })
}

/// `is_required` is false for a completion with a `suffix`, which an engine with no known template may judge itself.
fn fill_in_the_middle(
    fields: &mut Fields<'_>,
    NativeTarget { dialect, model, fim_template }: NativeTarget<'_>,
    is_required: bool,
) -> Result<Option<FimRoute>, ApiError> {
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
            fields.set("prompt", crate::wire::json::quoted(&template.fill(&prefix, &suffix)));
            fields.take("suffix");
        }
        (None, Fim::Infill) => {
            fields.rename("prompt", "input_prefix");
            fields.rename("suffix", "input_suffix");
            fields.set("prompt", "\"\"");
            fields.take("response_fields");
            return Ok(Some(FimRoute::Infill));
        }
        (None, Fim::Mistral) => {
            fields.rename("seed", "random_seed");
            return Ok(Some(FimRoute::Mistral));
        }
        (None, _) if suffix.is_empty() => drop(fields.take("suffix")),
        (None, Fim::Template) if is_required => {
            let problem = "needs the model's tokens for fill-in-the-middle. The operator may set its 'fim_template'";
            return Err(ApiError::in_field(Code::UnsupportedParameter, "suffix", problem));
        }
        (None, Fim::Template | Fim::Suffix) => {}
    }
    Ok(None)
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
