//! Tacho: an OpenAI-compatible LLM gateway that measures every request.
//!
//! `docs/architecture.md` maps the modules and follows one request through them.

mod admin;
mod app;
mod auth;
pub mod cli;
mod clock;
mod cluster;
mod config;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod limits;
mod load_queue;
mod net;
mod oidc;
mod proxy;
mod response;
mod server;
mod telemetry;
mod upstream;
