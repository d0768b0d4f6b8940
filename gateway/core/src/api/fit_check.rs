//! A question to Ollama that shows whether it would cut a prompt, before it answers that prompt.
//!
//! For a conversation, it is asked to render the prompt without generating, with a short marked message put
//! first. Ollama drops the oldest messages until the rest fit, so the mark is there only if everything fits.
//! That holds for any template and any context. Its own route for embeddings can refuse to cut.

use bytes::Bytes;
use http::StatusCode;

use super::dialect::OLLAMA;
use super::endpoint::Route;
use super::fault::{Cause, Fault};
use super::request::{Field, Request};
use crate::wire::json::{JsonError, Scanner, Splices, quoted};

/// The marker's tokens count against the context, so it is short.
const MARK: &str = "~tacho~";

/// Room for the template's own text, and for a system prompt that the model brings.
const TEMPLATE_ALLOWANCE: u64 = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PromptFit {
    Fits,
    Truncated,
    #[default]
    Unknown,
}

pub struct FitCheck {
    route: Route,
    pub body: Vec<Bytes>,
}

impl FitCheck {
    /// Whether a request might not fit. No tokeniser makes more than one token of a byte.
    pub fn is_needed(request: &Request, context: u64) -> bool {
        let most_tokens = if request.route == Route::Embeddings {
            // Each input has the context to itself.
            let input = request.value(Field::Input);
            input.items().map(|text| text.raw().len()).max().unwrap_or(input.raw().len()) as u64
        } else {
            request.estimated_input_tokens.max(request.body.len() as u64)
        };
        most_tokens + TEMPLATE_ALLOWANCE > context
    }

    /// The check for a chat, a completion or embeddings.
    pub fn of(request: &Request, model: &str) -> Option<FitCheck> {
        let field =
            |field| request.found(field).map(|found| request.body.slice(found.value.clone()));
        let mut body = vec![Bytes::from(format!(r#"{{"model":{}"#, quoted(model)))];
        let marked = format!(r#"{{"role":"user","content":"{MARK}"}}"#);
        match request.route {
            Route::Embeddings => {
                body.extend([r#","truncate":false,"input":"#.into(), field(Field::Input)?])
            }
            Route::Completions => {
                let prompt = field(Field::Prompt).filter(|prompt| prompt.starts_with(b"\""))?;
                let start = format!(r#","messages":[{marked},{{"role":"user","content":"#);
                body.extend([start.into(), prompt, "}]".into()]);
            }
            Route::Chat => {
                let messages = field(Field::Messages)?;
                let mut splices = Splices::default();
                let first = first_droppable_message(&messages).ok()??;
                splices.replace(first..first, format!("{marked},"));
                body.push(r#","messages":"#.into());
                body.extend(splices.apply(&messages));
                // These fields change what the template renders.
                for name in [Field::Tools, Field::ReasoningEffort, Field::Reasoning] {
                    if let Some(value) = field(name) {
                        body.extend([format!(r#","{}":"#, <&str>::from(name)).into(), value]);
                    }
                }
            }
            _ => return None,
        }
        // A release that does not know the option would answer, so the cap keeps that cheap.
        let end = if request.route == Route::Embeddings {
            "}"
        } else {
            r#","_debug_render_only":true,"max_tokens":1}"#
        };
        body.push(end.into());
        Some(FitCheck { route: request.route, body })
    }

    pub fn is_embedding(&self) -> bool {
        self.route == Route::Embeddings
    }

    /// `reply` may be only the start of a long one.
    pub fn verdict(&self, status: StatusCode, reply: &[u8]) -> PromptFit {
        let has = |text: &str| memchr::memmem::find(reply, text.as_bytes()).is_some();
        match status {
            StatusCode::OK if self.is_embedding() && has("\"embeddings\"") => PromptFit::Fits,
            StatusCode::OK if has("\"rendered_template\"") && has(MARK) => PromptFit::Fits,
            StatusCode::OK if has("\"rendered_template\"") => PromptFit::Truncated,
            StatusCode::BAD_REQUEST
                if Fault::read(reply, status, &OLLAMA).cause == Cause::Overflow =>
            {
                PromptFit::Truncated
            }
            _ => PromptFit::Unknown,
        }
    }
}

/// Where the first message begins that is not a system message, or else the last. Ollama keeps the others.
fn first_droppable_message(messages: &[u8]) -> Result<Option<usize>, JsonError> {
    let mut start = None;
    let mut is_found = false;
    let mut scanner = Scanner::for_reply(messages);
    scanner.if_array(|scanner| {
        let message = scanner.value()?;
        if !is_found {
            start = Some(scanner.position() - message.raw().len());
            is_found = message.get("role").inner() != b"system";
        }
        Ok::<_, JsonError>(())
    })?;
    Ok(start)
}
