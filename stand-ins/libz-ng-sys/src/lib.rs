//! Stock zlib under zlib-ng's name: the two have the same interface, and this one needs no cmake.

pub use libz_sys::*;
