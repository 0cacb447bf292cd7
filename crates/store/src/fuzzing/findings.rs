//! Regression tests: metadata that breaks the format under a right CRC, and was once let through.

use super::disk::SparseDisk;
use crate::entry::Decoded;
use crate::page::{PageHeader, PageKind, stamp_crc};
use crate::{Entry, Layout, Resources, StoreError, Superblock, format, plan_shard, recover};
use nvmerail_device::PageCount;
use nvmerail_proto::limits::{MAX_DRIVES, MAX_KEY, PAGE};

fn delete(key: &[u8]) -> Vec<u8> {
    Entry::Delete(key.into()).to_bytes()
}

fn superblock(drives: usize) -> Superblock {
    plan_shard(&vec![Layout::plan(PageCount(2048), None).unwrap(); drives], || [7; 16]).remove(0)
}

fn with_one_batch(epoch: u32, entries: &[u8]) -> (SparseDisk, Superblock) {
    let superblock = superblock(1);
    let mut disk = SparseDisk::new(superblock.layout.total_pages);
    format(&mut disk, &superblock).unwrap();
    let (header, mut page) = (PageHeader { epoch, ends_group: true, ..PageHeader::default() }, [0; PAGE]);
    header.seal(PageKind::Journal, superblock.drive, entries, &mut page);
    superblock.layout.journal().copies.into_iter().for_each(|at| disk.set(at, &page));
    (disk, superblock)
}

#[test]
fn a_delete_with_a_size_a_version_or_an_impossible_key_is_damage() {
    let with_byte_set = |at: usize| {
        let mut bytes = delete(b"key");
        bytes[at] = 1;
        bytes
    };
    for bytes in [with_byte_set(6), with_byte_set(10), delete(b""), delete(&[1; MAX_KEY + 1])] {
        assert!(matches!(Decoded::take(&mut &bytes[..]), Err(StoreError::Damaged(_))));
    }
}

#[test]
fn a_superblock_with_more_positions_than_rows_is_damaged() {
    let mut page = superblock(MAX_DRIVES).encode();
    assert!(Superblock::decode(&page).is_ok());
    page[60] += 1;
    stamp_crc(&mut page);
    assert!(matches!(Superblock::decode(&page), Err(StoreError::Damaged(_))));
}

#[test]
fn a_batch_that_ends_inside_an_entry_is_damage() {
    let entry = delete(b"key");
    for len in 1..=entry.len() {
        let (mut disk, superblock) = with_one_batch(1, &entry[..len]);
        let is_damaged =
            matches!(recover(&mut disk, superblock, Resources::FEW), Err(StoreError::Damaged(_)));
        assert_eq!(is_damaged, len < entry.len(), "with {len} bytes");
    }
}

#[test]
fn a_page_of_the_last_possible_epoch_is_refused_without_a_panic() {
    let (mut disk, superblock) = with_one_batch(u32::MAX, &delete(b"key"));
    let recovered = recover(&mut disk, superblock, Resources::FEW).unwrap();
    let epoch = recovered.epoch.saturating_add(1);
    assert_eq!(recovered.mount(&mut disk, String::new(), epoch, 0).err(), Some(StoreError::EpochsExhausted));
}

#[test]
fn no_space_counts_as_free_before_the_mount_if_a_read_error_may_hide_a_batch() {
    let (mut disk, superblock) = with_one_batch(0, &delete(b"key"));
    assert_eq!(recover(&mut disk, superblock.clone(), Resources::FEW).unwrap().free_ranges().count(), 1);
    disk.spoil(superblock.layout.journal().copies[0] + PageCount(1));
    assert_eq!(recover(&mut disk, superblock, Resources::FEW).unwrap().free_ranges().count(), 0);
}
