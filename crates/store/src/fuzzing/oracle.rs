//! What `docs/format.md` demands of entries and of recovery, worked out the plain way.

use std::collections::BTreeMap;

use super::disk::SparseDisk;
use crate::drive::MAX_EPOCH;
use crate::entry::{Decoded, encode_put};
use crate::extent::{Extent, MAX_RECORDS};
use crate::{Drive, Entry, Layout, Resources, StoreError, Superblock, Value, recover};
use nvmerail_device::PageCount;
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_KEY, MAX_VALUE, PAGE};

/// Each key's PUT entry, as encoded with no idle time.
pub type Contents = BTreeMap<Vec<u8>, Vec<u8>>;

pub enum Expected {
    Holds(Contents),
    Refused,
    /// A page was forged, so any sound outcome will do.
    Anything,
}

impl Expected {
    /// Notes a run of entries that recovery must apply.
    pub fn apply(&mut self, mut run: &[u8]) {
        while !run.is_empty() {
            let Some(entry) = take_entry(&mut run) else { return self.refuse() };
            if let Self::Holds(contents) = self {
                match &entry {
                    Entry::Put(value) => contents.insert(value.key().to_vec(), entry.to_bytes()),
                    Entry::Delete(key) => contents.remove(&**key),
                };
            }
        }
    }

    pub fn refuse(&mut self) {
        if let Self::Holds(_) = self {
            *self = Self::Refused;
        }
    }
}

/// Decodes one entry, which must be within the format's limits and encode back to its bytes.
fn take_entry(run: &mut &[u8]) -> Option<Entry> {
    let before = *run;
    let decoded = Decoded::take(run).ok()??;
    let (bytes, mut encoded) = (&before[..before.len() - run.len()], Vec::new());
    let entry = match decoded {
        Decoded::Put(value, _) => Entry::Put(value.into()),
        Decoded::Delete(key) => Entry::Delete(key.into()),
    };
    match decoded {
        // All larger floats stand for that one.
        Decoded::Put(_, u32::MAX) => encoded = [&bytes[..2], &entry.to_bytes()[2..]].concat(),
        Decoded::Put(value, idle) => encode_put(value, idle, &mut encoded),
        Decoded::Delete(_) => entry.encode(&mut encoded),
    }
    assert_eq!((&encoded[..], entry.encoded_len()), (bytes, bytes.len()));
    assert!((1..=MAX_KEY).contains(&entry.key().len()));
    entry.value().into_iter().for_each(check_value);
    Some(entry)
}

fn check_value(value: &Value) {
    assert!(value.version().0 != 0 && value.size() <= MAX_VALUE && value.extents().len() <= MAX_RECORDS);
    let mut covered = 0;
    for record in value.records() {
        let after_a_header = if record.extent.pages.0 == 1 { 128 + value.key().len() } else { PAGE };
        let start = if value.is_headerless() { 0 } else { after_a_header };
        assert_eq!(record.extent.pages, PageCount::holding(start + record.len));
        assert!(record.offset.0 == covered && (1..=CHUNK - covered % CHUNK).contains(&record.len));
        covered += record.len;
    }
    assert_eq!(covered, value.size());
    assert!(!value.is_headerless() || (1..=BLOCK).contains(&covered));
    let attributes = value.attributes();
    let optional = 6 * usize::from(value.is_headerless())
        + 8 * attributes.expires_at.iter().chain(&attributes.whole_size).count();
    assert_eq!(size_of_val(value), 16 + value.key().len() + 8 * value.extents().len() + optional);
}

/// The free pages that these contents leave; `None` if no drive of this layout can hold them.
fn free_pages(contents: &Contents, layout: &Layout) -> Option<PageCount> {
    let packed = contents.iter().flat_map(|(key, entry)| {
        &entry[18 + key.len()..].as_chunks().0[..u16::from_le_bytes([entry[4], entry[5]]).into()]
    });
    let extents = packed.copied().map(Extent::unpack);
    let mut spans: Vec<_> = extents.map(|extent| (extent.start, extent.end())).collect();
    spans.sort_unstable();
    let data = layout.data();
    let fits = spans.iter().all(|&(start, end)| data.start <= start && end <= data.end)
        && spans.windows(2).all(|pair| pair[0].1 <= pair[1].0)
        && contents.len() as u64 <= layout.max_keys
        && contents.values().map(|entry| entry.len() as u64).sum::<u64>() <= layout.checkpoint_capacity();
    fits.then(|| data.end - data.start - spans.iter().map(|&(start, end)| end - start).sum())
}

fn contents_of(drive: &Drive) -> Contents {
    let mut contents = Contents::new();
    drive.index.for_each(|value| {
        let entry = Entry::Put((&*value).into()).to_bytes();
        assert!(contents.insert(value.key().to_vec(), entry).is_none(), "a key is indexed twice");
    });
    contents
}

/// Starts the drive as a node does. Also returns the number of pages that it repaired.
fn start(disk: &mut SparseDisk) -> Result<(Drive, usize), StoreError> {
    let superblock = Superblock::read(disk)?;
    let recovered = recover(disk, superblock, Resources { threads: 2, spare_bytes: 1000 })?;
    let (epoch, repairs) = (recovered.epoch.saturating_add(1), recovered.pages_to_repair());
    Ok((recovered.mount(disk, String::new(), epoch, 0)?.0, repairs))
}

pub fn check_recovery(disk: &mut SparseDisk, layout: &Layout, expected: &Expected) -> Vec<&'static str> {
    let (drive, repairs) = match start(disk) {
        Ok(started) => started,
        Err(error) => {
            let Expected::Holds(contents) = expected else { return vec!["refused"] };
            assert!(free_pages(contents, layout).is_none(), "a sound drive {error}");
            return vec!["refused for its space"];
        }
    };
    let contents = contents_of(&drive);
    match expected {
        Expected::Holds(expected) => assert_eq!(&contents, expected),
        Expected::Refused => panic!("a damaged drive was mounted"),
        Expected::Anything => {}
    }
    let free = free_pages(&contents, layout).expect("the index claims space that it cannot have");
    assert_eq!(drive.status().free_bytes, free.bytes());
    assert_eq!(drive.usage().keys, contents.len() as u64);
    assert_eq!(drive.usage().bytes, contents.values().map(|entry| entry.len() as u64).sum::<u64>());

    if drive.superblock.epoch < MAX_EPOCH {
        let (again, repairs) = start(disk).expect("a drive that was mounted mounts again");
        assert_eq!((&contents_of(&again), repairs), (&contents, 0));
    }
    let stages = [
        ("mounted", true),
        ("mounted with keys", !contents.is_empty()),
        ("mounted after a repair", repairs > 0),
        ("mounted with a forged page", matches!(expected, Expected::Anything)),
    ];
    stages.into_iter().filter_map(|(stage, reached)| reached.then_some(stage)).collect()
}
