//! Each source of credentials, against a scripted transport.
//!
//! The crate has no HTTP client but that transport, so no test can reach a metadata service or any other host.

mod aws;
mod azure;
mod google;
mod harness;
