//! Weighs and digests the parts of a request that become its prompt, as the scanner passes over them.

use super::conversation::MessageBoundaries;
use super::estimate::{BYTES_PER_TOKEN, TOKENS_PER_ATTACHMENT, TokenEstimate};
use super::outline::{self, Digest, MessageKind, Part};
use super::tools::ToolKinds;
use crate::wire::json::{JsonError, Kind, Scanner, Value};

/// Claude Code starts its system prompt with a block that differs in every request, and is no part of the prompt.
pub(super) const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

/// Passes over any value and weighs it as written.
///
/// Field names and brackets are weighed too: they stand in for the chat template's own tokens.
pub(super) fn estimate_tokens<'a>(
    scanner: &mut Scanner<'a>,
) -> Result<(Value<'a>, TokenEstimate), JsonError> {
    let escapes_before = scanner.unicode_escapes();
    let value = scanner.value()?;
    Ok((value, TokenEstimate::of_json(value.raw(), scanner.unicode_escapes() - escapes_before)))
}

#[derive(Default)]
pub(super) struct Messages {
    pub weight: TokenEstimate,
    pub message_boundaries: MessageBoundaries,
    pub outline: outline::Messages,
    pub attachments: Attachments,
    /// Whether one stands for an item that the provider has stored.
    pub has_item_reference: bool,
    pub has_stored_file: bool,
    /// The tools that are declared within the conversation.
    pub tools: ToolKinds,
}

/// Images, sounds and files.
#[derive(Clone, Copy, Default)]
pub(super) struct Attachments {
    pub count: u64,
    pub images: u64,
    pub bytes: u64,
}

/// What the parts of all messages hold beside text.
#[derive(Default)]
struct Parts {
    attachments: Attachments,
    attachment_weight: TokenEstimate,
    attachment_escapes: usize,
    has_stored_file: bool,
    tools: ToolKinds,
    /// What the message that is being read has among its parts.
    has_reasoning: bool,
    has_tool_result: bool,
}

/// Passes over the messages of any protocol, giving each attachment a fixed allowance in place of its bytes.
pub(super) fn estimate_messages(scanner: &mut Scanner<'_>) -> Result<Messages, JsonError> {
    let escapes_before = scanner.unicode_escapes();
    let mut parts = Parts::default();
    let mut found = Messages {
        message_boundaries: MessageBoundaries::starting_at(scanner.position()),
        ..Messages::default()
    };
    let messages = scanner.capture(|scanner| match scanner.peek()? {
        Kind::Array => scanner.array(|scanner| parts.read_message(scanner, &mut found)),
        // The `input` of Responses may be one text.
        _ => parts.read_sized(scanner).map(|text| found.outline.add(text, MessageKind::Question)),
    })?;
    Ok(parts.weigh(messages, scanner.unicode_escapes() - escapes_before, found))
}

/// Passes over a text, a part or a list of either, which stand in no message.
pub(super) fn estimate_parts(scanner: &mut Scanner<'_>) -> Result<Messages, JsonError> {
    let escapes_before = scanner.unicode_escapes();
    let mut parts = Parts::default();
    let all = scanner.capture(|scanner| parts.read(scanner).map(drop))?;
    Ok(parts.weigh(all, scanner.unicode_escapes() - escapes_before, Messages::default()))
}

/// Passes over a system prompt, which is a text or a list of parts.
pub(super) fn digest_system(scanner: &mut Scanner<'_>) -> Result<Part, JsonError> {
    Parts::default().read_sized(scanner)
}

impl Parts {
    /// Completes `found` for the value `whole`, which has these parts and so many Unicode escapes.
    fn weigh(self, whole: Value<'_>, escapes: usize, found: Messages) -> Messages {
        let text = (TokenEstimate::of_text(whole.raw()) - self.attachment_weight)
            .allowing_for(escapes - self.attachment_escapes);
        Messages {
            weight: text + TokenEstimate::of_tokens(self.attachments.count * TOKENS_PER_ATTACHMENT),
            attachments: self.attachments,
            has_stored_file: self.has_stored_file,
            tools: self.tools,
            ..found
        }
    }

