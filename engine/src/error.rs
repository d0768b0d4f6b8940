//! Why a model cannot be served.

use std::fmt::Display;
use std::path::Path;

/// One message for the operator, which names the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(pub(crate) String);

pub(crate) type Result<T> = std::result::Result<T, LoadError>;

macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::LoadError(format!($($message)*)))
    };
}

pub(crate) use refuse;

/// Puts the file's name before a cause.
pub(crate) fn in_file<E: Display>(path: &Path) -> impl Fn(E) -> LoadError {
    move |cause| LoadError(format!("{}: {cause}", path.display()))
}

impl From<tacho_kernels::Error> for LoadError {
    fn from(error: tacho_kernels::Error) -> Self {
        LoadError(error.to_string())
    }
}
