//! Reads each top-level member of a request body, and checks the whole.

use strum::VariantArray;

use super::typed::{choice_count, flag, given_twice, integer, reject_case_variant, require, text};
use super::{Field, Found, MAX_CHOICES, Request};
use crate::api::conversation::MessageBoundaries;
use crate::api::endpoint::{BodyKind, Protocol, Route};
use crate::api::error::{ApiError, Code};
use crate::api::estimate::TokenEstimate;
use crate::api::extras::Extra;
use crate::api::prompt::{
    digest_system, estimate_messages, estimate_parts, estimate_prompts, estimate_tokens,
};
use crate::wire::json::{Kind, Scanner};

/// Settings that are read again for each attempt, on the thread that serves streams. No real one is near this size.
const MAX_SETTING_BYTES: usize = 1 << 20;
const SETTINGS: [Field; 15] = [
    Field::CacheSalt,
    Field::ExtraBody,
    Field::Fallbacks,
    Field::Include,
    Field::InferenceGeo,
    Field::Models,
    Field::OutputConfig,
    Field::PromptCacheOptions,
    Field::Reasoning,
    Field::ReasoningEffort,
    Field::ServiceTier,
    Field::Speed,
    Field::Thinking,
    Field::ToolChoice,
    Field::WebSearchOptions,
];

impl Request {
    /// Reads the top-level member that begins at `start`, and returns what it adds to the prompt.
    pub(super) fn read_member(
        &mut self,
        scanner: &mut Scanner<'_>,
        name: &str,
        start: usize,
    ) -> Result<TokenEstimate, ApiError> {
        let is_read = |field: &Field| field.is_read_in(self.route);
        let Some(field) = name.parse::<Field>().ok().filter(is_read) else {
            reject_case_variant(
                name,
                Field::VARIANTS.iter().copied().filter(is_read).map(Into::into),
            )?;
            if matches!(name, "system" | "instructions") {
                return self.read_system(scanner);
            }
            // Engines build prompts from more fields than OpenAI has, so any text may be prompt.
            let (value, weight) = estimate_tokens(scanner)?;
            let is_text = matches!(value.kind(), Kind::String | Kind::Array | Kind::Object);
            return Ok(if is_text { weight } else { TokenEstimate::NONE });
        };
        if self.found(field).is_some() {
            return Err(given_twice(field.into()));
        }
        let mut weight = TokenEstimate::NONE;
        let value = scanner.capture(|scanner| {
            weight = self.read_field(field, scanner)?;
            Ok::<_, ApiError>(())
        })?;
        if value.raw().len() > MAX_SETTING_BYTES && SETTINGS.contains(&field) {
            return Err(ApiError::in_field(
                Code::InvalidValue,
                field.into(),
                "is larger than 1 MiB",
            ));
        }
        let end = scanner.position();
        self.found[field as usize] = Some(Found {
            member: start..end,
            value: end - value.raw().len()..end,
            is_truthy: value.is_truthy(),
            is_null: value.is_null(),
        });
        Ok(weight)
    }

    fn read_field(
        &mut self,
        field: Field,
        scanner: &mut Scanner<'_>,
    ) -> Result<TokenEstimate, ApiError> {
        let name: &'static str = field.into();
        match field {
            Field::Messages => {
                require(scanner, name, &[Kind::Array])?;
                return self.read_messages(scanner);
            }
            Field::Input if self.route.protocol() == Protocol::Responses => {
                require(scanner, name, &[Kind::String, Kind::Array])?;
                return self.read_messages(scanner);
            }
            Field::Input if self.route == Route::Speech => {
                let input = text(scanner, name)?.unwrap_or_default();
                self.characters = input.chars().count() as u64;
                return Ok(TokenEstimate::of_text(input.as_bytes()));
            }
            Field::Input if self.route == Route::Moderations => return self.read_parts(scanner),
            Field::Images | Field::Mask => return self.read_parts(scanner),
            Field::StreamFormat => self.stream |= text(scanner, name)?.as_deref() == Some("sse"),
            Field::Prompt | Field::Input => {
                require(scanner, name, &[Kind::String, Kind::Array, Kind::Object])?;
                let start = scanner.position();
                let prompts = estimate_prompts(scanner)?;
                if self.route.endpoint().body == BodyKind::Prompt && field == Field::Prompt {
                    // Without its closing quote or bracket, which a longer one would not have there.
                    self.message_boundaries =
                        MessageBoundaries::of_plain(start..scanner.position() - 1);
                    self.prompts = prompts.count.try_into().unwrap_or(u32::MAX);
                }
                return Ok(prompts.weight);
            }
            Field::Query => {
                self.query = estimate_tokens(scanner)?.1;
                return Ok(self.query);
            }
            Field::Documents | Field::Texts => {
                let documents = estimate_prompts(scanner)?;
                self.documents += documents.count;
                return Ok(documents.weight);
            }
            Field::Tools => return self.read_tools(scanner),
            Field::StreamOptions => self.read_stream_options(scanner)?,
            Field::Model => self.model = text(scanner, name)?.unwrap_or_default(),
            Field::User => self.user = text(scanner, name)?,
            Field::Stream => self.stream |= flag(scanner, name)? && self.route.can_stream(),
            Field::TimingsPerToken => drop(flag(scanner, name)?),
            Field::N => self.choices_per_prompt = choice_count(scanner, name)?,
            Field::NCmpl => self.n_cmpl = integer(scanner, name)?,
            Field::BestOf => self.best_of = choice_count(scanner, name)?,
            Field::MaxTokens
            | Field::MaxCompletionTokens
            | Field::NPredict
            | Field::MaxOutputTokens => {
                self.caps.extend(integer(scanner, name)?.map(|cap| (field, cap)))
            }
            Field::ServiceTier => {
                let is_plain =
                    |tier: String| matches!(&*tier, "auto" | "default" | "flex" | "standard_only");
                self.has_premium_tier = !text(scanner, name)?.is_none_or(is_plain);
            }
            Field::Speed => {
                self.is_fast = text(scanner, name)?.is_some_and(|speed| speed != "standard")
            }
            Field::Metadata => {
                self.user = scanner.value()?.get("user_id").as_str().map(|id| stable_user_id(&id))
            }
            _ if field.may_be_prompt() => return Ok(estimate_tokens(scanner)?.1),
            _ => scanner.skip()?,
        }
        Ok(TokenEstimate::NONE)
    }

