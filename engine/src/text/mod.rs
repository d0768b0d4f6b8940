//! Between text and tokens, in both directions.

mod detokenizer;
mod grammar;
mod markup;
mod template;
mod vocabulary;

pub(crate) use self::detokenizer::Detokenizer;
pub(crate) use self::grammar::{Constraint, GRAMMAR_STACK_BYTES, Grammars, OutputFormat, Tool};
pub(crate) use self::markup::{CallStyle, OutputParser, Piece, ReasoningTags};
pub(crate) use self::template::{
    CallHistory, Reasoning, Template, TemplateSources, Templates, ToolSupport, spaced_json,
};
pub(crate) use self::vocabulary::{TooLong, Vocabulary};
