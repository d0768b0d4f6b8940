//! The request path on a paused clock, between a client and upstreams in memory. Every time is exact.

mod deadlines;
mod failover;
mod rig;
mod settlement;
