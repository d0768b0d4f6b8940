//! One pass over a request body: checks it and notes what the gateway needs to know.

mod field;
mod members;
mod opaque;
mod typed;

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use strum::EnumCount;

pub use self::field::Field;
use super::conversation::MessageBoundaries;
use super::endpoint::{BodyKind, Protocol, Route};
use super::error::{ApiError, Code};
use super::estimate::{PromptSize, TokenEstimate};
use super::extras::{Extra, RequestedExtra};
use super::origin::Origin;
use super::outline::{self, Outline};
use super::prompt::Attachments;
use super::tools::ToolKinds;
use crate::wire::json::{Fields, FieldsError, JsonError, Scanner, Value};

/// The most choices that one request may ask for, over all its prompts.
pub const MAX_CHOICES: u32 = 1024;

/// An edited body has passed `limits.json_depth` already. This is the highest such limit, with what edits add.
pub(super) const MAX_EDITED_DEPTH: u32 = 520;

/// A request body and what was found in it.
#[derive(Clone)]
pub struct Request {
    pub route: Route,
    pub body: Bytes,
    pub model: String,
    pub stream: bool,
    pub user: Option<String>,
    pub choices_per_prompt: u32,
    pub prompts: u32,
    pub estimated_input_tokens: u64,
    pub message_boundaries: MessageBoundaries,
    pub outline: Outline,
    /// `None` for a request that came as it is.
    origin: Option<Arc<Origin>>,
    /// The length of the text to be spoken.
    characters: u64,
    pub(super) stream_options: StreamOptions,
    /// The kinds of tool in `tools`.
    pub(super) tools: ToolKinds,
    /// The kinds of tool that are declared within the conversation.
    pub(super) inline_tools: ToolKinds,
    pub(super) has_premium_tier: bool,
    pub(super) is_fast: bool,
    /// Whether the conversation refers to an item or a file that the provider has stored.
    pub(super) has_reference: bool,
    /// Where the last member of the body ends, and so where another can be added.
    pub(super) members_end: usize,
    /// Each field that caps the output, with its value.
    pub(super) caps: Vec<(Field, i64)>,
    attachments: Attachments,
    /// The size of the members that may become the prompt.
    prompt_bytes: u64,
    best_of: u32,
    query: TokenEstimate,
    pub(super) documents: u64,
    n_cmpl: Option<i64>,
    found: [Option<Found>; Field::COUNT],
}

#[derive(Clone)]
pub(super) struct Found {
    pub member: Range<usize>,
    pub value: Range<usize>,
    is_truthy: bool,
    is_null: bool,
}

#[derive(Clone, Default)]
pub(super) struct StreamOptions {
    pub include_usage: bool,
    pub continuous_usage_stats: bool,
    /// The members that the gateway does not read, each followed by a comma.
    pub others: Vec<u8>,
}

impl From<JsonError> for ApiError {
    fn from(error: JsonError) -> Self {
        match error {
            JsonError::Syntax { .. } => ApiError::new(
                Code::InvalidJson,
                format!("The request body is not valid JSON: {error}."),
            ),
            JsonError::TooDeep { .. } => ApiError::new(
                Code::JsonTooDeep,
                format!("The request body is {error}, beyond the gateway's JSON depth limit."),
            ),
        }
    }
}

impl From<FieldsError> for ApiError {
    fn from(error: FieldsError) -> Self {
        match error {
            FieldsError::Json(error) => error.into(),
            FieldsError::TooMany => {
                ApiError::new(Code::InvalidValue, format!("In the request body, {error}."))
            }
        }
    }
}

pub(super) fn require_utf8(body: &[u8]) -> Result<(), JsonError> {
    simdutf8::compat::from_utf8(body)
        .map(drop)
        .map_err(|error| JsonError::Syntax { at: error.valid_up_to(), expected: "UTF-8" })
}

