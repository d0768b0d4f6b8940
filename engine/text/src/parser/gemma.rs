//! Gemma 4's arguments: JSON's structure, with bare keys, and strings that are not escaped.

use serde_json::Value;

use super::arguments::{literal, read_raw_string};
use super::skip_blanks;
use crate::formats::{GEMMA_4, GEMMA_QUOTE};

/// The model now and then writes plain quotes too.
const QUOTES: [&str; 3] = [GEMMA_QUOTE, "\"", "'"];

#[derive(Clone, Default)]
pub(super) struct GemmaArguments {
    /// What closes each open object or list, the innermost last.
    closers: Vec<char>,
    expects_key: bool,
    /// What ends the string that is being read.
    quote: Option<&'static str>,
}

impl GemmaArguments {
    /// The first call must have the opening brace.
    pub fn read(&mut self, held: &mut String, json: &mut String) -> bool {
        while self.step(held, json).is_some() {
            if self.closers.is_empty() {
                return true;
            }
        }
        false
    }

    /// Reads a sign, a word or the rest of a string. `None` if that needs more text.
    fn step(&mut self, held: &mut String, json: &mut String) -> Option<()> {
        if let Some(quote) = self.quote {
            read_raw_string(held, "", quote, json).then_some(())?;
            self.quote = None;
            return Some(());
        }
        skip_blanks(held);
        let first = held.chars().next()?;
        let length = match first {
            '{' | '[' => {
                json.push(first);
                self.closers.push(if first == '{' { '}' } else { ']' });
                self.expects_key = first == '{';
                1
            }
            '}' | ']' => {
                json.extend(self.closers.pop());
                1
            }
            ',' | ':' => {
                json.extend([first, ' ']);
                self.expects_key = first == ',' && self.closers.last() == Some(&'}');
                1
            }
            _ if held.starts_with(GEMMA_4.close) => {
                json.extend(self.closers.drain(..).rev());
                0
            }
            _ => self.read_word_or_quote(held, json)?,
        };
        held.drain(..length);
        Some(())
    }

    /// Gives the length of what it has read.
    fn read_word_or_quote(&mut self, held: &str, json: &mut String) -> Option<usize> {
        if let Some(quote) = QUOTES.into_iter().find(|quote| held.starts_with(quote)) {
            json.push('"');
            self.quote = Some(quote);
            return Some(quote.len());
        }
        let sign =
            held.find(|letter| ",}]".contains(letter) || (self.expects_key && letter == ':'));
        let length = sign.into_iter().chain(held.find(GEMMA_4.close)).min()?;
        let word = held[..length].trim_end();
        match literal(word).filter(|_| !self.expects_key) {
            Some(Value::Number(_)) => *json += word,
            value => *json += &value.unwrap_or(word.into()).to_string(),
        }
        Some(length)
    }
}
