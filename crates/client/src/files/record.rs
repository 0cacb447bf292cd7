//! The record of an upload: which keys may name its parts. An upload that has no record is aborted.
//!
//! This is part of the disk format, and `docs/files.md` gives its bytes.

use crate::{Condition, Version};
use nvmerail_proto::limits::narrow;

const LAYOUT: u8 = 1;

/// How far a key is in coming to name an upload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The list may yet be written, but only while the key holds this version, or no value.
    Sealed { replaces: Option<Version> },
    /// The list has been written. It may have been replaced or deleted since.
    Committed,
}

impl Claim {
    pub fn condition(replaces: Option<Version>) -> Condition {
        replaces.map_or(Condition::IfAbsent, Condition::IfVersion)
    }
}

/// While it has no claim, the upload is open and its parts are being written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub claims: Vec<(Vec<u8>, Claim)>,
}

impl Record {
    pub fn add(&mut self, key: &[u8], claim: Claim) {
        self.remove(key, claim);
        self.claims.push((key.to_vec(), claim));
    }

    pub fn remove(&mut self, key: &[u8], claim: Claim) {
        self.claims.retain(|(other_key, other)| (&other_key[..], *other) != (key, claim));
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![LAYOUT];
        for (key, claim) in &self.claims {
            let (state, replaces) = match claim {
                Claim::Sealed { replaces } => (1, replaces.map_or(0, Version::to_u64)),
                Claim::Committed => (2, 0),
            };
            bytes.push(state);
            bytes.extend(
                replaces.to_le_bytes().iter().chain(&narrow::<u16, _>(key.len()).to_le_bytes()).chain(key),
            );
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut rest, mut record) = (bytes.strip_prefix(&[LAYOUT])?, Self::default());
        while let Some(&state) = rest.split_off_first() {
            let replaces = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?);
            let key_len = u16::from_le_bytes(rest.split_off(..2)?.try_into().ok()?);
            let claim = match state {
                1 => Claim::Sealed { replaces: (replaces != 0).then_some(Version::from_u64(replaces)) },
                2 => Claim::Committed,
                _ => return None,
            };
            record.claims.push((rest.split_off(..key_len.into())?.to_vec(), claim));
        }
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_has_the_documented_bytes_and_no_claim_that_is_cut_short_is_read() {
        let mut record = Record::default();
        record.add(b"ab", Claim::Sealed { replaces: Some(Version::from_u64(7)) });
        let bytes = record.encode();
        assert_eq!(bytes, b"\x01\x01\x07\0\0\0\0\0\0\0\x02\0ab");
        assert!((2..bytes.len()).all(|len| Record::decode(&bytes[..len]).is_none()));
        record.add(b"c", Claim::Committed);
        record.add(b"d", Claim::Sealed { replaces: None });
        assert_eq!(Record::decode(&record.encode()), Some(record));
    }
}
