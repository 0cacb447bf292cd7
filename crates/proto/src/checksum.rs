//! CRC32C, alone and per 64 KiB block of a payload.

use crate::limits::{BLOCK, CHUNK, narrow};

/// The most blocks in one record.
pub const MAX_BLOCKS: usize = CHUNK / BLOCK;

/// The Castagnoli CRC.
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// A core draws more from memory when it reads in this many places at once.
const STREAMS: usize = 4;

/// Loads every byte, in the order in which the CRC does, and computes nothing. One load for each cache
/// line would be slower, since the prefetchers follow that less well.
pub fn touch(bytes: &[u8]) {
    const WORDS: usize = BLOCK / 16;
    let (groups, rest) = bytes.as_chunks::<{ STREAMS * BLOCK }>();
    let mut all = u128::from(rest.iter().fold(0, |all, byte| all | byte));
    for (words, _) in groups.iter().map(|group| group.as_chunks()) {
        for word in 0..WORDS {
            for block in 0..STREAMS {
                all |= u128::from_le_bytes(words[block * WORDS + word]);
            }
        }
    }
    std::hint::black_box(all);
}

#[allow(unsafe_code)]
fn crcs_of_group(group: &[u8; STREAMS * BLOCK]) -> [u32; STREAMS] {
    // As on Zen 3: a fast CRC instruction, and only 128-bit code in crc-fast, which is slower there.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4.2")
        && is_x86_feature_detected!("vpclmulqdq")
        && !is_x86_feature_detected!("avx512vl")
    {
        // SAFETY: the CPU has SSE 4.2.
        return unsafe { crcs_in_lockstep(group) };
    }
    std::array::from_fn(|block| crc32c(&group[block * BLOCK..][..BLOCK]))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.2")]
fn crcs_in_lockstep(group: &[u8; STREAMS * BLOCK]) -> [u32; STREAMS] {
    const WORDS: usize = BLOCK / 8;
    let (words, mut crcs) = (group.as_chunks::<8>().0, [u64::from(u32::MAX); STREAMS]);
    for word in 0..WORDS {
        for block in 0..STREAMS {
            let next = u64::from_le_bytes(words[block * WORDS + word]);
            crcs[block] = std::arch::x86_64::_mm_crc32_u64(crcs[block], next);
        }
    }
    crcs.map(|crc| !narrow::<u32, _>(crc))
}

/// The CRC of each block, of which the last may be short.
pub fn block_crcs(bytes: &[u8]) -> impl Iterator<Item = u32> {
    let (groups, rest) = bytes.as_chunks();
    groups.iter().flat_map(crcs_of_group).chain(rest.chunks(BLOCK).map(crc32c))
}

/// The same for bytes that lie in several places, and whose first block may be short too.
pub fn for_each_block_crc<'a>(
    first_block: usize,
    pieces: impl IntoIterator<Item = &'a [u8]>,
    mut each: impl FnMut(u32),
) {
    let finish = |block: crc_fast::Digest| narrow(block.finalize());
    let (mut begun, mut left) = (None, first_block);
    for mut piece in pieces {
        while !piece.is_empty() {
            if left == BLOCK && begun.is_none() && piece.len() >= BLOCK {
                let whole;
                (whole, piece) = piece.split_at(piece.len() / BLOCK * BLOCK);
                block_crcs(whole).for_each(&mut each);
                continue;
            }
            let taken;
            (taken, piece) = piece.split_at(left.min(piece.len()));
            begun
                .get_or_insert_with(|| crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi))
                .update(taken);
            left -= taken.len();
            if left == 0 {
                begun.take().map(finish).into_iter().for_each(&mut each);
                left = BLOCK;
            }
        }
    }
    begun.map(finish).into_iter().for_each(each);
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
        block_crcs(payload).collect()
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
    fn blocks_taken_together_get_the_crcs_that_they_get_alone() {
        let mut bytes = vec![0; CHUNK + 7];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for (start, len) in [(0, CHUNK), (7, CHUNK), (1, 4 * BLOCK - 1), (3, 4 * BLOCK), (0, 9 * BLOCK + 5)] {
            let payload = &bytes[start..][..len];
            assert!(block_crcs(payload).eq(payload.chunks(BLOCK).map(crc32c)), "{len} bytes from {start}");
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    fn the_lockstep_crc_is_right_also_on_a_cpu_that_does_not_choose_it() {
        let mut group = vec![0; STREAMS * BLOCK];
        fastrand::Rng::with_seed(2).fill(&mut group);
        assert!(is_x86_feature_detected!("sse4.2"));
        // SAFETY: the CPU has SSE 4.2.
        let found = unsafe { crcs_in_lockstep(group.first_chunk().unwrap()) };
        assert!(group.chunks(BLOCK).map(crc32c).eq(found));
    }

    #[test]
    fn blocks_get_the_same_crcs_however_their_bytes_are_scattered() {
        let mut bytes = vec![0; 7 * BLOCK + 9];
        fastrand::Rng::with_seed(3).fill(&mut bytes);
        for (first_block, piece) in [(BLOCK, 1000), (BLOCK, BLOCK), (5, 3 * BLOCK), (BLOCK, 5 * BLOCK + 1)] {
            let (mut found, (first, rest)) = (Vec::new(), bytes.split_at(first_block));
            for_each_block_crc(first_block, bytes.chunks(piece), |crc| found.push(crc));
            assert!([first].into_iter().chain(rest.chunks(BLOCK)).map(crc32c).eq(found), "{piece}");
        }
    }

    #[test]
    fn the_digest_notices_swapped_blocks() {
        let forward: BlockCrcs = [1, 2].into_iter().collect();
        let backward: BlockCrcs = [2, 1].into_iter().collect();
        assert_ne!(forward.digest(), backward.digest());
    }
}
