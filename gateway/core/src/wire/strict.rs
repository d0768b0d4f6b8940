//! Reads JSON as JSON Schema does, where serde by itself would differ.

use std::fmt;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// The largest integer that every JSON reader keeps exactly.
pub const MAX_COUNT: i64 = (1 << 53) - 1;

/// An integer within bounds. `600.0` is one, as some languages write every number so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Whole<const MIN: i64, const MAX: i64>(pub i64);

/// serde would take a list for a struct, field by field.
pub struct Object<T>(pub T);

impl<const MIN: i64, const MAX: i64> Whole<MIN, MAX> {
    pub fn size(self) -> u64 {
        self.0.unsigned_abs()
    }
}

impl<const MIN: i64, const MAX: i64> TryFrom<f64> for Whole<MIN, MAX> {
    type Error = String;

    fn try_from(number: f64) -> Result<Self, String> {
        (number.fract() == 0.0 && (MIN as f64..=MAX as f64).contains(&number))
            .then_some(Whole(number as i64))
            .ok_or_else(|| format!("expected an integer from {MIN} to {MAX}"))
    }
}

impl<const MIN: i64, const MAX: i64> JsonSchema for Whole<MIN, MAX> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        format!("Whole_{MIN}_{MAX}").into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "integer", "minimum": MIN, "maximum": MAX})
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ObjectVisitor(PhantomData)).map(Object)
    }
}

struct ObjectVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ObjectVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<T, A::Error> {
        T::deserialize(MapAccessDeserializer::new(members))
    }
}
