//! A validating JSON scanner that tells where each value lies.
//!
//! `serde_json` cannot give the position of a member's name, which a splice needs, and it skips
//! values without a depth limit. The tests hold this scanner to the same verdicts as `serde_json`.

use std::borrow::Cow;

use multiversion::multiversion;

use super::value::{Kind, Value};

/// Deeper than any reply an engine sends, and shallow enough for the stack.
const REPLY_DEPTH: u32 = 256;

const BLOCK: usize = 64;

pub struct Scanner<'a> {
    bytes: &'a [u8],
    at: usize,
    depth_left: u32,
    allow_non_finite: bool,
    unicode_escapes: usize,
}

/// An object's member, seen before its value.
pub struct Member<'a> {
    /// The name with its escapes decoded, since that is how an engine reads it.
    pub name: Cow<'a, [u8]>,
    pub quoted_name: Value<'a>,
    /// The position of the name's opening quote.
    pub start: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JsonError {
    #[error("expected {expected} at byte {at}")]
    Syntax { at: usize, expected: &'static str },
    #[error("nested too deeply at byte {at}")]
    TooDeep { at: usize },
}

impl<'a> Scanner<'a> {
    /// A scanner that takes exactly the grammar of RFC 8259.
    pub fn strict(bytes: &'a [u8], max_depth: u32) -> Self {
        Scanner { bytes, at: 0, depth_left: max_depth, allow_non_finite: false, unicode_escapes: 0 }
    }

    /// A scanner that also takes `NaN` and `Infinity`, which engines written in Python emit.
    pub fn for_reply(bytes: &'a [u8]) -> Self {
        Scanner { allow_non_finite: true, ..Scanner::strict(bytes, REPLY_DEPTH) }
    }

    pub(super) fn with_depth(self, depth_left: u32) -> Self {
        Scanner { depth_left, ..self }
    }

    pub fn starting_at(self, position: usize) -> Self {
        Scanner { at: position.min(self.bytes.len()), ..self }
    }

    pub fn position(&self) -> usize {
        self.at
    }

    /// How many `\uXXXX` escapes have been passed so far.
    pub fn unicode_escapes(&self) -> usize {
        self.unicode_escapes
    }

    /// Moves to the next value and tells its kind by its first byte.
    pub fn peek(&mut self) -> Result<Kind, JsonError> {
        self.next_byte().map(Kind::starting_with).ok_or_else(|| self.expected("a value"))
    }

    /// Passes over the next value, checking it.
    #[inline]
    pub fn value(&mut self) -> Result<Value<'a>, JsonError> {
        let kind = self.peek()?;
        let start = self.at;
        match kind {
            Kind::String => _ = self.string()?,
            other => self.pass_unquoted(other)?,
        }
        Ok(self.since(start))
    }

    fn pass_unquoted(&mut self, kind: Kind) -> Result<(), JsonError> {
        match kind {
            Kind::Object => self.object(|scanner, _| scanner.skip())?,
            Kind::Array => self.array(Self::skip)?,
            Kind::Number => self.number()?,
            _ if self.take(b"null") || self.take(b"true") || self.take(b"false") => {}
            _ => return Err(self.expected("a value")),
        }
        Ok(())
    }

    pub fn skip(&mut self) -> Result<(), JsonError> {
        self.value().map(drop)
    }

    /// Runs `read`, which must pass over one value, and returns that value.
    pub fn capture<E: From<JsonError>>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<Value<'a>, E> {
        self.peek()?;
        let start = self.at;
        read(self)?;
        Ok(self.since(start))
    }

    /// Reads an object. `each` must pass over the member's value.
    pub fn object<E: From<JsonError>>(
        &mut self,
        mut each: impl FnMut(&mut Self, Member<'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut more = self.open(b'{', b'}', "an object")?;
        while more {
            let member = self.member()?;
            each(self, member)?;
            more = self.separator(b'}', "',' or '}'")?;
        }
        self.depth_left += 1;
        Ok(())
    }

    /// Reads what is left of the outermost object, from the end of one of its members.
    pub fn rest_of_object<E: From<JsonError>>(
        &mut self,
        mut each: impl FnMut(&mut Self, Member<'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.depth_left = self.depth_left.saturating_sub(1);
        while self.separator(b'}', "',' or '}'")? {
            let member = self.member()?;
            each(self, member)?;
        }
        Ok(())
    }

    /// Reads an array. `each` must pass over one item.
    pub fn array<E: From<JsonError>>(
        &mut self,
        mut each: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut more = self.open(b'[', b']', "an array")?;
        while more {
            each(self)?;
            more = self.separator(b']', "',' or ']'")?;
        }
        self.depth_left += 1;
        Ok(())
    }

    /// Like [`Scanner::object`], but a value of another kind is passed over.
    pub fn if_object<E: From<JsonError>>(
        &mut self,
        each: impl FnMut(&mut Self, Member<'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.peek()? == Kind::Object { self.object(each) } else { Ok(self.skip()?) }
    }

    /// Like [`Scanner::array`], but a value of another kind is passed over.
    pub fn if_array<E: From<JsonError>>(
        &mut self,
        each: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.peek()? == Kind::Array { self.array(each) } else { Ok(self.skip()?) }
    }

    /// Checks that only white space is left.
    pub fn finish(&mut self) -> Result<(), JsonError> {
        match self.next_byte() {
            None => Ok(()),
            Some(_) => Err(self.expected("the end of the text")),
        }
    }

    fn since(&self, start: usize) -> Value<'a> {
        Value(&self.bytes[start..self.at])
    }

    #[cold]
    fn expected(&self, expected: &'static str) -> JsonError {
        JsonError::Syntax { at: self.at, expected }
    }

    fn next_byte(&mut self) -> Option<u8> {
        loop {
            match *self.bytes.get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    fn take(&mut self, word: &[u8]) -> bool {
        let found = self.bytes[self.at..].starts_with(word);
        if found {
            self.at += word.len();
        }
        found
    }

    fn take_punctuation(&mut self, byte: u8) -> bool {
        let found = self.next_byte() == Some(byte);
        self.at += usize::from(found);
        found
    }

    /// Enters a container and tells whether it has a first entry.
    fn open(&mut self, open: u8, close: u8, name: &'static str) -> Result<bool, JsonError> {
        if !self.take_punctuation(open) {
            return Err(self.expected(name));
        }
        self.depth_left =
            self.depth_left.checked_sub(1).ok_or(JsonError::TooDeep { at: self.at - 1 })?;
        Ok(!self.take_punctuation(close))
    }

    /// Passes what follows an entry and tells whether another comes.
    fn separator(&mut self, close: u8, name: &'static str) -> Result<bool, JsonError> {
        if self.take_punctuation(b',') {
            Ok(true)
        } else if self.take_punctuation(close) {
            Ok(false)
        } else {
            Err(self.expected(name))
        }
    }

    /// Most of a chunk is names, and they seldom have escapes or white space.
    #[inline]
    fn member(&mut self) -> Result<Member<'a>, JsonError> {
        let start = self.at;
        if let [b'"', rest @ ..] = &self.bytes[start..]
            && let (name, [b'"', b':', ..]) = rest.split_at(plain_text_len(rest))
        {
            self.at += name.len() + 3;
            let quoted_name = Value(&self.bytes[start..self.at - 1]);
            return Ok(Member { name: name.into(), quoted_name, start });
        }
        self.any_member()
    }

    #[inline(never)]
    fn any_member(&mut self) -> Result<Member<'a>, JsonError> {
        if self.next_byte() != Some(b'"') {
            return Err(self.expected("a field name in double quotes"));
        }
        let start = self.at;
        let has_escapes = self.string()?;
        let quoted_name = self.since(start);
        if !self.take_punctuation(b':') {
            return Err(self.expected("':'"));
        }
        let name = match has_escapes.then(|| quoted_name.as_str()).flatten() {
            Some(decoded) => Cow::Owned(decoded.into_owned().into_bytes()),
            None => Cow::Borrowed(quoted_name.inner()),
        };
        Ok(Member { name, quoted_name, start })
    }

    /// Passes a string and tells whether it has escapes.
    #[inline(always)]
    fn string(&mut self) -> Result<bool, JsonError> {
        self.at += 1 + plain_text_len(&self.bytes[self.at + 1..]);
        if self.bytes.get(self.at) == Some(&b'"') {
            self.at += 1;
            return Ok(false);
        }
        self.string_from_an_escape().map(|()| true)
    }

    fn string_from_an_escape(&mut self) -> Result<(), JsonError> {
        let mut next_try = self.at + BLOCK;
        loop {
            if self.at >= next_try {
                self.at += common_text_len(&self.bytes[self.at..]);
                self.at += plain_text_len(&self.bytes[self.at..]);
                next_try = self.at + BLOCK;
            }
            self.at += match self.bytes[self.at..] {
                [b'"', ..] => {
                    self.at += 1;
                    return Ok(());
                }
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => {
                    self.unicode_escapes += 1;
                    6
                }
                [b'\\', ..] => return Err(self.expected("a valid escape")),
                [] => return Err(self.expected("a closing quote")),
                _ => return Err(self.expected("an escape in place of a control character")),
            };
            self.at += plain_text_len(&self.bytes[self.at..]);
        }
    }

    fn number(&mut self) -> Result<(), JsonError> {
        self.take(b"-");
        if !self.take(b"0") && !self.digits() {
            let non_finite = self.allow_non_finite && (self.take(b"NaN") || self.take(b"Infinity"));
            return if non_finite { Ok(()) } else { Err(self.expected("a value")) };
        }
        if self.take(b".") && !self.digits() {
            return Err(self.expected("a digit"));
        }
        if self.take(b"e") || self.take(b"E") {
            let _signed = self.take(b"+") || self.take(b"-");
            if !self.digits() {
                return Err(self.expected("a digit"));
            }
        }
        Ok(())
    }

    fn digits(&mut self) -> bool {
        let count = self.bytes[self.at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        count > 0
    }
}

/// How far whole blocks hold only plain text and the escapes that prose and code are full of. It never
/// ends within an escape.
///
/// Where no backslash follows another, each byte can be judged by the one before it. That has no
/// branches, so the compiler does it with vectors.
#[multiversion(targets("x86_64+avx2"))]
fn common_text_len(bytes: &[u8]) -> usize {
    if bytes.first().is_none_or(|&byte| byte == b'"' || byte < 0x20) {
        return 0;
    }
    let mut last = 0;
    while let Some(window) = bytes[last..].first_chunk::<{ BLOCK + 1 }>() {
        let mut rare = 0;
        for (&before, &byte) in window[..BLOCK].iter().zip(&window[1..]) {
            let is_escaped = before == b'\\';
            let is_quote = byte == b'"';
            let is_common = is_quote | (byte == b'n') | (byte == b't') | (byte == b'r');
            rare |= u8::from((is_escaped & !is_common) | (!is_escaped & is_quote) | (byte < 0x20));
        }
        if rare != 0 {
            break;
        }
        last += BLOCK;
    }
    last + usize::from(bytes[last] != b'\\')
}

/// The number of bytes before the first quote, backslash or control character.
///
/// Prompts are most of what the gateway reads, so this tests eight bytes at a time: subtracting
/// from every byte of a word sets the top bit of the first byte that was smaller.
#[inline(always)]
fn plain_text_len(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 0xff;
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word & (ONES * 0x80);
    let equal = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);

    let (words, tail) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let special = below(word, 0x20) | equal(word, b'"') | equal(word, b'\\');
        if special != 0 {
            return index * 8 + special.trailing_zeros() as usize / 8;
        }
    }
    let plain = |byte: &&u8| **byte >= 0x20 && **byte != b'"' && **byte != b'\\';
    words.len() * 8 + tail.iter().take_while(plain).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scan(text: &[u8], depth: u32) -> Result<(), JsonError> {
        let mut scanner = Scanner::strict(text, depth);
        scanner.skip()?;
        scanner.finish()
    }

    #[test]
    fn agrees_with_serde_json_on_mutated_documents() {
        let seed = r#"{"a":[1,-0.5,2e10,3.25E-2,true,false,null], "long enough text\u00e9" : "日本\n\"x\\ and more","o":{"e":[],"f":{}}}"#;
        let alphabet = b"{}[]\":,\\ \n\t\x01-+.0019eEutfn";
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..30_000 {
            let mut text = seed.as_bytes().to_vec();
            for _ in 0..random.usize(1..3) {
                let at = random.usize(..text.len());
                let byte = alphabet[random.usize(..alphabet.len())];
                match random.u8(..3) {
                    0 => text[at] = byte,
                    1 => text.insert(at, byte),
                    _ => drop(text.remove(at)),
                }
            }
            let Ok(text) = String::from_utf8(text) else { continue };
            let theirs = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
            assert_eq!(scan(text.as_bytes(), 16).is_ok(), theirs, "{text}");
            accepted += usize::from(theirs);
        }
        assert!(accepted > 1_000, "the mutations leave too few valid documents: {accepted}");
    }

    #[test]
    fn agrees_with_serde_json_on_long_strings() {
        let common = ["word ", "n", "é", "\\n", "\\\"", "\\t"];
        let rare = ["\\\\", "\\u00e9", "\\/", "\\", "\"", "\\x", "\n", "\\u12", "\",\""];
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(3), 0);
        for _ in 0..5_000 {
            let piece = |_| {
                let kind = if random.u8(..80) == 0 { &rare[..] } else { &common };
                kind[random.usize(..kind.len())]
            };
            let text = format!("[\"{}\"]", (0..200).map(piece).collect::<String>());
            let theirs = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
            assert_eq!(scan(text.as_bytes(), 16).is_ok(), theirs, "{text}");
            accepted += usize::from(theirs);
        }
        assert!((1_000..4_000).contains(&accepted), "{accepted} of the strings are valid");
    }

    #[test]
    fn depth_is_limited_exactly() {
        let nested = |depth| ["[".repeat(depth), "]".repeat(depth)].concat().into_bytes();
        assert_eq!(scan(&nested(128), 128), Ok(()));
        assert_eq!(scan(&nested(129), 128), Err(JsonError::TooDeep { at: 128 }));
        assert_eq!(scan(&nested(1_000_000), 128), Err(JsonError::TooDeep { at: 128 }));
    }

    #[test]
    fn only_replies_may_hold_non_finite_numbers() {
        let text = b"[NaN,-Infinity,Infinity]";
        assert!(scan(text, 4).is_err());
        assert_eq!(Scanner::for_reply(text).value().map(Value::raw), Ok(&text[..]));
        assert_eq!(Scanner::for_reply(b"NaN").value().unwrap().as_f64(), None);
    }

    #[test]
    fn member_names_are_decoded() {
        let mut names = Vec::new();
        Scanner::strict(br#"{"\u006dodel":1,"n":2}"#, 4)
            .object(|scanner, member| {
                names.push((member.name.into_owned(), member.start));
                scanner.skip()
            })
            .unwrap();
        assert_eq!(names, [(b"model".to_vec(), 1), (b"n".to_vec(), 16)]);
    }
}
