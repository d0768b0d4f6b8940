//! An object's members as a list that can be edited and written again. Their values are not decoded.

use std::borrow::Cow;

use super::{JsonError, Value, quoted};

/// A member takes many times its own size in the list, so their number has a bound.
const MAX_MEMBERS: usize = 1_024;

#[derive(Clone, Debug, Default)]
pub struct Fields<'a>(Vec<(String, Cow<'a, [u8]>)>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FieldsError {
    #[error(transparent)]
    Json(#[from] JsonError),
    #[error("an object has more than {MAX_MEMBERS} fields")]
    TooMany,
}

impl<'a> Fields<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Fields<'a>, FieldsError> {
        let members = Value::object_in(json)?.members().take(MAX_MEMBERS + 1);
        let members: Vec<_> = members
            .map(|(name, value)| (String::from_utf8_lossy(&name).into_owned(), value.raw().into()))
            .collect();
        if members.len() > MAX_MEMBERS { Err(FieldsError::TooMany) } else { Ok(Fields(members)) }
    }

    /// A member that is not there reads as null. Of two with one name, the later counts.
    pub fn get(&self, name: &str) -> Value<'_> {
        self.0.iter().rfind(|(known, _)| known == name).map_or(Value::NULL, |(_, json)| Value(json))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.0.iter().map(|(name, json)| (name.as_str(), Value(json)))
    }

    /// Removes every member of that name, and returns the JSON of the last.
    pub fn take(&mut self, name: &str) -> Option<Cow<'a, [u8]>> {
        self.0.extract_if(.., |(known, _)| known == name).last().map(|(_, json)| json)
    }

    /// `json` must be one well-formed value, with no white space around it.
    pub fn set(&mut self, name: &str, json: impl Into<Vec<u8>>) {
        self.put(name, Cow::Owned(json.into()));
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        if let Some(json) = self.take(from) {
            self.put(to, json);
        }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let size: usize = self.0.iter().map(|(name, json)| name.len() + json.len() + 4).sum();
        let mut out = Vec::with_capacity(size + 2);
        out.push(b'{');
        for (position, (name, json)) in self.0.iter().enumerate() {
            let comma: &[u8] = if position == 0 { b"" } else { b"," };
            for piece in [comma, quoted(name).as_bytes(), b":", json] {
                out.extend_from_slice(piece);
            }
        }
        out.push(b'}');
        out
    }

    fn put(&mut self, name: &str, json: Cow<'a, [u8]>) {
        self.take(name);
        self.0.push((name.to_owned(), json));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_reach_every_spelling_of_a_name_and_leave_other_values_as_written() {
        let json = br#"{"a":1, "\u0061":2, "keep":[1.0, "\u00e9"], "b":null}"#;
        let mut fields = Fields::parse(json).unwrap();
        assert_eq!(fields.get("a").as_i64(), Some(2));
        fields.rename("a", "c");
        fields.set("b", "true");
        assert_eq!(fields.to_vec(), br#"{"keep":[1.0, "\u00e9"],"c":2,"b":true}"#);
    }
}
