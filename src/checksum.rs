//! CRC32C, alone and per 64 KiB block of a payload.

use crate::limits::{BLOCK, CHUNK};

/// The most blocks in one record.
pub const MAX_BLOCKS: usize = CHUNK / BLOCK;

/// The Castagnoli CRC.
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Loads every cache line of `bytes`, and computes nothing.
pub fn touch(bytes: &[u8]) {
    const CACHE_LINE: usize = 64;
    let (lines, rest) = bytes.as_chunks::<CACHE_LINE>();
    let firsts = lines.iter().map(|line| line[0]).chain(rest.first().copied());
    // The last byte too, since the bytes need not start on a line.
    std::hint::black_box(firsts.fold(bytes.last().copied().unwrap_or(0), |all, byte| all | byte));
}

/// The CRCs of consecutive blocks of at most one record's payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockCrcs {
    crcs: [u32; MAX_BLOCKS],
    count: u8,
}

impl BlockCrcs {
    /// Checksums a payload of at most [`CHUNK`] bytes.
    pub fn of(payload: &[u8]) -> Self {
        payload.chunks(BLOCK).map(crc32c).collect()
    }

    pub fn push(&mut self, crc: u32) {
        self.crcs[usize::from(self.count)] = crc;
        self.count += 1;
    }

    pub fn as_slice(&self) -> &[u32] {
        &self.crcs[..usize::from(self.count)]
    }

    /// One CRC over all of them, so that a request can vouch for 512 MiB in 2 KiB.
    pub fn digest(&self) -> u32 {
        let bytes = self.crcs.map(u32::to_le_bytes);
        crc32c(bytes[..usize::from(self.count)].as_flattened())
    }
}

impl FromIterator<u32> for BlockCrcs {
    fn from_iter<I: IntoIterator<Item = u32>>(crcs: I) -> Self {
        let mut all = Self::default();
        crcs.into_iter().for_each(|crc| all.push(crc));
        all
    }
}

/// The digest of each 1 MiB of a value, as a PUT carries them.
pub fn chunk_digests(value: &[u8]) -> impl Iterator<Item = [u8; 4]> {
    value.chunks(CHUNK).map(|chunk| BlockCrcs::of(chunk).digest().to_le_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crc_is_castagnoli() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
        assert_eq!(crc32c(&[0; 32]), 0x8a91_36aa);
    }

    #[test]
    fn a_short_last_block_has_its_own_crc() {
        let payload = vec![7; BLOCK + 1];
        let expected = [crc32c(&payload[..BLOCK]), crc32c(&[7])];
        assert_eq!(BlockCrcs::of(&payload).as_slice(), expected);
    }

    #[test]
    fn the_digest_notices_swapped_blocks() {
        let forward: BlockCrcs = [1, 2].into_iter().collect();
        let backward: BlockCrcs = [2, 1].into_iter().collect();
        assert_ne!(forward.digest(), backward.digest());
    }
}
