//! Why a model cannot be served.

use std::fmt::Display;
use std::path::Path;

/// One message for the operator, which names the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(pub(crate) String);

/// How every message of that kind starts.
pub(crate) const LACK_OF_MEMORY: &str = "there is too little memory";

pub(crate) const LESS_MEMORY: &str = "choose a smaller model, quant, context or kv_tokens";

impl LoadError {
    pub fn is_lack_of_memory(&self) -> bool {
        self.0.starts_with(LACK_OF_MEMORY)
    }
}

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
        LoadError(match error {
            tacho_kernels::Error::OutOfMemory(_) => {
                format!("{LACK_OF_MEMORY}: {error}; {LESS_MEMORY}")
            }
            _ => error.to_string(),
        })
    }
}

impl From<tacho_text::Error> for LoadError {
    fn from(error: tacho_text::Error) -> Self {
        LoadError(error.to_string())
    }
}

impl From<std::io::Error> for LoadError {
    fn from(error: std::io::Error) -> Self {
        LoadError(error.to_string())
    }
}
