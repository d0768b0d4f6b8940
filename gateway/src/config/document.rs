//! A TOML file as the JSON that the admin API takes, with the line of each value for errors.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Number, Value};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{ConfigError, Problem, decode, reworded};

pub struct Document {
    pub json: Value,
    text: String,
    /// Where each value starts, by a path such as `keys[2].limits`.
    offsets: HashMap<String, usize>,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Document, ConfigError> {
        let text = decode(bytes)?;
        let mut offsets = HashMap::new();
        let json = DeTable::parse(&text)
            .map_err(|error| Problem::from_toml(&error, &text))
            .and_then(|table| table_to_json(table.get_ref(), "", &mut offsets))
            .map_err(|problem| problem.located_in(text.as_bytes()))?;
        Ok(Document { json, text: text.into_owned(), offsets })
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        serde_path_to_error::deserialize(&self.json).map_err(|error| {
            let path = error.path().to_string();
            self.error_at(&path, format!("`{path}`: {}", reworded(&error.inner().to_string())))
        })
    }

    /// An error on the line of the value at `path`, or of the nearest one around it.
    pub fn error_at(&self, path: &str, message: String) -> ConfigError {
        let ends = path.match_indices(['.', '[']).map(|(end, _)| end).chain([path.len()]);
        let offset =
            ends.filter_map(|end| self.offsets.get(&path[..end])).next_back().copied().unwrap_or(0);
        Problem::new(offset..offset, message).located_in(self.text.as_bytes())
    }
}

fn table_to_json(
    table: &DeTable<'_>,
    path: &str,
    offsets: &mut HashMap<String, usize>,
) -> Result<Value, Problem> {
    let mut members = Map::new();
    for (key, value) in table {
        let name = key.get_ref();
        let path = if path.is_empty() { name.to_string() } else { format!("{path}.{name}") };
        offsets.insert(path.clone(), key.span().start);
        members.insert(name.to_string(), to_json(value, &path, offsets)?);
    }
    Ok(members.into())
}

fn to_json(
    value: &Spanned<DeValue<'_>>,
    path: &str,
    offsets: &mut HashMap<String, usize>,
) -> Result<Value, Problem> {
    let out_of_range =
        || Problem::new(value.span(), format!("`{path}`: the number is out of range"));
    Ok(match value.get_ref() {
        DeValue::String(text) => text.to_string().into(),
        DeValue::Boolean(flag) => (*flag).into(),
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Integer(number) => {
            i64::from_str_radix(number.as_str(), number.radix()).map_err(|_| out_of_range())?.into()
        }
        DeValue::Float(number) => {
            number.as_str().parse().ok().and_then(Number::from_f64).ok_or_else(out_of_range)?.into()
        }
        DeValue::Table(table) => table_to_json(table, path, offsets)?,
        DeValue::Array(items) => {
            let convert = |(position, item): (usize, &Spanned<DeValue<'_>>)| {
                let path = format!("{path}[{position}]");
                offsets.insert(path.clone(), item.span().start);
                to_json(item, &path, offsets)
            };
            items.iter().enumerate().map(convert).collect::<Result<_, _>>()?
        }
    })
}
