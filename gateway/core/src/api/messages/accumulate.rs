//! Puts a stream's events back together into the message that a blocking call would have had.

use std::collections::BTreeMap;

use crate::api::reply::Malformed;
use crate::wire::json::{Kind, Value, quoted};

const MAX_BLOCKS: usize = 16_384;
const MAX_MEMBERS: usize = 256;

#[derive(Default)]
pub struct MessageAccumulator {
    top: Members,
    usage: Members,
    blocks: BTreeMap<i64, Block>,
    size: usize,
}

#[derive(Default)]
struct Block {
    members: Members,
    /// Still escaped.
    partial_json: Vec<u8>,
    /// Whether the reply stopped within it. With `resumption`, such a block is kept apart from the content.
    is_incomplete: bool,
}

/// Names with their values as written, in order.
#[derive(Default)]
struct Members(Vec<(Vec<u8>, Vec<u8>)>);

impl MessageAccumulator {
    pub fn add(&mut self, json: &[u8]) -> Result<(), Malformed> {
        let event = Value::object_in(json)?;
        let [kind, index, delta, usage] = event.pick(["type", "index", "delta", "usage"]);
        match kind.inner() {
            b"message_start" => {
                let message = event.get("message");
                self.usage.take_over(message.get("usage"), |_, _| true)?;
                self.top.take_over(message, |_, _| true)?;
            }
            b"content_block_start" => {
                let block = event.get("content_block");
                // A blocking reply is labelled with the model that served it in the end.
                if block.get("type").inner() == b"fallback" {
                    self.top.take_over(block.get("to"), |name, _| name == b"model")?;
                }
                self.block(index)?.members.take_over(block, |_, _| true)?
            }
            b"content_block_stop" if event.get("incomplete").is_truthy() => {
                self.block(index)?.is_incomplete = true
            }
            b"content_block_delta" => {
                self.size += delta
                    .members()
                    .filter(|(name, _)| **name != *b"type")
                    .map(|(_, value)| value.raw().len())
                    .sum::<usize>();
                return self.block(index)?.extend(delta);
            }
            b"message_delta" => {
                self.top.take_over(delta, |name, value| {
                    name.starts_with(b"stop_") || !value.is_null()
                })?;
                self.top.take_over(event, |name, value| {
                    !matches!(name, b"type" | b"delta" | b"usage") && !value.is_null()
                })?;
                self.usage.take_over(usage, |_, value| !value.is_null())?;
            }
            _ => return Ok(()),
        }
        self.size += json.len();
        Ok(())
    }

    /// About how many bytes are held.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn finish(mut self) -> Vec<u8> {
        let last = self.blocks.last_entry().filter(|last| last.get().is_incomplete);
        if let Some(last) = last {
            self.top.set(b"incomplete_content", last.remove().into_incomplete_content());
        }
        let complete = self.blocks.into_values().filter(|block| !block.is_incomplete);
        let blocks = complete.map(Block::finish).collect::<Vec<_>>();
        self.top.set(b"content", [b"[", &*blocks.join(&b','), b"]"].concat());
        self.top.set(b"usage", self.usage.written());
        self.top.written()
    }

    fn block(&mut self, index: Value<'_>) -> Result<&mut Block, Malformed> {
        let index = index.as_i64().ok_or(Malformed::Choices)?;
        if self.blocks.len() >= MAX_BLOCKS && !self.blocks.contains_key(&index) {
            return Err(Malformed::TooManyParts);
        }
        Ok(self.blocks.entry(index).or_default())
    }
}

