//! A range of a value as GETRANGE gives it.

use std::ops::Range;

use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{Op, Request};

/// Both ends are included, and a negative one counts from the value's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub first: i64,
    pub last: i64,
}

impl Span {
    pub const ALL: Self = Self { first: 0, last: -1 };

    /// Only the look-up knows the value's size, so the ends travel in a request as they are.
    pub fn request(self) -> Request<'static> {
        let (offset, length) = (self.first.cast_unsigned(), self.last.cast_unsigned());
        Request { op: Op::Get, offset, length, ..Request::default() }
    }

    pub fn of(request: &Request<'_>) -> Self {
        Self { first: request.offset.cast_signed(), last: request.length.cast_signed() }
    }

    pub fn within(self, size: usize) -> Range<usize> {
        let size: i64 = narrow(size);
        let place = |end: i64| if end < 0 { (size + end).max(0) } else { end };
        let (first, last) = (place(self.first), place(self.last).min(size - 1));
        let is_backwards = first > last || (self.last < self.first && self.first < 0);
        if is_backwards { 0..0 } else { narrow(first)..narrow(last + 1) }
    }
}
