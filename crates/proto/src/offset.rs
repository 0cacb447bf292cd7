//! Offsets within a value, kept apart from those within a record or a buffer, which are slice indexes.

use std::ops::{Add, Sub};

use crate::limits::CHUNK;

/// The number of bytes from the start of a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ValueOffset(pub usize);

impl ValueOffset {
    /// The number of the MiB that it lies in.
    pub fn chunk(self) -> usize {
        self.0 / CHUNK
    }

    /// The bytes from the start of that MiB.
    pub fn within_chunk(self) -> usize {
        self.0 % CHUNK
    }
}

impl Add<usize> for ValueOffset {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}

impl Sub for ValueOffset {
    type Output = usize;

    fn sub(self, earlier: Self) -> usize {
        self.0 - earlier.0
    }
}
