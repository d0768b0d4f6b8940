//! The growing reply. Values are kept as the engine wrote them, so numbers keep their digits and a
//! surrogate pair that was split between two chunks joins up again.

use smallvec::SmallVec;

use super::rules::{Level, Rule, rule};
use crate::api::calls::{MAX_CALLS, ToolCallIdentity};
use crate::api::reply::Malformed;
use crate::wire::json::{Kind, Member, Scanner, Value};

/// Fields are searched in order for every chunk.
const MAX_FIELDS: usize = 256;

/// An object's members in the order they first came. Names are as written, without their quotes.
#[derive(Default)]
pub(super) struct Fields(Vec<(Name, Node)>);

type Name = SmallVec<[u8; 24]>;

#[derive(Default)]
enum Node {
    #[default]
    Null,
    Whole(Vec<u8>),
    /// What stands between a string's quotes.
    Text(Vec<u8>),
    /// What stands between an array's brackets.
    Items(Vec<u8>),
    Object(Fields),
    /// A list whose items come in fragments: tool calls, or others that have an `index`.
    Entries(Vec<Entry>),
}

struct Entry {
    index: Option<i64>,
    fields: Fields,
}

#[derive(Default)]
pub(super) struct Size(usize);

impl Size {
    pub(super) fn bytes(&self) -> usize {
        self.0
    }
}

impl Fields {
    pub(super) fn merge(
        &mut self,
        scanner: &mut Scanner<'_>,
        level: Level,
        size: &mut Size,
    ) -> Result<(), Malformed> {
        scanner.object(|scanner, member| self.merge_member(scanner, &member, level, size))
    }

    pub(super) fn merge_member(
        &mut self,
        scanner: &mut Scanner<'_>,
        member: &Member<'_>,
        level: Level,
        size: &mut Size,
    ) -> Result<(), Malformed> {
        let rule = rule(level, &member.name);
        if rule == Rule::Drop {
            return Ok(scanner.skip()?);
        }
        let name = member.quoted_name.inner();
        let known = self.0.len();
        let position = self.position_or_add(name);
        if position >= MAX_FIELDS {
            return Err(Malformed::TooManyParts);
        } else if position == known {
            size.0 += name.len() + size_of::<(Name, Node)>();
        }
        self.0[position].1.merge(scanner, rule, size)
    }

    pub(super) fn append_text(&mut self, name: &str, text: Value<'_>, size: &mut Size) {
        let position = self.position_or_add(name.as_bytes());
        let node = &mut self.0[position].1;
        let size_before = node.own_bytes().len();
        node.add_text(text.inner());
        size.0 = (size.0 + node.own_bytes().len()).saturating_sub(size_before);
    }

    /// The object of that name, which is made if there is none.
    pub(super) fn object(&mut self, name: &str) -> &mut Fields {
        let position = self.position_or_add(name.as_bytes());
        self.0[position].1.object()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.get(name).is_some_and(|node| !matches!(node, Node::Null))
    }

    pub(super) fn whole(&self, name: &str) -> Option<&[u8]> {
        match self.get(name)? {
            Node::Whole(json) => Some(json),
            _ => None,
        }
    }

    pub(super) fn set(&mut self, name: &str, json: impl Into<Vec<u8>>) {
        let position = self.position_or_add(name.as_bytes());
        self.0[position].1 = Node::Whole(json.into());
    }

    pub(super) fn set_unless_present(&mut self, name: &str, json: &str) {
        if !self.has(name) {
            self.set(name, json);
        }
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.0.retain(|(known, _)| known.as_slice() != name.as_bytes());
    }

    /// The object called `from`, from now on called `to`. It is made if there is none.
    pub(super) fn renamed_object(&mut self, from: &str, to: &str) -> &mut Fields {
        self.remove(to);
        let position = self.position_or_add(from.as_bytes());
        let (name, node) = &mut self.0[position];
        *name = Name::from_slice(to.as_bytes());
        node.object()
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.push(b'{');
        for (position, (name, node)) in self.0.iter().enumerate() {
            extend(out, [if position == 0 { b"\"" } else { b",\"" }, name, b"\":"]);
            node.write(out);
        }
        out.push(b'}');
    }