impl Request {
    pub fn inspect(route: Route, body: Bytes, max_depth: u32) -> Result<Request, ApiError> {
        require_utf8(&body)?;
        let mut request = Request {
            route,
            body: Bytes::new(),
            model: String::new(),
            stream: false,
            user: None,
            choices_per_prompt: 1,
            prompts: 1,
            estimated_input_tokens: 0,
            message_boundaries: MessageBoundaries::default(),
            outline: Outline::default(),
            origin: None,
            characters: 0,
            stream_options: StreamOptions::default(),
            tools: ToolKinds::default(),
            inline_tools: ToolKinds::default(),
            has_premium_tier: false,
            is_fast: false,
            has_reference: false,
            members_end: 0,
            caps: Vec::new(),
            attachments: Attachments::default(),
            prompt_bytes: 0,
            best_of: 1,
            query: TokenEstimate::NONE,
            documents: 0,
            n_cmpl: None,
            found: [const { None }; Field::COUNT],
        };
        let mut prompt = TokenEstimate::NONE;
        let mut scanner = Scanner::strict(&body, max_depth);
        scanner.object(|scanner, member| {
            let start = scanner.position();
            let name = std::str::from_utf8(&member.name).unwrap_or_default();
            let mut weight = TokenEstimate::NONE;
            let value = scanner.capture(|scanner| {
                request.read_member(scanner, name, member.start).map(|read| weight = read)
            })?;
            request.outline.note_member(name, value);
            prompt += weight;
            if weight > TokenEstimate::NONE {
                request.prompt_bytes += (scanner.position() - start) as u64;
            }
            request.members_end = scanner.position();
            Ok::<_, ApiError>(())
        })?;
        scanner.finish()?;
        request.check_whole()?;

        request.estimated_input_tokens = prompt
            .tokens()
            .saturating_add(request.query.tokens().saturating_mul(request.query_repeats()));
        if let (BodyKind::Prompt, Some(prompt)) =
            (route.endpoint().body, request.found(Field::Prompt))
        {
            request.outline.messages = outline::Messages::of_plain(&body[prompt.value.clone()]);
        }
        request.body = body;
        Ok(request)
    }

    pub fn origin(&self) -> &Origin {
        static NONE: LazyLock<Origin> = LazyLock::new(Origin::default);
        self.origin.as_deref().unwrap_or_else(|| &NONE)
    }

    pub fn origin_mut(&mut self) -> &mut Origin {
        Arc::make_mut(self.origin.get_or_insert_default())
    }

    /// The route that the client called.
    pub fn client_route(&self) -> Route {
        self.origin().client_route.unwrap_or(self.route)
    }

    /// The same request with these members in its body.
    pub fn edited(&self, fields: &Fields<'_>) -> Result<Request, ApiError> {
        let edited = Request::inspect(self.route, fields.to_vec().into(), MAX_EDITED_DEPTH)?;
        Ok(Request { origin: self.origin.clone(), ..edited })
    }

    pub fn has_attachments(&self) -> bool {
        self.attachments.count > 0
    }

    /// Whether it refers to an earlier response, or to an item of one.
    pub fn continues_a_response(&self) -> bool {
        self.route.protocol() == Protocol::Responses
            && (self.has_reference || self.enables(Field::PreviousResponseId))
    }

    /// Responses are stored unless the request says otherwise.
    pub fn asks_to_be_stored(&self) -> bool {
        self.route == Route::Responses && (self.enables(Field::Store) || !self.has(Field::Store))
    }

    /// Its `input`, as it is written.
    pub fn input(&self) -> Bytes {
        self.found(Field::Input)
            .map(|found| self.body.slice(found.value.clone()))
            .unwrap_or_default()
    }

    pub fn prompt_size(&self) -> PromptSize {
        let Attachments { count, images, bytes } = self.attachments;
        let query_bytes = self.found(Field::Query).map_or(0, |query| query.value.len() as u64);
        let adds_input = |asked: RequestedExtra| match asked.0 {
            Extra::HostedTools => !asked.is_a_declared_tool(),
            Extra::Store => asked.1 != Field::Store,
            _ => false,
        };
        PromptSize {
            estimated_tokens: self.estimated_input_tokens,
            text_bytes: self.prompt_bytes.saturating_sub(bytes)
                + query_bytes * self.query_repeats(),
            images,
            contexts: self.route.generates().then(|| u64::from(self.prompts) * self.max_turns()),
            is_open_ended: count > images || self.extras().any(adds_input),
            declares_hosted_tools: self.tools.has_hosted || self.inline_tools.has_hosted,
        }
    }

