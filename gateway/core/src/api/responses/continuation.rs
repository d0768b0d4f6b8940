//! Continues a conversation on a stateless upstream: what is kept of a response, and how a later request's
//! `previous_response_id` and `item_reference` are written out from that.

use bytes::Bytes;

use crate::api::error::{ApiError, Code};
use crate::api::request::{Field, MAX_EDITED_DEPTH, Request};
use crate::wire::json::{Fields, Kind, Scanner, Value};
use crate::wire::sse::Framer;

/// Each costs a digest and a lookup, here and perhaps on other replicas.
const MAX_REFERENCES: usize = 4_096;
const MAX_ID_BYTES: usize = 256;

/// Names something that is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub kind: Kept,
    pub id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kept {
    /// A response as its client got it.
    Response,
    /// A response's input and output: items with commas between.
    Conversation,
    /// One item of a response's output. It is empty for one that cannot be given again.
    Item,
}

impl Reference {
    fn new(kind: Kept, id: Value<'_>) -> Option<Reference> {
        let id = id.as_str().filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()))?;
        Some(Reference { kind, id: id.into_owned() })
    }

    pub fn not_found(&self) -> ApiError {
        let (what, field) = match self.kind {
            Kept::Item => ("An item that 'input' refers to", "input"),
            Kept::Response | Kept::Conversation => {
                ("The response that 'previous_response_id' names", "previous_response_id")
            }
        };
        let message = format!(
            "{what} is not kept for this key: it has expired, the gateway has restarted, or it was never \
             stored. Send the whole conversation in 'input', with `store: false`."
        );
        ApiError {
            param: Some(field.into()),
            ..ApiError::new(Code::PreviousResponseNotFound, message)
        }
    }
}

/// What a request refers to, in the order in which [`expand`] takes it.
pub fn references(request: &Request) -> Result<Vec<Reference>, ApiError> {
    let previous = Some(request.value(Field::PreviousResponseId)).filter(|id| id.is_truthy());
    let previous = previous.map(|id| (Kept::Conversation, id));
    let items =
        request.value(Field::Input).items().filter_map(referenced_id).map(|id| (Kept::Item, id));
    let reference = |(kind, id)| {
        let field = if kind == Kept::Item { "input" } else { "previous_response_id" };
        Reference::new(kind, id).ok_or_else(|| {
            ApiError::in_field(Code::InvalidValue, field, "has an id that is not valid")
        })
    };
    let all = previous
        .into_iter()
        .chain(items)
        .take(MAX_REFERENCES + 1)
        .map(reference)
        .collect::<Result<Vec<_>, _>>()?;
    if all.len() > MAX_REFERENCES {
        let problem = format!(
            "refers to more than {MAX_REFERENCES} items; send them whole, with `store: false`"
        );
        return Err(ApiError::in_field(Code::InvalidValue, "input", problem));
    }
    Ok(all)
}

/// The request with all that it refers to written into its `input`. `found` has the JSON of each of its [`references`].
pub fn expand(request: &Request, found: &[Bytes]) -> Result<Request, ApiError> {
    let mut found = found.iter().map(|json| &json[..]);
    let previous = request.value(Field::PreviousResponseId).as_str().filter(|id| !id.is_empty());
    let earlier = previous.as_ref().and_then(|_| found.next());
    let input = request.value(Field::Input);
    let as_message = message_of(input);
    let items = input
        .items()
        .map(|item| referenced_id(item).and_then(|_| found.next()).unwrap_or(item.raw()));
    let all = joined(earlier.into_iter().chain([&as_message[..]]).chain(items));

    let mut fields = Fields::parse(&request.body)?;
    fields.take("previous_response_id");
    fields.set("input", [b"[", &all[..], b"]"].concat());
    let mut expanded = request.edited(&fields)?;
    expanded.origin_mut().previous_response_id = previous.map(Into::into);
    Ok(expanded)
}

/// The response in a stream's last events.
pub fn response_in_events(events: &[u8]) -> Option<Vec<u8>> {
    let mut framer = Framer::new(usize::MAX);
    framer.push(events);
    let mut last = None;
    while let Ok(Some(frame)) = framer.next_frame() {
        last = frame.data().map(|data| data.into_owned()).or(last);
    }
    // Some servers leave the output out of their last event, and then the conversation is not known.
    let response = Value::object_in(last.as_ref()?).ok()?.get("response");
    response.get("output").is_truthy().then(|| response.raw().to_vec())
}

/// All that is kept of a response to `input`, what matters most coming last.
pub fn entries(input: &[u8], response: &[u8]) -> Vec<(Reference, Vec<u8>)> {
    let Ok(whole) = Value::object_in(response) else { return Vec::new() };
    let [id, output] = whole.pick(["id", "output"]);
    let input = Scanner::strict(input, MAX_EDITED_DEPTH).value().unwrap_or(Value::NULL);
    let items: Vec<_> =
        output.items().take(MAX_REFERENCES).map(|item| (item.get("id"), as_input(item))).collect();
    let given = if input.kind() == Kind::Array {
        input.inner().trim_ascii().to_vec()
    } else {
        message_of(input)
    };
    let conversation =
        joined([&given[..]].into_iter().chain(items.iter().map(|(_, item)| &item[..])));

    let items = items.into_iter().map(|(id, item)| (Kept::Item, id, item));
    let all = [(Kept::Response, id, response.to_vec())].into_iter().chain(items).chain([(
        Kept::Conversation,
        id,
        conversation,
    )]);
    all.filter_map(|(kind, id, json)| Some((Reference::new(kind, id)?, json))).collect()
}

fn referenced_id(item: Value<'_>) -> Option<Value<'_>> {
    let [kind, role, id] = item.pick(["type", "role", "id"]);
    let is_reference = role.is_null() && kind.as_str().is_none_or(|kind| kind == "item_reference");
    (is_reference && item.kind() == Kind::Object).then_some(id)
}

/// An `input` that is a string stands for a user's message. For any other, this is empty.
fn message_of(input: Value<'_>) -> Vec<u8> {
    match input.kind() {
        Kind::String => {
            [br#"{"type":"message","role":"user","content":"#, input.raw(), b"}"].concat()
        }
        _ => Vec::new(),
    }
}

/// An item of the output as it is given back. OpenAI looks up an id that it has not stored, and refuses the request.
fn as_input(item: Value<'_>) -> Vec<u8> {
    let [kind, sealed, content] = item.pick(["type", "encrypted_content", "content"]);
    match (kind.inner(), Fields::parse(item.raw())) {
        (b"reasoning", _) if !sealed.is_truthy() && !content.is_truthy() => Vec::new(),
        (b"message" | b"function_call" | b"custom_tool_call", Ok(mut fields)) => {
            fields.take("id");
            fields.to_vec()
        }
        _ => item.raw().to_vec(),
    }
}

fn joined<'a>(items: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut all = Vec::new();
    for item in items.filter(|item| !item.is_empty()) {
        all.extend(if all.is_empty() { &b""[..] } else { b"," });
        all.extend(item);
    }
    all
}
