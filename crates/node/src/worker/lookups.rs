//! GETs that have arrived together, and wait to be looked up together.
//!
//! In an index that no cache holds, a look-up is two or three trips to memory, one after the other.
//! Those of different keys can overlap.

use std::ops::Range;

use nvmerail_proto::limits::MAX_KEY;
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::wire::Request;
use nvmerail_server::ClientId;
use nvmerail_store::{PRELOADS, Shard};

struct Lookup {
    client: ClientId,
    /// Its key lies in `keys`, since the transport reuses the memory that it came in.
    request: Request<'static>,
    key: Range<usize>,
    hash: KeyHash,
}

#[derive(Default)]
pub struct Lookups {
    pending: Vec<Lookup>,
    keys: Vec<u8>,
}

impl Lookups {
    pub fn new() -> Self {
        // Not zeros, which the allocator may leave unmapped until the first long keys need them.
        let mut keys = vec![1; PRELOADS * MAX_KEY];
        keys.clear();
        Self { pending: Vec::with_capacity(PRELOADS), keys }
    }

    /// Returns whether there is room for another.
    pub fn push(&mut self, client: ClientId, request: &Request<'_>) -> bool {
        let (key, hash) = (self.keys.len()..self.keys.len() + request.key.len(), KeyHash::of(request.key));
        self.keys.extend_from_slice(request.key);
        self.pending.push(Lookup {
            client,
            request: Request { key: &[], digests: &[], ..*request },
            key,
            hash,
        });
        self.pending.len() < PRELOADS
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Hands each to `begin`, in order, with what it will read of the index in cache.
    pub fn drain(&mut self, shard: &Shard, mut begin: impl FnMut(ClientId, &Request<'_>, KeyHash)) {
        if self.pending.len() > 1 {
            shard.preload(self.pending.iter().map(|lookup| lookup.hash));
        }
        for Lookup { client, request, key, hash } in &self.pending {
            begin(*client, &Request { key: &self.keys[key.clone()], ..*request }, *hash);
        }
        self.pending.clear();
        self.keys.clear();
    }
}