    fn get(&self, wanted: &str) -> Option<&Node> {
        self.0.iter().find(|(name, _)| name.as_slice() == wanted.as_bytes()).map(|(_, node)| node)
    }

    fn position_or_add(&mut self, wanted: &[u8]) -> usize {
        self.0.iter().position(|(name, _)| name.as_slice() == wanted).unwrap_or_else(|| {
            self.0.push((Name::from_slice(wanted), Node::Null));
            self.0.len() - 1
        })
    }
}

impl Node {
    fn merge(
        &mut self,
        scanner: &mut Scanner<'_>,
        rule: Rule,
        size: &mut Size,
    ) -> Result<(), Malformed> {
        match (rule, scanner.peek()?) {
            (Rule::Grow(level), Kind::Object) => return self.object().merge(scanner, level, size),
            (Rule::GrowUnlessRepeated, Kind::Object) => {
                return self.object().merge(scanner, Level::Unknown, size);
            }
            (Rule::ToolCalls, Kind::Array) => {
                return scanner
                    .array(|scanner| self.add_fragment(scanner.value()?, Level::Call, size));
            }
            (Rule::Overlay, Kind::Object) => {
                return self.object().merge(scanner, Level::Overlay, size);
            }
            _ => {}
        }
        let value = scanner.value()?;
        if rule == Rule::GrowUnlessRepeated && self.takes_fragments(value) {
            return value.items().try_for_each(|item| self.add_fragment(item, Level::Entry, size));
        }
        let size_before = self.own_bytes().len();
        match (rule, value.kind()) {
            (_, Kind::Null) | (Rule::Drop | Rule::ToolCalls, _) => {}
            (Rule::FirstNonEmpty, _) if !self.is_empty() => {}
            (Rule::FinishReason, _) if value.inner() == b"stop" && !self.is_empty() => {}
            (Rule::GrowUnlessRepeated, Kind::Array) if matches!(self, Node::Items(items) if items == value.inner().trim_ascii()) =>
                {}
            (Rule::FirstNonEmpty | Rule::LastNonEmpty | Rule::FinishReason | Rule::Overlay, _)
                if !value.is_truthy() && !matches!(self, Node::Null) => {}
            (Rule::GrowUnlessRepeated, Kind::String) if matches!(self, Node::Text(text) if text == value.inner()) =>
                {}
            (Rule::Grow(_) | Rule::GrowUnlessRepeated, Kind::String) => {
                self.add_text(value.inner())
            }
            (Rule::Grow(_) | Rule::GrowUnlessRepeated, Kind::Array) => {
                self.add_items(value.inner().trim_ascii())
            }
            _ => self.replace(value.raw()),
        }
        size.0 = (size.0 + self.own_bytes().len()).saturating_sub(size_before);
        Ok(())
    }

    fn replace(&mut self, json: &[u8]) {
        match self {
            Node::Whole(old) => json.clone_into(old),
            _ => *self = Node::Whole(json.to_vec()),
        }
    }

    fn own_bytes(&self) -> &[u8] {
        match self {
            Node::Whole(bytes) | Node::Text(bytes) | Node::Items(bytes) => bytes,
            Node::Null | Node::Object(_) | Node::Entries(_) => &[],
        }
    }

    /// Azure's first chunk has `""` and `0` where it has nothing to say yet.
    fn is_empty(&self) -> bool {
        matches!(self.own_bytes(), b"" | b"\"\"" | b"0")
    }

    fn object(&mut self) -> &mut Fields {
        match self {
            Node::Object(fields) => fields,
            other => {
                *other = Node::Object(Fields::default());
                other.object()
            }
        }
    }

