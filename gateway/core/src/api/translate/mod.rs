//! Translation between the protocols, for an upstream that does not take the client's.
//!
//! A request goes through chat's form, whatever it comes from or goes to. A reply goes through a list of
//! blocks. Texts are moved with their escapes and schemas as they are written, so nothing is decoded.

mod call_ids;
mod reply;
mod request;
mod tool_names;

pub use self::reply::{Counts, Translation};
pub use self::request::{Destination, Translated, request, switch_reasoning};

#[cfg(test)]
mod tests;
