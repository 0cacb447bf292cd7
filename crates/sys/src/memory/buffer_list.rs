//! The buffers of one operation, taken as one run of bytes.

use std::ops::Range;

use smallvec::SmallVec;

use super::Buffer;

#[derive(Debug, Default)]
pub struct BufferList(pub SmallVec<[Buffer; 1]>);

impl BufferList {
    #[inline]
    pub fn size(&self) -> usize {
        self.0.iter().map(Buffer::size).sum()
    }

    /// Borrows a range alone, while a NIC may still be writing to the rest. It ends where the buffers do.
    #[inline]
    pub fn pieces_mut(&mut self, mut range: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        self.0.iter_mut().filter_map(move |buffer| buffer.part(pass(&mut range, buffer.size())?))
    }

    /// The same for buffers that nothing writes to.
    #[inline]
    pub fn pieces(&self, mut range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter_map(move |buffer| Some(&buffer[pass(&mut range, buffer.size())?]))
    }
}

impl From<Option<Buffer>> for BufferList {
    #[inline]
    fn from(buffer: Option<Buffer>) -> Self {
        Self(buffer.map_or_else(SmallVec::new, |buffer| SmallVec::from_buf([buffer])))
    }
}

/// Returns what a buffer of this size has of the range, and makes the range count from the next buffer.
#[inline]
fn pass(range: &mut Range<usize>, size: usize) -> Option<Range<usize>> {
    let own = range.start.min(size)..range.end.min(size);
    *range = range.start - own.start..range.end - own.end;
    (!own.is_empty()).then_some(own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_cut_at_the_ends_of_the_buffers() {
        let list =
            BufferList(["abc", "", "de", "fgh"].map(|text| Vec::from(text).into()).into_iter().collect());
        let pieces = |range| Vec::from_iter(list.pieces(range).map(|piece| str::from_utf8(piece).unwrap()));
        assert_eq!(pieces(1..6), ["bc", "de", "f"]);
        assert_eq!(pieces(3..5), ["de"]);
        assert_eq!(pieces(7..99), ["h"]);
    }
}
