//! What a client has sent, until it is parsed.

use std::io;

const USUAL: usize = 32 << 10;

pub struct Input {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The client has closed its side, so this is all that will come.
    pub is_last: bool,
}

impl Input {
    pub fn new() -> Self {
        // Not zeros, which the allocator may leave unmapped until a command needs them.
        Self { buffer: vec![1; USUAL], start: 0, end: 0, is_last: false }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub fn memory(&self) -> usize {
        self.buffer.capacity()
    }

    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// `limit` is what it may grow to. Below half, so that no byte is moved to the front often.
    pub fn has_space(&self, limit: usize) -> bool {
        !self.is_last && (self.end < self.buffer.len().max(limit) || self.bytes().len() <= self.start)
    }

    /// Makes one read, if it has free space.
    pub fn fill(
        &mut self,
        limit: usize,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if !self.has_space(limit) {
            return Ok(0);
        }
        if self.bytes().len() <= self.start {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        } else if self.end == self.buffer.len() {
            self.buffer.resize(limit.min(2 * self.end), 0);
        }
        let count = read(&mut self.buffer[self.end..])?;
        self.end += count;
        Ok(count)
    }

    /// Returns whether it is down to its usual size.
    pub fn shrink(&mut self) -> bool {
        if self.buffer.len() > USUAL && self.bytes().is_empty() {
            *self = Self { is_last: self.is_last, ..Self::new() };
        }
        self.buffer.len() == USUAL
    }
}
