//! A JSON value that has been checked but not decoded.

use std::borrow::Cow;

/// The bytes of one well-formed JSON value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a>(pub(super) &'a [u8]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Object,
    Array,
    String,
    Number,
    Bool,
    Null,
}

impl Kind {
    pub(super) fn starting_with(byte: u8) -> Kind {
        match byte {
            b'{' => Kind::Object,
            b'[' => Kind::Array,
            b'"' => Kind::String,
            b't' | b'f' => Kind::Bool,
            b'n' => Kind::Null,
            _ => Kind::Number,
        }
    }

    /// The kind as an error message names it.
    pub fn described(self) -> &'static str {
        match self {
            Kind::Object => "an object",
            Kind::Array => "an array",
            Kind::String => "a string",
            Kind::Number => "a number",
            Kind::Bool => "a boolean",
            Kind::Null => "null",
        }
    }
}

impl<'a> Value<'a> {
    pub fn raw(self) -> &'a [u8] {
        self.0
    }

    pub fn kind(self) -> Kind {
        self.0.first().map_or(Kind::Null, |&byte| Kind::starting_with(byte))
    }

    pub fn is_null(self) -> bool {
        self.kind() == Kind::Null
    }

    /// False for `null`, `false`, `0` and the empty string, array and object.
    pub fn is_truthy(self) -> bool {
        match self.kind() {
            Kind::Null => false,
            Kind::Bool => self.0 == b"true",
            Kind::Number => self.as_f64() != Some(0.0),
            Kind::String => !self.inner().is_empty(),
            Kind::Array | Kind::Object => !self.inner().trim_ascii().is_empty(),
        }
    }

    /// What stands between the quotes or brackets, escapes untouched. Empty for other kinds.
    pub fn inner(self) -> &'a [u8] {
        match self.0 {
            [b'"' | b'[' | b'{', inner @ .., _] => inner,
            _ => &[],
        }
    }

    /// The value if it is written as an integer: `64.0` and `1e2` are not.
    pub fn as_i64(self) -> Option<i64> {
        std::str::from_utf8(self.0).ok()?.parse().ok()
    }

    /// The value if it is a finite number.
    pub fn as_f64(self) -> Option<f64> {
        let number: f64 = std::str::from_utf8(self.0).ok()?.parse().ok()?;
        number.is_finite().then_some(number)
    }

    /// The decoded text, if this is a string of valid Unicode.
    pub fn as_str(self) -> Option<Cow<'a, str>> {
        if self.kind() != Kind::String {
            None
        } else if self.0.contains(&b'\\') {
            serde_json::from_slice(self.0).ok().map(Cow::Owned)
        } else {
            std::str::from_utf8(self.inner()).ok().map(Cow::Borrowed)
        }
    }
}
