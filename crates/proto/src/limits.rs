//! The sizes that the disk format, the wire protocol and the arena share.

/// The unit of allocation on a drive and in the arena, and the size of a record's header.
pub const PAGE: usize = 4096;
/// The span of one payload CRC.
pub const BLOCK: usize = 64 * 1024;
/// The most payload that one record holds, and the unit in which a PUT travels.
pub const CHUNK: usize = 1024 * 1024;
/// The largest device I/O: a header and a full payload.
pub const MAX_RECORD: usize = PAGE + CHUNK;
/// The longest key, in bytes.
pub const MAX_KEY: usize = 1024;
/// The largest value, in bytes.
pub const MAX_VALUE: usize = 512 * CHUNK;
/// The most buffers that one value is gathered from, or scattered to.
pub const MAX_BUFFERS: usize = 256;
/// The most drives in one shard.
pub const MAX_DRIVES: usize = 64;
/// The most drives that one shard has open, counting replaced ones whose I/O has not ended.
pub const MAX_OPEN_DRIVES: usize = 2 * MAX_DRIVES;
/// The most times that one shard mounts a drive while its node runs.
pub const MAX_MOUNTS: usize = 4096;
/// The most workers in one shard.
pub const MAX_WORKERS: usize = 256;
/// The most connections of one transport to one worker.
pub const MAX_CONNECTIONS: usize = 4096;
/// The most shards in one node.
pub const MAX_NODE_SHARDS: usize = 64;
/// The most shards in one cluster.
pub const MAX_SHARDS: usize = 512;
/// The most ranges of hash slots that a handshake lists.
pub const MAX_SLOT_RANGES: usize = 512;

/// Narrows a number that one of the limits has already bounded.
///
/// # Panics
/// If it does not fit, which means that a check is missing upstream.
#[track_caller]
#[inline]
pub fn narrow<To: TryFrom<From>, From>(number: From) -> To {
    match To::try_from(number) {
        Ok(narrowed) => narrowed,
        Err(_) => panic!("a bounded number overflowed its field"),
    }
}
