//! The responses that the gateway keeps in memory, on this replica or another.
//!
//! Between replicas an entry passes through Valkey, whose slow log and `MONITOR` show what is published. So it is
//! sealed when it is kept, under a key that follows from its owner and its id, and neither of those is sent.

use std::collections::HashMap;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::digest::{Context, SHA256};
use tacho_core::api::responses::continuation::{self, Kept, Reference};
use tacho_core::api::responses::kept::Name;
use tacho_store::Caller;

use super::Gateway;
use crate::clock;

/// Valkey drops a subscriber that falls 8 MiB behind, and base64 adds a third.
const MAX_ANSWER_BYTES: usize = 6 << 20;

/// Why the responses and items that a request refers to cannot be fetched.
pub enum LookupError {
    /// The first reference that no replica has.
    Missing(Reference),
    /// Together they are larger than the caller allows.
    TooLarge,
}

/// Whose a response is: a key's, or one person's among those who sign in with tokens.
#[derive(Clone)]
pub struct Owner {
    tenant: Arc<str>,
    key_id: Arc<str>,
    person: Option<String>,
}

impl Owner {
    pub fn of(caller: &Caller) -> Owner {
        let person = caller.distinguishing_end_user().map(str::to_owned);
        Owner { tenant: caller.key.tenant.clone(), key_id: caller.key.id.clone(), person }
    }

    fn name(&self, reference: &Reference) -> Name {
        self.digest("name", reference)
    }

    fn digest(&self, purpose: &str, Reference { kind, id }: &Reference) -> [u8; 32] {
        let mut digest = Context::new(&SHA256);
        for part in
            [purpose, &self.tenant, &self.key_id, self.person.as_deref().unwrap_or_default(), id]
        {
            digest.update(&(part.len() as u64).to_le_bytes());
            digest.update(part.as_bytes());
        }
        digest.update(&[*kind as u8]);
        digest.finish().as_ref().try_into().expect("a SHA-256 has 32 bytes")
    }

    fn key(&self, reference: &Reference) -> LessSafeKey {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.digest("key", reference));
        LessSafeKey::new(key.expect("the cipher's key has 32 bytes"))
    }

    /// The nonce follows the sealed text.
    fn seal(&self, reference: &Reference, mut json: Vec<u8>) -> Option<Bytes> {
        let nonce: [u8; NONCE_LEN] = rand::random();
        json.reserve_exact(CHACHA20_POLY1305.tag_len() + NONCE_LEN);
        self.key(reference)
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut json)
            .ok()?;
        json.extend(nonce);
        Some(json.into_boxed_slice().into())
    }

    fn open(&self, reference: &Reference, sealed: &[u8]) -> Option<Bytes> {
        let (text, nonce) = sealed.split_last_chunk::<NONCE_LEN>()?;
        let mut text = text.to_vec();
        let length = self
            .key(reference)
            .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut text)
            .ok()?
            .len();
        text.truncate(length);
        Some(text.into())
    }

    /// The JSON of what [`Gateway::find_kept`] has found. It takes time for a long conversation.
    pub fn open_all(
        &self,
        references: &[Reference],
        sealed: &[Bytes],
    ) -> Result<Vec<Bytes>, Reference> {
        let open = |(reference, sealed): (&Reference, &Bytes)| {
            self.open(reference, sealed).ok_or_else(|| reference.clone())
        };
        references.iter().zip(sealed).map(open).collect()
    }
}

impl Gateway {
    /// Keeps a response to `input`. It takes time for a long conversation.
    pub fn keep_response(&self, owner: &Owner, input: &[u8], response: &[u8]) {
        for (reference, json) in continuation::entries(input, response) {
            if let Some(sealed) = owner.seal(&reference, json) {
                self.keep(owner, owner.name(&reference), sealed);
            }
        }
    }

    /// What is kept for each of `references`, still sealed, if it comes to no more than `max_bytes`.
    pub async fn find_kept(
        &self,
        owner: &Owner,
        references: &[Reference],
        max_bytes: usize,
    ) -> Result<Vec<Bytes>, LookupError> {
        let names: Vec<Name> = references.iter().map(|reference| owner.name(reference)).collect();
        let mut found: HashMap<Name, Bytes> = {
            let (mut kept, now) = (self.kept_responses.lock(), clock::now());
            names.iter().filter_map(|name| Some((*name, kept.get(name, now)?))).collect()
        };
        // An answer has a bound, so the others are asked for as long as they have more.
        let mut may_have_more = self.cluster.is_some();
        loop {
            let bytes: usize =
                names.iter().filter_map(|name| found.get(name)).map(Bytes::len).sum();
            if bytes > max_bytes {
                return Err(LookupError::TooLarge);
            }
            let all = names.iter().copied().zip(references);
            let mut missing: Vec<_> = all.filter(|(name, _)| !found.contains_key(name)).collect();
            let Some(&(_, first)) = missing.first() else {
                return Ok(names.iter().map(|name| found[name].clone()).collect());
            };
            if !std::mem::take(&mut may_have_more) {
                return Err(LookupError::Missing(first.clone()));
            }
            missing.sort_unstable_by_key(|&(name, _)| name);
            missing.dedup_by_key(|&mut (name, _)| name);
            let answer = self.kept_elsewhere(missing.iter().map(|&(name, _)| name).collect()).await;
            for (position, sealed) in answer {
                if let (Some(&(name, reference)), Ok(sealed)) =
                    (missing.get(position), BASE64_STANDARD.decode(sealed).map(Bytes::from))
                {
                    // The conversation's next turn will refer to the same items again.
                    if reference.kind == Kept::Item {
                        self.keep(owner, name, sealed.clone());
                    }
                    found.insert(name, sealed);
                    may_have_more = true;
                }
            }
        }
    }

    /// Deletes a response, with its conversation and its items, on every replica.
    pub async fn forget_response(&self, owner: &Owner, response: &[u8]) {
        let entries = continuation::entries(b"[]", response);
        let names: Vec<Name> = entries.iter().map(|(reference, _)| owner.name(reference)).collect();
        self.forget_responses_here(&names);
        self.forget_responses_elsewhere(names).await;
    }

    /// The answer to another replica: what is kept here under `names`, each with its position among them.
    pub(super) fn sealed_responses(&self, names: &[Name]) -> Vec<(usize, String)> {
        let mut room = MAX_ANSWER_BYTES;
        let mut answer = Vec::new();
        for (position, name) in names.iter().enumerate() {
            let sealed = self.kept_responses.lock().get(name, clock::now());
            if let Some(sealed) = sealed.filter(|sealed| sealed.len() <= room) {
                room -= sealed.len();
                answer.push((position, BASE64_STANDARD.encode(sealed)));
            }
        }
        answer
    }

    pub(super) fn forget_responses_here(&self, names: &[Name]) {
        let mut kept = self.kept_responses.lock();
        for name in names {
            kept.remove(name);
        }
    }

    pub(super) fn expire_responses(&self) {
        let settings = self.setup().config.responses;
        let mut kept = self.kept_responses.lock();
        kept.expire(clock::now(), settings.keep_for);
        kept.shrink_to(if settings.keep { settings.memory } else { 0 });
    }

    fn keep(&self, owner: &Owner, name: Name, sealed: Bytes) {
        let max_bytes = self.setup().config.responses.memory;
        self.kept_responses.lock().insert(&owner.tenant, name, sealed, clock::now(), max_bytes);
    }
}
