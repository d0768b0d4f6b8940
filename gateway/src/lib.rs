//! Tacho: an OpenAI-compatible LLM gateway that measures every request.
//!
//! `docs/architecture.md` maps the modules and follows one request through them.

pub mod config;
pub mod meter;
pub mod protocol;
