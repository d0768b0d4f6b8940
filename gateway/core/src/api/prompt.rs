//! Weighs the parts of a request that become its prompt, as the scanner passes over them.

use super::conversation::MessageBoundaries;
use super::estimate::{TOKENS_PER_ATTACHMENT, TokenEstimate};
use super::tools::ToolKinds;
use crate::wire::json::{JsonError, Kind, Scanner, Value};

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
}

/// Passes over the messages of any protocol, giving each attachment a fixed allowance in place of its bytes.
pub(super) fn estimate_messages(scanner: &mut Scanner<'_>) -> Result<Messages, JsonError> {
    let escapes_before = scanner.unicode_escapes();
    let mut parts = Parts::default();
    let mut found = Messages {
        message_boundaries: MessageBoundaries::starting_at(scanner.position()),
        ..Messages::default()
    };
    let messages = scanner.capture(|scanner| {
        scanner.if_array(|scanner| {
            let mut role = Value::NULL;
            let mut kind = Value::NULL;
            scanner.if_object(|scanner, member| match &*member.name {
                b"content" | b"output" => parts.read(scanner),
                b"tools" => parts.tools.read_list(scanner),
                b"role" => scanner.value().map(|value| role = value),
                b"type" => scanner.value().map(|value| kind = value),
                _ => scanner.skip(),
            })?;
            let is_call = kind.inner().ends_with(b"_call");
            found
                .message_boundaries
                .add_message(scanner.position(), if is_call { b"assistant" } else { role.inner() });
            found.has_item_reference |=
                role.is_null() && kind.as_str().is_none_or(|name| name == "item_reference");
            Ok::<_, JsonError>(())
        })
    })?;
    let escapes = scanner.unicode_escapes() - escapes_before - parts.attachment_escapes;
    let text =
        (TokenEstimate::of_text(messages.raw()) - parts.attachment_weight).allowing_for(escapes);
    Ok(Messages {
        weight: text + TokenEstimate::of_tokens(parts.attachments.count * TOKENS_PER_ATTACHMENT),
        attachments: parts.attachments,
        has_stored_file: parts.has_stored_file,
        tools: parts.tools,
        ..found
    })
}

impl Parts {
    fn read(&mut self, scanner: &mut Scanner<'_>) -> Result<(), JsonError> {
        match scanner.peek()? {
            Kind::Object => self.read_part(scanner),
            _ => scanner.if_array(|scanner| self.read_part(scanner)),
        }
    }

    fn read_part(&mut self, scanner: &mut Scanner<'_>) -> Result<(), JsonError> {
        scanner.if_object(|scanner, member| match &*member.name {
            // A tool's result has parts of its own.
            b"content" => self.read(scanner),
            // The tool of Anthropic's `tool_addition`.
            b"tool" => self.tools.read_tool(scanner),
            name => self.read_member(name, scanner),
        })
    }

    fn read_member(&mut self, name: &[u8], scanner: &mut Scanner<'_>) -> Result<(), JsonError> {
        let escapes_before = scanner.unicode_escapes();
        let value = scanner.value()?;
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
            _ => return Ok(()),
        };
        self.has_stored_file |= file_id.is_truthy();
        if is_attachment && value.is_truthy() {
            self.attachments.count += 1;
            self.attachments.images += u64::from(is_image(name, value));
            self.attachments.bytes += value.raw().len() as u64;
            self.attachment_weight += TokenEstimate::of_text(value.raw());
            self.attachment_escapes += scanner.unicode_escapes() - escapes_before;
        }
        Ok(())
    }
}

/// Some providers take a PDF or a video as a data URL in `image_url`.
fn is_image(name: &[u8], attachment: Value<'_>) -> bool {
    match name {
        b"image_url" => {
            let url =
                if attachment.kind() == Kind::Object { attachment.get("url") } else { attachment };
            url.inner().strip_prefix(b"data:").is_none_or(|rest| rest.starts_with(b"image"))
        }
        b"source" => attachment.get("media_type").inner().starts_with(b"image"),
        _ => false,
    }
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
