//! The APIs that clients and upstreams speak: requests, replies, errors, translation, and each engine's dialect.

pub mod accumulator;
mod calls;
pub mod conversation;
pub mod counts;
pub mod dialect;
pub mod endpoint;
pub mod error;
pub mod estimate;
pub mod extras;
pub mod fault;
pub mod fit_check;
pub mod headers;
pub mod injected_filter;
mod messages;
pub mod pattern;
mod prompt;
pub mod reader;
pub mod reassemble;
pub mod reply;
pub mod request;
pub mod responses;
pub mod rewrite;
mod sealed;
mod tools;
pub mod translate;
pub mod workarounds;
