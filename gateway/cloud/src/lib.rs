//! What Bedrock, Vertex and Azure need beyond an API key: credentials, request signing, paths and stream framing.
//!
//! The crate opens no socket and spawns no task. Its HTTP goes through the caller's [`Transport`], and the caller
//! decides when to refresh a [`Credential`].

pub mod bedrock;
mod credential;
pub mod event_stream;
mod provider;
mod sigv4;
mod transport;
pub mod vertex;

pub use self::credential::{AuthorizeError, Credential};
pub use self::provider::{Cloud, FETCH_TIMEOUT, FetchError, Provider};
pub use self::sigv4::{Signing, body_sha256};
pub use self::transport::{Transport, is_metadata_service};
