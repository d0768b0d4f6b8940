//! Between text and tokens, in both directions.

mod detokenizer;
mod error;
mod grammar;
mod markup;
mod template;
mod tokenizer;
mod vocabulary;

pub use self::detokenizer::Detokenizer;
pub use self::error::Error;
pub use self::grammar::{Constraint, GRAMMAR_STACK_BYTES, Grammars, OutputFormat, Tool};
pub use self::markup::{CallStyle, OutputParser, Piece, ReasoningTags};
pub use self::template::{
    CallHistory, Reasoning, Template, TemplateSources, Templates, ToolSupport, spaced_json,
};
pub use self::tokenizer::gguf::GgufMetadata;
pub use self::vocabulary::{TooLong, Vocabulary};

#[cfg(test)]
mod testing;
