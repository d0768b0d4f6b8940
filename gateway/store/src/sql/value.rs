//! What stands in a column, in either database.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tacho_core::meter::time::Timestamp;

use super::Result;
use crate::StoreError;

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
}

/// Stands in a column as its JSON.
pub struct Json<T>(pub T);

pub trait Row {
    /// `None` if there is no such column, or it is of a type that the store does not use.
    fn value(&self, column: usize) -> Option<Value<'_>>;
}

pub trait FromValue: Sized {
    fn from_value(value: Value<'_>) -> Option<Self>;
}

pub trait FromRow: Sized {
    fn from_row(row: &dyn Row) -> Result<Self>;
}

/// The values of a statement's parameters.
macro_rules! values {
    ($($value:expr),* $(,)?) => { [$($crate::sql::Value::from($value)),*] };
}
pub(crate) use values;

impl dyn Row + '_ {
    pub fn get<T: FromValue>(&self, column: usize) -> Result<T> {
        self.value(column).and_then(T::from_value).ok_or(StoreError::Unreadable(column))
    }

    pub fn text(&self, column: usize) -> Result<Cow<'_, str>> {
        match self.value(column) {
            Some(Value::Text(text)) => Ok(text),
            _ => Err(StoreError::Unreadable(column)),
        }
    }

    /// The row's first columns.
    pub fn take<T: FromRow>(&self) -> Result<T> {
        T::from_row(self)
    }
}

impl Value<'_> {
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Value::Null => Value::Null,
            Value::Integer(number) => Value::Integer(number),
            Value::Real(number) => Value::Real(number),
            Value::Text(text) => Value::Text(text.into_owned().into()),
            Value::Blob(bytes) => Value::Blob(bytes.into_owned().into()),
        }
    }
}

macro_rules! to_value {
    ($($kind:ty: |$given:ident| $value:expr;)*) => {$(
        impl<'a> From<$kind> for Value<'a> {
            fn from($given: $kind) -> Self {
                $value
            }
        }
    )*};
}

to_value! {
    i64: |given| Value::Integer(given);
    u32: |given| Value::Integer(given.into());
    u16: |given| Value::Integer(given.into());
    bool: |given| Value::Integer(given.into());
    f64: |given| Value::Real(given);
    Timestamp: |given| Value::Integer(given.unix_us());
    String: |given| Value::Text(given.into());
    &'a str: |given| Value::Text(given.into());
    &'a String: |given| Value::Text(given.into());
    &'a Arc<str>: |given| Value::Text(Cow::Borrowed(given));
    &'a [u8; 32]: |given| Value::Blob(Cow::Borrowed(given));
    &'a Option<String>: |given| given.as_ref().into();
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Value::Null, Into::into)
    }
}

impl<T: Serialize> From<Json<T>> for Value<'_> {
    fn from(Json(data): Json<T>) -> Self {
        serde_json::to_string(&data).expect("what is stored is plain data").into()
    }
}

macro_rules! from_value {
    ($($kind:ty: $variant:ident($given:ident) => $result:expr;)*) => {$(
        impl FromValue for $kind {
            fn from_value(value: Value<'_>) -> Option<Self> {
                if let Value::$variant($given) = value { $result } else { None }
            }
        }
    )*};
}

from_value! {
    i64: Integer(given) => Some(given);
    u32: Integer(given) => given.try_into().ok();
    u16: Integer(given) => given.try_into().ok();
    bool: Integer(given) => Some(given != 0);
    f64: Real(given) => Some(given);
    Timestamp: Integer(given) => Some(Timestamp::from_unix_us(given));
    String: Text(given) => Some(given.into());
    Arc<str>: Text(given) => Some(given.into());
    [u8; 32]: Blob(given) => given.as_ref().try_into().ok();
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value<'_>) -> Option<Self> {
        if value == Value::Null { Some(None) } else { T::from_value(value).map(Some) }
    }
}

impl<T: DeserializeOwned> FromValue for Json<T> {
    fn from_value(value: Value<'_>) -> Option<Self> {
        let Value::Text(text) = value else { return None };
        serde_json::from_str(&text).ok().map(Json)
    }
}

impl FromValue for Value<'static> {
    fn from_value(value: Value<'_>) -> Option<Self> {
        Some(value.into_owned())
    }
}

macro_rules! from_row {
    ($(($($kind:ident $column:tt),*))*) => {$(
        impl<$($kind: FromValue),*> FromRow for ($($kind,)*) {
            fn from_row(row: &dyn Row) -> Result<Self> {
                Ok(($(row.get($column)?,)*))
            }
        }
    )*};
}

from_row! {
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
