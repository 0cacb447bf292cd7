//! How a file that is stored in parts is named and listed. See `docs/files.md`.
//!
//! This is part of the disk format. Changing any of it strands stored files.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::limits::{CHUNK, narrow};

/// How the keys of uploads' records and parts begin. Only a listing that asks for this shows them.
/// Other keys that begin so are ordinary ones.
pub const UPLOADS: &[u8] = b"\0nvmerail/uploads/";
/// The size of each part of a new file, except its last.
pub const PART_SIZE: usize = 4 * CHUNK;

const LIST_LAYOUT: u32 = 1;
/// It bounds the memory that a list can make a reader take.
const LARGEST_PART: usize = 64 * CHUNK;

/// Names the parts that one writer has stored. It is random, and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UploadId(pub [u8; 16]);

impl UploadId {
    pub fn record_key(self) -> Vec<u8> {
        [UPLOADS, hex::encode(self.0).as_bytes()].concat()
    }

    pub fn part_key(self, number: u32) -> Vec<u8> {
        [self.record_key(), format!("/{number}").into_bytes()].concat()
    }

    /// The upload that a key belongs to, and the number of its part unless it is the record's.
    pub fn of_key(key: &[u8]) -> Option<(Self, Option<u32>)> {
        let (digits, rest) = key.strip_prefix(UPLOADS)?.split_at_checked(32)?;
        let id = Self(hex::FromHex::from_hex(digits).ok()?);
        let number = rest.strip_prefix(b"/").and_then(|number| str::from_utf8(number).ok()?.parse().ok());
        (number.map_or_else(|| id.record_key(), |number| id.part_key(number)) == key).then_some((id, number))
    }
}

/// The value of a file's own key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartList {
    pub upload: UploadId,
    /// Of the whole file.
    pub size: u64,
    pub part_size: usize,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Encoded {
    layout: U32,
    part_size: U32,
    size: U64,
    upload: [u8; 16],
}

impl PartList {
    pub fn parts(&self) -> u32 {
        narrow(self.size.div_ceil(self.part_size as u64))
    }

    pub fn encode(&self) -> [u8; size_of::<Encoded>()] {
        zerocopy::transmute!(Encoded {
            layout: LIST_LAYOUT.into(),
            part_size: U32::new(narrow(self.part_size)),
            size: self.size.into(),
            upload: self.upload.0,
        })
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let Encoded { layout, part_size, size, upload } = Encoded::read_from_bytes(bytes).ok()?;
        let list = Self { upload: UploadId(upload), size: size.get(), part_size: part_size.get() as usize };
        let is_sound = layout == LIST_LAYOUT
            && (1..=LARGEST_PART).contains(&list.part_size)
            && list.size <= u64::from(u32::MAX) * u64::from(part_size.get());
        is_sound.then_some(list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: UploadId = UploadId([0xab; 16]);

    #[test]
    fn only_the_exact_keys_of_an_upload_belong_to_it() {
        assert_eq!(ID.part_key(7), b"\0nvmerail/uploads/abababababababababababababababab/7");
        assert_eq!(UploadId::of_key(&ID.record_key()), Some((ID, None)));
        assert_eq!(UploadId::of_key(&ID.part_key(u32::MAX)), Some((ID, Some(u32::MAX))));
        for ending in ["/", "/07", "/+7", "/4294967296", "x"] {
            assert_eq!(UploadId::of_key(&[&ID.record_key(), ending.as_bytes()].concat()), None, "{ending}");
        }
    }

    #[test]
    fn a_list_reads_back_unless_its_parts_could_not_be_numbered() {
        let list = PartList { upload: ID, size: (1 << 40) + 1, part_size: PART_SIZE };
        assert_eq!((PartList::decode(&list.encode()), list.parts()), (Some(list), (1 << 18) + 1));
        for part_size in [0, 1, LARGEST_PART + 1] {
            assert_eq!(PartList::decode(&PartList { part_size, ..list }.encode()), None);
        }
    }
}
