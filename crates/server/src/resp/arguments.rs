//! A command's words, however they came, and how a client can break the protocol.

use nvmerail_proto::limits::narrow;

/// The stream cannot be followed any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

/// A command's name and what follows it.
#[derive(Debug, Default)]
pub struct Arguments {
    bytes: Vec<u8>,
    ends: Vec<u32>,
    /// Why it was not all kept.
    pub excess: Option<Excess>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excess {
    OverLimit,
    OverBudget,
}

impl Arguments {
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn from(&self, first: usize) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (first..self.count()).map(|index| &self[index])
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        if self.excess.is_none() {
            self.bytes.extend_from_slice(bytes);
        }
    }

    pub fn end_one(&mut self) {
        if self.excess.is_none() {
            self.ends.push(narrow(self.bytes.len()));
        }
    }

    pub fn footprint(&self) -> usize {
        self.bytes.len() + size_of_val(&self.ends[..])
    }

    pub fn memory(&self) -> usize {
        self.bytes.capacity() + self.ends.capacity() * size_of::<u32>()
    }

    pub fn clear(&mut self) {
        if self.footprint() > SMALL_COMMAND {
            *self = Self::default();
        }
        self.bytes.clear();
        self.ends.clear();
        self.excess = None;
    }
}

impl std::ops::Index<usize> for Arguments {
    type Output = [u8];

    fn index(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }
}

/// The largest command before AUTH, and the most capacity kept between commands.
pub const SMALL_COMMAND: usize = 16 << 10;
