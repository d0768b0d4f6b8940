//! The arithmetic of Tacho's engine.
//!
//! A model is written once, over [`Device`]. [`Cpu`] and [`Cuda`] are the fast implementations, and
//! [`Reference`] the plain one that [`check`] holds them to.

pub mod check;
pub mod cpu;
pub mod cuda;
mod device;
pub mod formats;
mod reference;

pub use self::cpu::Cpu;
pub use self::cuda::Cuda;
pub use self::device::{
    Attention, Batch, Device, Epilogue, Error, Norm, Output, PAGE_TOKENS, Run, SamplingParams,
};
pub use self::reference::Reference;
