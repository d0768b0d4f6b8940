//! Tacho: an OpenAI-compatible LLM gateway that measures every request.
//!
//! `docs/architecture.md` maps the modules and follows one request through them.

mod admin;
pub mod cli;
mod clock;
mod cluster;
mod config;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod net;
mod proxy;
mod server;
mod telemetry;
mod upstream;
