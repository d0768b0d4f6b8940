//! Bytes as they travel: JSON scanning and splicing, and the framing of server-sent events.

pub mod buffer_pool;
pub mod json;
mod schema;
pub mod sse;
pub mod strict;
pub mod text;
pub mod traceparent;
