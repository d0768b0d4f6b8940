//! What engines say of themselves. It describes a whole server, and never a request.

pub mod counters;
pub mod logs;
