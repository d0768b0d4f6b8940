//! Making secrets, and the digests that stand for them.

use std::fmt::Write;

use rand::RngCore;
use rand::rngs::OsRng;

pub type Digest = [u8; 32];

/// A slow password hash would add nothing for 256 random bits, and would cost every request.
pub(super) fn sha256(secret: &[u8]) -> Digest {
    let mut digest = Digest::default();
    digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, secret).as_ref());
    digest
}

/// `prefix` and `BYTES` random bytes in hex.
pub(super) fn random_name<const BYTES: usize>(prefix: &str) -> String {
    let mut bytes = [0; BYTES];
    OsRng.fill_bytes(&mut bytes);
    hex_name(prefix, &bytes)
}

pub(super) fn hex_name(prefix: &str, bytes: &[u8]) -> String {
    bytes.iter().fold(prefix.to_owned(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}
