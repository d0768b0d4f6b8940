//! Edits to a JSON text that leave every other byte as it was.

use std::ops::Range;

use bytes::Bytes;
use smallvec::SmallVec;

/// Replacements of byte ranges that do not overlap.
#[derive(Debug, Default)]
pub struct Splices(SmallVec<[(Range<usize>, Bytes); 4]>);

impl Splices {
    pub fn replace(&mut self, range: Range<usize>, text: impl Into<Bytes>) {
        let after = self.0.partition_point(|(earlier, _)| earlier.start <= range.start);
        self.0.insert(after, (range, text.into()));
    }

    /// Removes one member of an object, from its name to the end of its value, and its comma.
    pub fn remove_member(&mut self, text: &[u8], member: Range<usize>) {
        self.replace(with_comma(text, member), Bytes::new());
    }

    /// The edited text in pieces. Those that are kept share the memory of `text`.
    pub fn apply(self, text: &Bytes) -> Vec<Bytes> {
        let mut pieces = Vec::with_capacity(self.0.len() * 2 + 1);
        let mut kept_from = 0;
        for (range, replacement) in self.0 {
            pieces.push(text.slice(kept_from..range.start));
            pieces.push(replacement);
            kept_from = range.end;
        }
        pieces.push(text.slice(kept_from..));
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }
}

/// Appends `text` to `out`, leaving out some members of one object. `members` is in text order.
pub fn copy_without_members(text: &[u8], members: &[Range<usize>], out: &mut Vec<u8>) {
    let mut kept_from = 0;
    let mut members = members.iter().cloned().peekable();
    while let Some(mut run) = members.next() {
        // Neighbours go as one, or both would claim the comma between them.
        while let Some(next) =
            members.next_if(|next| text[run.end..next.start].trim_ascii() == b",")
        {
            run.end = next.end;
        }
        let removed = with_comma(text, run);
        out.extend_from_slice(&text[kept_from..removed.start]);
        kept_from = removed.end;
    }
    out.extend_from_slice(&text[kept_from..]);
}

/// Widens a member to the comma before it or, for the first member, the one after it.
fn with_comma(text: &[u8], member: Range<usize>) -> Range<usize> {
    let before = text[..member.start].trim_ascii_end();
    let after = text[member.end..].trim_ascii_start();
    if before.ends_with(b",") {
        before.len() - 1..member.end
    } else if after.starts_with(b",") {
        member.start..text.len() - after.len() + 1
    } else {
        member
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::json::{JsonError, Scanner};

    #[test]
    fn any_set_of_members_can_be_removed() {
        let text = br#"{ "a":1 , "b":[2,3],"c":{"d":4} ,"e":"," }"#;
        let mut members = Vec::new();
        Scanner::strict(text, 4)
            .object(|scanner, member| {
                scanner.skip()?;
                members.push((member.name.into_owned(), member.start..scanner.position()));
                Ok::<_, JsonError>(())
            })
            .unwrap();

        for chosen in 0..1 << members.len() {
            let mut expected: serde_json::Map<_, _> = serde_json::from_slice(text).unwrap();
            let mut ranges = Vec::new();
            for (_, (name, range)) in
                members.iter().enumerate().filter(|(i, _)| chosen >> i & 1 == 1)
            {
                expected.remove(std::str::from_utf8(name).unwrap());
                ranges.push(range.clone());
            }
            let mut out = Vec::new();
            copy_without_members(text, &ranges, &mut out);
            assert_eq!(serde_json::from_slice::<serde_json::Map<_, _>>(&out).unwrap(), expected);
        }
    }

    #[test]
    fn splices_apply_in_text_order_and_insertions_in_call_order() {
        let mut splices = Splices::default();
        splices.replace(6..6, ",\"b\":2");
        splices.replace(6..6, ",\"c\":3");
        splices.replace(5..6, "10");
        assert_eq!(splices.apply(&Bytes::from(r#"{"a":1}"#)).concat(), br#"{"a":10,"b":2,"c":3}"#);
    }
}