    fn read_message(
        &mut self,
        scanner: &mut Scanner<'_>,
        found: &mut Messages,
    ) -> Result<(), JsonError> {
        let attachments_before = self.attachments;
        let mut role = Value::NULL;
        let mut kind = Value::NULL;
        let mut digest = Digest::default();
        let message = scanner.capture(|scanner| {
            scanner.if_object(|scanner, member| {
                let name = &*member.name;
                let value = match name {
                    b"content" | b"output" => {
                        return self.read(scanner).map(|content| digest.add_named(name, content));
                    }
                    b"tools" => scanner.capture(|scanner| self.tools.read_list(scanner))?,
                    _ => scanner.value()?,
                };
                match name {
                    b"role" => role = value,
                    b"type" => kind = value,
                    b"reasoning" | b"reasoning_content" => self.has_reasoning |= value.is_truthy(),
                    _ => {}
                }
                digest.add_member(name, value);
                Ok(())
            })
        })?;
        let speaker = if kind.inner().ends_with(b"_call") { b"assistant" } else { role.inner() };
        found.message_boundaries.add_message(scanner.position(), speaker);
        found.has_item_reference |=
            role.is_null() && kind.as_str().is_none_or(|name| name == "item_reference");

        let has_reasoning = std::mem::take(&mut self.has_reasoning);
        let has_tool_result = std::mem::take(&mut self.has_tool_result);
        let message_kind = match speaker {
            b"system" | b"developer" => MessageKind::System,
            b"user" if !has_tool_result => MessageKind::Question,
            b"assistant" => MessageKind::Answer { has_reasoning },
            _ if kind.inner() == b"reasoning" => MessageKind::Answer { has_reasoning: true },
            _ => MessageKind::Other,
        };
        let bytes = self.size_as_text(message, attachments_before);
        found.outline.add(Part { digest, bytes }, message_kind);
        Ok(())
    }

    fn read_sized(&mut self, scanner: &mut Scanner<'_>) -> Result<Part, JsonError> {
        let attachments_before = self.attachments;
        let mut digest = Digest::default();
        let value = scanner.capture(|scanner| self.read(scanner).map(|read| digest = read))?;
        let bytes = if value.is_null() { 0 } else { self.size_as_text(value, attachments_before) };
        Ok(Part { digest, bytes })
    }

    /// The size of a value that has just been read, with an allowance in place of each attachment.
    fn size_as_text(&self, value: Value<'_>, before: Attachments) -> u64 {
        let allowance =
            (self.attachments.count - before.count) * TOKENS_PER_ATTACHMENT * BYTES_PER_TOKEN;
        value.raw().len() as u64 - (self.attachments.bytes - before.bytes) + allowance
    }

    fn read(&mut self, scanner: &mut Scanner<'_>) -> Result<Digest, JsonError> {
        if scanner.peek()? != Kind::Array {
            return self.read_part(scanner);
        }
        let mut digest = Digest::default();
        scanner.array(|scanner| {
            self.read_part(scanner).map(|part| digest = digest.followed_by(part))
        })?;
        Ok(digest)
    }