impl Block {
    fn extend(&mut self, delta: Value<'_>) -> Result<(), Malformed> {
        let is_whole = delta.get("type").inner() == b"compaction_delta";
        for (name, value) in delta.members() {
            match (&*name, value.kind()) {
                (b"type", _) => {}
                _ if is_whole => self.members.set(&name, value.raw().into()),
                // A count of the thinking so far, which only streams have.
                (b"estimated_tokens", _) => {}
                (b"partial_json", Kind::String) => self.partial_json.extend(value.inner()),
                (b"citation", _) => self.members.grow(b"citations", b"[]", b",", value.raw()),
                (b"signature", _) => self.members.set(&name, value.raw().into()),
                (_, Kind::String) => self.members.grow(&name, b"\"\"", b"", value.inner()),
                _ => self.members.set(&name, value.raw().into()),
            }
            self.members.check()?;
        }
        Ok(())
    }

    /// The list that describes a block which was left out. It is empty for a kind that is not shown.
    fn into_incomplete_content(mut self) -> Vec<u8> {
        let kind = self.members.take(b"type");
        match &*kind {
            br#""text""# => {}
            br#""thinking""# => drop(self.members.take(b"signature")),
            kind if kind.ends_with(br#"tool_use""#) => {
                self.members.take(b"input");
                let id = self.members.take(b"id");
                self.members.set(b"tool_use_id", id);
                self.members.set(b"partial_json", [b"\"", &*self.partial_json, b"\""].concat());
            }
            _ => return b"[]".into(),
        }
        self.members.set(b"type", [br#""incomplete_"#, &kind[1..]].concat());
        [b"[", &*self.members.written(), b"]"].concat()
    }

    /// A tool's input must be an object, so text that is none is handed over inside one.
    fn finish(mut self) -> Vec<u8> {
        let string = [b"\"", &*self.partial_json, b"\""].concat();
        let text = serde_json::from_slice::<String>(&string).ok();
        match text.as_deref().map(str::trim) {
            Some("") => {}
            Some(text) if Value::object_in(text.as_bytes()).is_ok() => {
                self.members.set(b"input", text.into())
            }
            _ => self.members.set(b"input", [br#"{"invalid_json":"#, &*string, b"}"].concat()),
        }
        self.members.written()
    }
}

impl Members {
    fn take_over(
        &mut self,
        object: Value<'_>,
        is_wanted: impl Fn(&[u8], Value<'_>) -> bool,
    ) -> Result<(), Malformed> {
        object.members().filter(|(name, value)| is_wanted(name, *value)).try_for_each(
            |(name, value)| {
                self.set(&name, value.raw().into());
                self.check()
            },
        )
    }

    fn check(&self) -> Result<(), Malformed> {
        if self.0.len() > MAX_MEMBERS { Err(Malformed::TooManyParts) } else { Ok(()) }
    }

    fn slot(&mut self, name: &[u8]) -> &mut Vec<u8> {
        let position = self.0.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            self.0.push((name.into(), Vec::new()));
            self.0.len() - 1
        });
        &mut self.0[position].1
    }

    fn set(&mut self, name: &[u8], value: Vec<u8>) {
        *self.slot(name) = value;
    }

    /// Removes a member. One that is not there reads as null.
    fn take(&mut self, name: &[u8]) -> Vec<u8> {
        let position = self.0.iter().position(|(known, _)| known == name);
        position.map_or_else(|| b"null".into(), |position| self.0.remove(position).1)
    }

    /// Adds to a string or a list, whichever `empty` is.
    fn grow(&mut self, name: &[u8], empty: &[u8; 2], separator: &[u8], more: &[u8]) {
        let value = self.slot(name);
        if value.first() != empty.first() {
            *value = empty.into();
        }
        value.pop();
        if !value[1..].trim_ascii_start().is_empty() {
            value.extend(separator);
        }
        value.extend(more.iter().chain(&empty[1..]));
    }

    fn written(&self) -> Vec<u8> {
        let member = |(name, value): &(Vec<u8>, Vec<u8>)| {
            [quoted(&String::from_utf8_lossy(name)).as_bytes(), b":", value].concat()
        };
        [b"{", &*self.0.iter().map(member).collect::<Vec<_>>().join(&b','), b"}"].concat()
    }
}
