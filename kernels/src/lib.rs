//! The arithmetic of Tacho's engine.
//!
//! A model is written once, over [`Device`]. [`Cpu`] is the fast implementation, and [`Reference`]
//! the plain one that [`check`] holds any other to.

pub mod check;
pub mod cpu;
mod device;
pub mod formats;
mod reference;

pub use self::cpu::Cpu;
pub use self::device::{Attention, Batch, Device, Error, Finish, Norm, PAGE_TOKENS, Run};
pub use self::reference::Reference;