    fn read_messages(&mut self, scanner: &mut Scanner<'_>) -> Result<TokenEstimate, ApiError> {
        let messages = estimate_messages(scanner)?;
        self.message_boundaries = messages.message_boundaries;
        self.outline.messages = messages.outline;
        self.attachments = messages.attachments;
        self.has_reference |= messages.has_stored_file
            || (messages.has_item_reference && self.route.protocol() == Protocol::Responses);
        self.inline_tools.merge(messages.tools);
        Ok(messages.weight)
    }

    fn read_system(&mut self, scanner: &mut Scanner<'_>) -> Result<TokenEstimate, ApiError> {
        let escapes_before = scanner.unicode_escapes();
        let system = scanner
            .capture(|scanner| digest_system(scanner).map(|part| self.outline.system = part))?;
        let weight =
            TokenEstimate::of_json(system.raw(), scanner.unicode_escapes() - escapes_before);
        Ok(if system.is_null() { TokenEstimate::NONE } else { weight })
    }

    fn read_parts(&mut self, scanner: &mut Scanner<'_>) -> Result<TokenEstimate, ApiError> {
        let parts = estimate_parts(scanner)?;
        self.attachments.count += parts.attachments.count;
        self.attachments.images += parts.attachments.images;
        self.attachments.bytes += parts.attachments.bytes;
        self.has_reference |= parts.has_stored_file;
        Ok(parts.weight)
    }

    fn read_tools(&mut self, scanner: &mut Scanner<'_>) -> Result<TokenEstimate, ApiError> {
        require(scanner, "tools", &[Kind::Array])?;
        let escapes_before = scanner.unicode_escapes();
        let tools = scanner.capture(|scanner| self.tools.read_list(scanner))?;
        Ok(TokenEstimate::of_json(tools.raw(), scanner.unicode_escapes() - escapes_before))
    }

    fn read_stream_options(&mut self, scanner: &mut Scanner<'_>) -> Result<(), ApiError> {
        const READ: [&str; 2] = ["include_usage", "continuous_usage_stats"];
        require(scanner, "stream_options", &[Kind::Object])?;
        let mut flags = [None; 2];
        let others = &mut self.stream_options.others;
        scanner.if_object(|scanner, member| {
            let name = std::str::from_utf8(&member.name).unwrap_or_default();
            if let Some(index) = READ.iter().position(|read| *read == name) {
                let earlier = flags[index].replace(flag(scanner, READ[index])?);
                return earlier.map_or(Ok(()), |_| Err(given_twice(READ[index])));
            }
            reject_case_variant(name, READ.into_iter())?;
            for piece in [member.quoted_name.raw(), b":", scanner.value()?.raw(), b","] {
                others.extend_from_slice(piece);
            }
            Ok(())
        })?;
        self.stream_options.include_usage = flags[0] == Some(true);
        self.stream_options.continuous_usage_stats = flags[1] == Some(true);
        Ok(())
    }

    pub(super) fn check_whole(&self) -> Result<(), ApiError> {
        // llama.cpp's own routes need no model, and the gateway finds one for them.
        let model = (self.route != Route::Tokenize).then_some(&Field::Model);
        let mut required = model.into_iter().chain(self.route.endpoint().required);
        if let Some(&field) = required.find(|&&field| !self.has(field)) {
            return Err(ApiError::in_field(Code::MissingField, field.into(), "is required"));
        }
        if self.route.protocol() != Protocol::Chat && self.choices_per_prompt > 1 {
            return Err(ApiError::in_field(
                Code::UnsupportedParameter,
                "n",
                "must be 1 on this route",
            ));
        }
        if self.route == Route::Responses && self.enables(Field::Background) {
            let problem = format!("asks for {}", Extra::Background.described());
            return Err(ApiError::in_field(Code::UnsupportedParameter, "background", problem));
        }
        if self.n_cmpl.is_some_and(|count| count != i64::from(self.choices_per_prompt)) {
            let problem = "differs from 'n', and engines differ on which one counts; use 'n'";
            return Err(ApiError::in_field(Code::InvalidValue, "n_cmpl", problem));
        }
        if self.choices() > MAX_CHOICES {
            let problem = format!("times 'n' asks for more than {MAX_CHOICES} choices");
            return Err(ApiError::in_field(Code::InvalidValue, "prompt", problem));
        }
        Ok(())
    }
}

/// Claude Code's id is a JSON object that names its session too, which would make each a user of its own.
fn stable_user_id(id: &str) -> String {
    let parts = Some(id).filter(|id| id.len() < 1024).and_then(|id| serde_json::from_str(id).ok());
    let parts: serde_json::Value = parts.unwrap_or_default();
    let named = |name| parts[name].as_str().filter(|text| !text.is_empty());
    named("account_uuid").or(named("device_id")).unwrap_or(id).into()
}
