//! The places of a value that an RDMA client keeps in several buffers. They are its request's payload.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Frame, Malformed, Remote, Request};
use crate::checksum::crc32c;
use crate::limits::{CHUNK, MAX_BUFFERS, narrow};
use crate::queue_sizes::MESSAGE;

/// One of those buffers.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Segment {
    address: U64,
    key: U32,
    len: U32,
}

impl Segment {
    pub fn new(Remote { address, key }: Remote, len: usize) -> Self {
        Self { address: address.into(), key: key.into(), len: U32::new(narrow(len)) }
    }

    /// How many fit in one frame, beside such a key and the digests of a PUT of this size.
    pub fn most(key_len: usize, put_len: usize) -> usize {
        let head = Request::default().encode().bytes().len() + key_len + 4 * put_len.div_ceil(CHUNK);
        MAX_BUFFERS.min(MESSAGE.saturating_sub(head) / size_of::<Self>())
    }

    /// Makes a request announce them.
    pub fn announce(segments: &[Self], request: &mut Request<'_>) {
        request.has_segments = true;
        request.remote = Remote { address: segments.len() as u64, key: crc32c(segments.as_bytes()) };
    }

    /// Those of the request that was decoded from this frame, if it has any.
    pub fn of_request<'a>(request: &Request<'_>, frame: &Frame<'a>) -> Result<&'a [Self], Malformed> {
        if !request.has_segments {
            return Ok(&[]);
        }
        let segments = <[Self]>::ref_from_bytes(frame.inline).ok();
        segments.filter(|_| crc32c(frame.inline) == request.remote.key).ok_or(Malformed("damaged segments"))
    }

    /// Where `len` bytes from `offset` on lie, each place with its length. Bytes past the last segment
    /// get a place that no NIC accepts.
    pub fn locate(
        segments: &[Self],
        mut offset: usize,
        mut len: usize,
    ) -> impl Iterator<Item = (Remote, usize)> {
        let all =
            segments.iter().map(|found| (found.address.get(), found.key.get(), found.len.get() as usize));
        all.chain([(0, 0, usize::MAX)]).filter_map(move |(address, key, size)| {
            let skipped = offset.min(size);
            let taken = len.min(size - skipped);
            (offset, len) = (offset - skipped, len - taken);
            (taken > 0).then_some((Remote { address: address.wrapping_add(skipped as u64), key }, taken))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::{MAX_KEY, MAX_VALUE};

    #[test]
    fn a_range_lies_in_the_segments_that_it_overlaps() {
        let at = |address, key| Remote { address, key };
        let segments =
            [Segment::new(at(100, 1), 10), Segment::new(at(7, 7), 0), Segment::new(at(200, 2), 10)];
        let locate = |offset, len| Vec::from_iter(Segment::locate(&segments, offset, len));
        assert_eq!(locate(4, 9), [(at(104, 1), 6), (at(200, 2), 3)]);
        assert_eq!(locate(10, 10), [(at(200, 2), 10)]);
        assert_eq!(locate(19, 3), [(at(209, 2), 1), (Remote::default(), 2)]);
    }

    #[test]
    fn only_a_long_key_or_a_huge_value_leaves_room_for_fewer_than_the_most() {
        assert_eq!(Segment::most(192, 256 * CHUNK), MAX_BUFFERS);
        assert_eq!(Segment::most(MAX_KEY, MAX_VALUE), 140);
    }
}
