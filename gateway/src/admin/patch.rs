//! Bodies in which a field that is left out differs from one that is null.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer};

/// A field that may be left out. It needs `#[serde(default)]`.
pub(super) struct Given<T>(pub Option<T>);

impl<T> Given<T> {
    /// A field that was left out changes nothing.
    pub fn set(self, setting: &mut T) {
        if let Some(value) = self.0 {
            *setting = value;
        }
    }
}

impl<T> Given<Option<T>> {
    /// Null puts the setting back to its default.
    pub fn set_or_clear<S: Default>(self, setting: &mut S, value: impl FnOnce(T) -> S) {
        Given(self.0.map(|given| given.map(value).unwrap_or_default())).set(setting);
    }
}

/// The schema of a body that creation and patching share, as one of them takes it.
pub(super) fn narrowed<T: JsonSchema>(
    generator: &mut SchemaGenerator,
    required: &[&str],
    without: &[&str],
) -> Schema {
    let mut schema = T::json_schema(generator);
    if let Some(fields) =
        schema.get_mut("properties").and_then(|properties| properties.as_object_mut())
    {
        fields.retain(|name, _| !without.contains(&name.as_str()));
    }
    if !required.is_empty() {
        schema.insert("required".into(), required.into());
    }
    schema
}

impl<T> Default for Given<T> {
    fn default() -> Self {
        Given(None)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Given<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(|value| Given(Some(value)))
    }
}

impl<T: JsonSchema> JsonSchema for Given<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}