    /// A part of text has the digest that its text has alone.
    fn read_part(&mut self, scanner: &mut Scanner<'_>) -> Result<Digest, JsonError> {
        let mut digest = Digest::default();
        if scanner.peek()? != Kind::Object {
            let value = scanner.value()?;
            return Ok(if value.is_null() { digest } else { Digest::of(value.raw()) });
        }
        let mut kind = Value::NULL;
        let mut has_attached_source = false;
        scanner.object(|scanner, member| {
            match &*member.name {
                // A tool's result has parts of its own.
                b"content" => digest.add_named(b"content", self.read(scanner)?),
                // The tool of Anthropic's `tool_addition`.
                b"tool" => digest
                    .add_member(b"tool", scanner.capture(|scanner| self.tools.read_tool(scanner))?),
                b"type" => kind = scanner.value()?,
                b"text" => {
                    let text = scanner.value()?;
                    if !text.inner().starts_with(BILLING_BLOCK.as_bytes()) {
                        digest.add(Digest::of(text.raw()));
                    }
                }
                name => {
                    let count_before = self.attachments.count;
                    let escapes_before = scanner.unicode_escapes();
                    let value = scanner.value()?;
                    self.note_member(name, value, scanner.unicode_escapes() - escapes_before);
                    digest.add_member(name, value);
                    has_attached_source |=
                        name == b"source" && self.attachments.count > count_before;
                }
            }
            Ok::<_, JsonError>(())
        })?;
        self.attachments.images += u64::from(has_attached_source && kind.inner() == b"image");
        self.has_reasoning |= kind.inner().ends_with(b"thinking");
        self.has_tool_result |= kind.inner() == b"tool_result";
        Ok(digest)
    }

    /// Notes a part's member that has so many Unicode escapes, if it is an attachment.
    fn note_member(&mut self, name: &[u8], value: Value<'_>, escapes: usize) {
        let (is_attachment, file_id) = match name {
            b"image_url" | b"input_audio" | b"audio_url" | b"video_url" => (true, Value::NULL),
            b"file_data" | b"file_url" => (true, Value::NULL),
            b"file_id" => (true, value),
            b"file" => (true, value.get("file_id")),
            b"source" => {
                let [kind, file_id, content] = value.pick(["type", "file_id", "content"]);
                // A document may be made of text and images.
                let is_stored = |part: Value<'_>| part.get("source").get("file_id").is_truthy();
                self.has_stored_file |= content.items().any(is_stored);
                (matches!(kind.inner(), b"base64" | b"url" | b"file"), file_id)
            }
            _ => return,
        };
        self.has_stored_file |= file_id.is_truthy();
        if is_attachment && value.is_truthy() {
            self.attachments.count += 1;
            self.attachments.images += u64::from(name == b"image_url" && is_image_url(value));
            self.attachments.bytes += value.raw().len() as u64;
            self.attachment_weight += TokenEstimate::of_text(value.raw());
            self.attachment_escapes += escapes;
        }
    }
}

/// Some providers also take a document, a sound or a video in `image_url`.
fn is_image_url(image_url: Value<'_>) -> bool {
    const IMAGE_EXTENSIONS: [&str; 9] =
        ["png", "jpg", "jpeg", "gif", "webp", "bmp", "tiff", "heic", "avif"];
    let url =
        if image_url.kind() == Kind::Object { image_url.get("url") } else { image_url }.inner();
    if let Some(data) = url.strip_prefix(b"data:") {
        return data.starts_with(b"image");
    }
    let path = url.split(|byte| b"?#".contains(byte)).next().unwrap_or_default();
    let file_name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    memchr::memrchr(b'.', file_name).is_none_or(|dot| {
        IMAGE_EXTENSIONS
            .iter()
            .any(|known| file_name[dot + 1..].eq_ignore_ascii_case(known.as_bytes()))
    })
}

/// A `prompt` or `input`: a text, a list of token ids, or a list of either.
pub(super) struct Prompts {
    pub count: u64,
    pub weight: TokenEstimate,
}

pub(super) fn estimate_prompts(scanner: &mut Scanner<'_>) -> Result<Prompts, JsonError> {
    if scanner.peek()? != Kind::Array {
        return Ok(Prompts { count: 1, weight: estimate_tokens(scanner)?.1 });
    }
    let mut items = 0;
    let mut has_token_ids = false;
    let mut weight = TokenEstimate::NONE;
    scanner.array(|scanner| {
        items += 1;
        has_token_ids |= scanner.peek()? == Kind::Number;
        weight += match scanner.peek()? {
            Kind::Number => scanner.skip().map(|()| TokenEstimate::ONE_TOKEN)?,
            _ => estimate_prompts(scanner)?.weight,
        };
        Ok::<_, JsonError>(())
    })?;
    Ok(Prompts { count: if has_token_ids { 1 } else { items.max(1) }, weight })
}
