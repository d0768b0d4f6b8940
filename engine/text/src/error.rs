//! Why a model's tokeniser or chat template cannot be used.

/// One message for the operator, which names the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

pub(crate) type Result<T> = std::result::Result<T, Error>;
