//! What travels on the wire: JSON, server-sent events, OpenAI's shapes and each engine's dialect.
//!
//! Nothing here touches a socket or a clock.

pub mod api_error;
pub mod buffer_pool;
mod calls;
pub mod conversation;
pub mod counts;
pub mod dialect;
pub mod estimate;
pub mod extras;
pub mod fault;
pub mod fit_check;
pub mod gatherer;
pub mod headers;
pub mod http1;
pub mod injected_filter;
pub mod json;
mod messages;
pub mod pattern;
pub mod plan;
mod prompt;
pub mod reader;
pub mod reassemble;
pub mod reply;
pub mod request;
pub mod responses;
pub mod route;
pub mod schema;
mod sealed;
pub mod sse;
pub mod strict;
mod tools;
pub mod traceparent;
pub mod translate;
pub mod workarounds;
