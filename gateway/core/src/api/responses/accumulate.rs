//! Makes a blocking response of a stream's events.

use crate::api::reply::Malformed;
use crate::wire::json::{Value, quoted};

/// The last event has the whole response. Some servers leave its `output` empty, having sent each item.
#[derive(Default)]
pub struct ResponseAccumulator {
    /// The finished items, with commas between them.
    items: Vec<u8>,
    whole: Vec<u8>,
}

impl ResponseAccumulator {
    pub fn add(&mut self, json: &[u8]) -> Result<(), Malformed> {
        let [kind, item, response] = Value::object_in(json)?.pick(["type", "item", "response"]);
        match kind.inner() {
            b"response.output_item.done" => {
                if !self.items.is_empty() {
                    self.items.push(b',');
                }
                self.items.extend_from_slice(item.raw());
            }
            b"response.completed" | b"response.incomplete" => {
                let items = std::mem::take(&mut self.items);
                self.whole = if items.is_empty() || response.get("output").is_truthy() {
                    response.raw().into()
                } else {
                    with_output(response, &items)
                };
            }
            _ => {}
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.items.len() + self.whole.len()
    }

    pub fn finish(self) -> Vec<u8> {
        self.whole
    }
}

fn with_output(response: Value<'_>, items: &[u8]) -> Vec<u8> {
    let mut json = vec![b'{'];
    for (name, value) in response.members().filter(|(name, _)| **name != *b"output") {
        json.extend(
            [quoted(&String::from_utf8_lossy(&name)).as_bytes(), b":", value.raw(), b","].concat(),
        );
    }
    [&json, br#""output":["#.as_slice(), items, b"]}"].concat()
}
