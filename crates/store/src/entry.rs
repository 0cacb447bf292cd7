//! One change to the index, as journals and checkpoints store it.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::value::MAX_RECORDS;
use crate::{StoreError, Value};
use nvmerail_proto::limits::{MAX_KEY, narrow};
use nvmerail_proto::wire::Version;

pub const MAX_ENTRY: usize = size_of::<Encoded>() + MAX_KEY + 8 * MAX_RECORDS;

const PUT: u16 = 1;
const DELETE: u16 = 2;

pub enum Entry {
    Put(Value),
    Delete(Box<[u8]>),
}

/// The key and the packed extents follow.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Encoded {
    kind: U16,
    key_len: U16,
    records: U16,
    size: U32,
    version: U64,
}

/// The bytes that a value takes in a checkpoint.
pub fn encoded_len(value: &Value) -> usize {
    size_of::<Encoded>() + value.tail().len()
}

pub fn encode_put(value: &Value, out: &mut Vec<u8>) {
    encode(PUT, value.version(), value.size(), value.key().len(), value.tail(), out);
}

/// `tail` is the key, then the packed extents.
fn encode(kind: u16, version: Version, size: usize, key_len: usize, tail: &[u8], out: &mut Vec<u8>) {
    let encoded = Encoded {
        kind: kind.into(),
        key_len: U16::new(narrow(key_len)),
        records: U16::new(narrow((tail.len() - key_len) / 8)),
        size: U32::new(narrow(size)),
        version: version.0.into(),
    };
    out.extend_from_slice(encoded.as_bytes());
    out.extend_from_slice(tail);
}

impl Entry {
    pub fn key(&self) -> &[u8] {
        match self {
            Self::Put(value) => value.key(),
            Self::Delete(key) => key,
        }
    }

    /// What the key holds afterwards.
    pub fn value(&self) -> Option<&Value> {
        match self {
            Self::Put(value) => Some(value),
            Self::Delete(_) => None,
        }
    }

    pub fn encoded_len(&self) -> usize {
        self.value().map_or(size_of::<Encoded>() + self.key().len(), encoded_len)
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Put(value) => encode_put(value, out),
            Self::Delete(key) => encode(DELETE, Version(0), 0, key.len(), key, out),
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode(&mut bytes);
        bytes
    }

    /// Takes the first entry off `bytes`; `None` if it is not all there.
    pub fn decode(bytes: &mut &[u8]) -> Result<Option<Self>, StoreError> {
        let Ok((encoded, rest)) = Encoded::ref_from_prefix(bytes) else { return Ok(None) };
        let key_len = usize::from(encoded.key_len.get());
        let tail_len = key_len + 8 * usize::from(encoded.records.get());
        let Some((tail, rest)) = rest.split_at_checked(tail_len) else { return Ok(None) };
        let (version, size) = (Version(encoded.version.get()), encoded.size.get() as usize);
        let entry = match encoded.kind.get() {
            PUT => Value::from_parts(version, size, key_len, tail).map(Self::Put),
            DELETE if (tail_len, size, version.0) == (key_len, 0, 0) => {
                (1..=MAX_KEY).contains(&key_len).then(|| Self::Delete(tail.into()))
            }
            _ => None,
        };
        *bytes = rest;
        entry.map(Some).ok_or(StoreError::Damaged("its metadata holds an entry that makes no sense"))
    }
}
