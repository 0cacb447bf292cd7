//! One change to the index, as journals and checkpoints store it: two bytes, and then a [`Value`].
//!
//! An entry of format 1 is one of format 2 with no flags and no idle time.

use zerocopy::IntoBytes;

use crate::value::MAX_ENCODED;
use crate::{StoreError, Value, ValueBuf};
use nvmerail_proto::limits::narrow;

pub const MAX_ENTRY: usize = size_of::<u16>() + MAX_ENCODED;

/// The first two bytes have the kind in their low bits, and above it the idle time as a small float.
const KIND_BITS: u32 = 2;
const PUT: u16 = 1;
const DELETE: u16 = 2;
const MANTISSA_BITS: u32 = 9;

pub enum Entry {
    Put(ValueBuf),
    Delete(Box<[u8]>),
}

/// An entry in the bytes that a drive returned.
#[derive(Clone, Copy)]
pub enum Decoded<'a> {
    /// With the ticks for which a checkpoint found it unused.
    Put(&'a Value, u32),
    Delete(&'a [u8]),
}

/// The bytes that a value takes in a checkpoint.
pub fn encoded_len(value: &Value) -> usize {
    size_of::<u16>() + size_of_val(value)
}

/// `idle` is rounded down by less than one part in 512.
pub fn encode_put(value: &Value, idle: u32, out: &mut Vec<u8>) {
    let exponent = (idle | 1).ilog2().saturating_sub(MANTISSA_BITS);
    let float: u16 = narrow((exponent << MANTISSA_BITS) + (idle >> exponent));
    out.extend_from_slice(&(float << KIND_BITS | PUT).to_le_bytes());
    out.extend_from_slice(value.as_bytes());
}

fn idle_of(float: u16) -> u32 {
    let exponent = u32::from(float >> MANTISSA_BITS).saturating_sub(1);
    (u32::from(float) - (exponent << MANTISSA_BITS)).saturating_mul(1 << exponent)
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
        match self {
            Self::Put(value) => encoded_len(value),
            Self::Delete(key) => size_of::<u16>() + Value::before(key).len() + key.len(),
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Put(value) => encode_put(value, 0, out),
            Self::Delete(key) => {
                out.extend(DELETE.to_le_bytes().iter().chain(&Value::before(key)).chain(key))
            }
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode(&mut bytes);
        bytes
    }
}

impl<'a> Decoded<'a> {
    /// Takes the first entry off `bytes`; `None` if it is not all there.
    #[inline]
    pub fn take(bytes: &mut &'a [u8]) -> Result<Option<Self>, StoreError> {
        let Some((&first, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let Some((value, rest)) = Value::split_off(rest) else { return Ok(None) };
        *bytes = rest;
        let first = u16::from_le_bytes(first);
        match first % (1 << KIND_BITS) {
            PUT if value.is_sound() => Ok(Some(Self::Put(value, idle_of(first >> KIND_BITS)))),
            _ if first == DELETE && value.is_only_a_key() => Ok(Some(Self::Delete(value.key()))),
            _ => Err(StoreError::Damaged("its metadata holds an entry that makes no sense")),
        }
    }

    pub fn key(self) -> &'a [u8] {
        match self {
            Self::Put(value, _) => value.key(),
            Self::Delete(key) => key,
        }
    }
}
