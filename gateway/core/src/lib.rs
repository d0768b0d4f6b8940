//! The gateway's decisions, free of I/O: bytes and instants are handed in.
//!
//! The crate depends on no async runtime and no engine, and `clippy.toml` beside its manifest bans clocks and sockets.

#![cfg_attr(
    test,
    allow(clippy::disallowed_methods, reason = "a test needs an instant to start from")
)]

pub mod api;
pub mod explain;
pub mod meter;
pub mod observe;
pub mod pricing;
pub mod quota;
pub mod routing;
pub mod wire;