    fn add_text(&mut self, more: &[u8]) {
        match self {
            Node::Text(text) => text.extend_from_slice(more),
            Node::Items(_) => self.add_items(&text_part(more)),
            _ => *self = Node::Text(more.to_vec()),
        }
    }

    fn add_items(&mut self, more: &[u8]) {
        match self {
            Node::Items(items) => {
                let comma: &[u8] = if items.is_empty() || more.is_empty() { b"" } else { b"," };
                extend(items, [comma, more]);
            }
            Node::Text(_) if more.is_empty() => {}
            // Mistral sends `content` as a string in one chunk and as a list of parts in the next.
            Node::Text(text) => {
                *self = Node::Items(text_part(text));
                self.add_items(more);
            }
            _ => *self = Node::Items(more.to_vec()),
        }
    }

    /// Whether `list` holds fragments of this node's items, and not whole ones.
    fn takes_fragments(&self, list: Value<'_>) -> bool {
        let has_only_objects =
            list.kind() == Kind::Array && list.items().all(|item| item.kind() == Kind::Object);
        let is_indexed =
            || list.items().next().is_some_and(|item| item.get("index").as_i64().is_some());
        has_only_objects
            && match self {
                Node::Entries(_) => true,
                Node::Null | Node::Items(_) => self.own_bytes().is_empty() && is_indexed(),
                _ => false,
            }
    }

    /// `level` is `Call` or `Entry`.
    fn add_fragment(
        &mut self,
        fragment: Value<'_>,
        level: Level,
        size: &mut Size,
    ) -> Result<(), Malformed> {
        let Node::Entries(entries) = self else {
            *self = Node::Entries(Vec::new());
            return self.add_fragment(fragment, level, size);
        };
        let [index, id, kind] = fragment.pick(["index", "id", "type"]);
        let marks = ToolCallIdentity {
            index: index.as_i64(),
            id: if id.is_truthy() { id.raw() } else { b"" },
        };
        let continues = |entry: &Entry| {
            let known =
                |name| entry.fields.get(name).filter(|node| !node.is_empty()).map(Node::own_bytes);
            // OpenRouter gives a summary and its encrypted twin the same index.
            let is_same_kind =
                || !kind.is_truthy() || known("type").is_none_or(|known| known == kind.raw());
            marks.continues(ToolCallIdentity {
                index: entry.index,
                id: known("id").unwrap_or_default(),
            }) && (level == Level::Call || (marks.index.is_some() && is_same_kind()))
        };
        let position = entries.iter().rposition(continues).unwrap_or_else(|| {
            size.0 += size_of::<Entry>();
            entries.push(Entry { index: marks.index, fields: Fields::default() });
            entries.len() - 1
        });
        if position >= MAX_CALLS {
            return Err(Malformed::TooManyParts);
        }
        entries[position].fields.merge(&mut Scanner::for_reply(fragment.raw()), level, size)
    }

    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Node::Null => out.extend_from_slice(b"null"),
            Node::Whole(json) => out.extend_from_slice(json),
            Node::Text(text) => extend(out, [b"\"", text, b"\""]),
            Node::Items(items) => extend(out, [b"[", items, b"]"]),
            Node::Object(fields) => fields.write(out),
            Node::Entries(entries) => {
                out.push(b'[');
                for (position, entry) in entries.iter().enumerate() {
                    if position > 0 {
                        out.push(b',');
                    }
                    entry.fields.write(out);
                }
                out.push(b']');
            }
        }
    }
}

fn text_part(text: &[u8]) -> Vec<u8> {
    if text.is_empty() {
        Vec::new()
    } else {
        [br#"{"type":"text","text":""#, text, br#""}"#].concat()
    }
}

fn extend<const N: usize>(out: &mut Vec<u8>, pieces: [&[u8]; N]) {
    for piece in pieces.into_iter() {
        out.extend_from_slice(piece);
    }
}
