//! The routes that say why requests were slow or costly.

pub(super) mod cache_misses;
pub(super) mod capacity;
pub(super) mod costs;
pub(super) mod period;
pub(super) mod request;
pub(super) mod stalls;
mod traffic;
