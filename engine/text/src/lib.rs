//! Between text and tokens, in both directions.
//!
//! A [`Template`] makes a chat's prompt, and the [`Vocabulary`] its tokens. A [`Constraint`] says
//! which tokens may follow. The [`Detokenizer`] makes text of those that did, and the
//! [`OutputParser`] tells reasoning and calls from the rest.

mod detokenizer;
mod error;
mod formats;
mod grammar;
mod parser;
mod schema;
mod template;
mod tokenizer;
mod vocabulary;

pub use self::detokenizer::Detokenizer;
pub use self::error::Error;
pub use self::grammar::{Constraint, GRAMMAR_STACK_BYTES, Grammars, OutputFormat, Tool};
pub use self::parser::{OutputParser, Piece};
pub use self::template::{Chat, Effort, Prompt, PromptError, Template, TemplateSources, Templates};
pub use self::tokenizer::gguf::GgufMetadata;
pub use self::vocabulary::{TooLong, Vocabulary};

#[cfg(test)]
mod testing;
