//! The benchmark's keys and values.
//!
//! A value is random bytes with a stamp at the start of every 4 KiB that depends on its key and
//! place. So no page compresses or repeats, and making or checking a value touches few cache lines.
//! The CRCs cover the rest.

use std::io::Write;

use serde::{Deserialize, Serialize};

use nvmerail_proto::limits::{BLOCK, PAGE, narrow};
use nvmerail_sys::host::random;

const STAMP: usize = 8;

/// All that another process needs to make the same keys and values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe {
    pub size: usize,
    pub keys: u64,
    tags: Vec<String>,
    seed: u64,
}

impl Recipe {
    /// `tags` has a hash tag for each group, or nothing where keys may lie in any hash slot.
    pub fn new(size: usize, keys: u64, tags: Vec<String>) -> Self {
        Self { size, keys, tags, seed: u64::from_le_bytes(random()) }
    }

    /// Fresh for each recipe, so that no one else's key is touched.
    pub fn prefix(&self) -> String {
        format!("nvmerail-bench/{:016x}/", self.seed)
    }
}

pub struct Pattern {
    pub prefix: String,
    pub keys: u64,
    /// Key N takes tag N modulo their count, which puts it in that group.
    tags: Vec<String>,
    seed: u64,
    body: Vec<u8>,
}

impl Pattern {
    pub fn new(recipe: &Recipe) -> Self {
        let Recipe { size, keys, tags, seed } = recipe.clone();
        let mut body = vec![0; size];
        fastrand::Rng::with_seed(seed).fill(&mut body);
        Self { prefix: recipe.prefix(), keys, tags, seed, body }
    }

    pub fn size(&self) -> usize {
        self.body.len()
    }

    pub fn name<'a>(&self, key: u64, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        scratch.clear();
        scratch.extend_from_slice(self.prefix.as_bytes());
        let tag = self.tags.get(narrow::<usize, _>(key % self.tags.len().max(1) as u64));
        scratch.extend_from_slice(tag.map_or(&[], String::as_bytes));
        write!(scratch, "{key}").expect("a Vec takes any write");
        scratch
    }

    fn stamp_of(&self, key: u64, offset: usize) -> [u8; STAMP] {
        let place = [key.to_le_bytes(), (offset as u64).to_le_bytes()];
        xxhash_rust::xxh3::xxh3_64_with_seed(place.as_flattened(), self.seed).to_le_bytes()
    }

    /// Writes the part of a key's value that starts at `offset`, a multiple of 4 KiB.
    pub fn fill(&self, key: u64, offset: usize, part: &mut [u8]) {
        part.copy_from_slice(&self.body[offset..][..part.len()]);
        self.stamp(key, offset, part);
    }

    /// Turns such a part of any key's value into that of `key`.
    pub fn stamp(&self, key: u64, offset: usize, part: &mut [u8]) {
        for (index, page) in part.chunks_mut(PAGE).enumerate() {
            let len = page.len().min(STAMP);
            page[..len].copy_from_slice(&self.stamp_of(key, offset + index * PAGE)[..len]);
        }
    }

    /// Looks at one stamp in each block that a CRC covers.
    pub fn matches(&self, key: u64, offset: usize, part: &[u8]) -> bool {
        part.chunks(BLOCK).enumerate().all(|(index, block)| {
            self.stamp_of(key, offset + index * BLOCK).starts_with(&block[..block.len().min(STAMP)])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_key_s_value_or_a_misplaced_block_does_not_match() {
        let pattern = Pattern::new(&Recipe::new(3 * BLOCK + 3, 2, Vec::new()));
        let mut value = vec![0; pattern.size()];
        pattern.fill(1, 0, &mut value);
        assert!(pattern.matches(1, 0, &value) && pattern.matches(1, BLOCK, &value[BLOCK..]));
        assert!(!pattern.matches(0, 0, &value) && !pattern.matches(1, 0, &value[BLOCK..]));
    }
}