    /// A reranker reads the query again with each document.
    fn query_repeats(&self) -> u64 {
        if self.route.endpoint().body == BodyKind::Documents {
            self.documents.saturating_sub(1)
        } else {
            0
        }
    }

    pub fn choices(&self) -> u32 {
        self.prompts.saturating_mul(self.choices_per_prompt)
    }

    /// How many sequences the engine generates, whether or not it returns them all.
    pub fn generations(&self) -> u64 {
        if self.route.has_opaque_reply() {
            return 1;
        }
        u64::from(self.route.generates())
            * u64::from(self.prompts)
            * u64::from(self.choices_per_prompt.max(self.best_of))
    }

    /// About how much of an engine's context its prompts take on average. Zero where that is not known.
    pub fn mean_context(&self) -> u64 {
        u64::from(self.route.generates()) * self.estimated_input_tokens
            / u64::from(self.prompts.max(1))
    }

    /// The highest cap given, since engines differ on which they obey. A negative one means no cap.
    pub fn cap(&self) -> Option<u64> {
        self.caps.iter().filter_map(|&(_, cap)| u64::try_from(cap).ok()).max().map(|cap| cap.max(1))
    }

    /// The cap to hold for a request that names none. Thinking that it has a budget for must leave room to answer.
    pub fn cap_or(&self, default: u64) -> u64 {
        let thinking = || {
            self.value(Field::Thinking)
                .get("budget_tokens")
                .as_i64()
                .and_then(|tokens| u32::try_from(tokens).ok())
        };
        self.cap().unwrap_or_else(|| default + thinking().map_or(0, u64::from))
    }

    pub(super) fn found(&self, field: Field) -> Option<&Found> {
        self.found[field as usize].as_ref()
    }

    /// The reasoning effort that it asks for, in any protocol. It is `none` for reasoning that is turned off,
    /// and empty for reasoning that is turned on with no effort named.
    pub fn reasoning_effort(&self) -> Option<&[u8]> {
        if self.has(Field::ReasoningEffort) {
            Some(self.value(Field::ReasoningEffort).inner())
        } else if self.enables(Field::Reasoning) {
            Some(self.value(Field::Reasoning).get("effort").inner())
        } else if self.value(Field::Thinking).get("type").inner() == b"disabled" {
            Some(b"none")
        } else {
            let effort = self.value(Field::OutputConfig).get("effort");
            (effort.is_truthy() || self.enables(Field::Thinking)).then(|| effort.inner())
        }
    }

    /// Messages takes a cap of 0 for a request to fill the prompt cache and generate nothing.
    pub(super) fn only_warms_the_cache(&self) -> bool {
        self.route == Route::Messages && self.caps == [(Field::MaxTokens, 0)]
    }

    /// Whether `tool_choice` names one tool, after which a reply finishes as `stop`.
    pub fn forces_one_tool(&self) -> bool {
        !self.value(Field::ToolChoice).get("function").is_null()
    }

    /// The value of a field. It is scanned again, so this is for small ones. A field that is not there reads as null.
    pub(super) fn value(&self, field: Field) -> Value<'_> {
        let read = |found: &Found| {
            Scanner::strict(&self.body[found.value.clone()], MAX_EDITED_DEPTH).value().ok()
        };
        self.found(field).and_then(read).unwrap_or(Value::NULL)
    }

    /// Whether the field is there and is not null, false, zero or empty.
    pub(super) fn enables(&self, field: Field) -> bool {
        self.found(field).is_some_and(|found| found.is_truthy)
    }

    /// Whether the field is there and is not null.
    pub(super) fn has(&self, field: Field) -> bool {
        self.found(field).is_some_and(|found| !found.is_null)
    }
}

#[cfg(test)]
mod tests;
