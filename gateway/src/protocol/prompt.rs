//! Weighs the parts of a request that become its prompt, as the scanner passes over them.

use super::conversation::Outline;
use super::estimate::{TOKENS_PER_ATTACHMENT, Weight};
use super::json::{JsonError, Kind, Scanner, Value};

/// Passes over any value and weighs it as written.
///
/// Field names and brackets are weighed too: they stand in for the chat template's own tokens.
pub(super) fn weigh<'a>(scanner: &mut Scanner<'a>) -> Result<(Value<'a>, Weight), JsonError> {
    let escapes_before = scanner.unicode_escapes();
    let value = scanner.value()?;
    Ok((value, Weight::of_json(value.raw(), scanner.unicode_escapes() - escapes_before)))
}

/// Passes over `messages`, giving each attachment a fixed allowance in place of its bytes.
pub(super) fn weigh_messages(
    scanner: &mut Scanner<'_>,
    outline: &mut Outline,
) -> Result<Weight, JsonError> {
    *outline = Outline::starting_at(scanner.position());
    let escapes_before = scanner.unicode_escapes();
    let (mut attachments, mut attachment_bytes, mut attachment_escapes) = (0, Weight::NONE, 0);
    let mut read_part = |scanner: &mut Scanner<'_>| {
        scanner.if_object(|scanner, member| {
            let escapes_before = scanner.unicode_escapes();
            let value = scanner.value()?;
            let is_attachment = matches!(
                &*member.name,
                b"image_url" | b"input_audio" | b"audio_url" | b"video_url" | b"file"
            );
            if is_attachment && value.is_truthy() {
                attachments += 1;
                attachment_bytes += Weight::of_text(value.raw());
                attachment_escapes += scanner.unicode_escapes() - escapes_before;
            }
            Ok::<_, JsonError>(())
        })
    };
    let messages = scanner.capture(|scanner| {
        scanner.if_array(|scanner| {
            let mut role: &[u8] = b"";
            scanner.if_object(|scanner, member| match &*member.name {
                b"content" => scanner.if_array(&mut read_part),
                b"role" => scanner.value().map(|value| role = value.inner()),
                _ => scanner.skip(),
            })?;
            outline.add_message(scanner.position(), role);
            Ok::<_, JsonError>(())
        })
    })?;
    let escapes = scanner.unicode_escapes() - escapes_before - attachment_escapes;
    let text = (Weight::of_text(messages.raw()) - attachment_bytes).allowing_for(escapes);
    Ok(text + Weight::of_tokens(attachments * TOKENS_PER_ATTACHMENT))
}

/// A `prompt` or `input`: a text, a list of token ids, or a list of either.
pub(super) struct Prompts {
    pub count: u64,
    pub weight: Weight,
}

pub(super) fn weigh_prompts(scanner: &mut Scanner<'_>) -> Result<Prompts, JsonError> {
    if scanner.peek()? != Kind::Array {
        return Ok(Prompts { count: 1, weight: weigh(scanner)?.1 });
    }
    let (mut items, mut has_token_ids, mut weight) = (0, false, Weight::NONE);
    scanner.array(|scanner| {
        items += 1;
        has_token_ids |= scanner.peek()? == Kind::Number;
        weight += match scanner.peek()? {
            Kind::Number => scanner.skip().map(|()| Weight::ONE_TOKEN)?,
            _ => weigh_prompts(scanner)?.weight,
        };
        Ok::<_, JsonError>(())
    })?;
    Ok(Prompts { count: if has_token_ids { 1 } else { items.max(1) }, weight })
}
