//! A fuzzer's bytes, read as a series of choices.
//!
//! Past its end the input gives zeros, and zero is always the harmless choice.

use crate::limits::narrow;

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn take(&mut self, most: usize) -> &'a [u8] {
        self.0.split_off(..most.min(self.0.len())).unwrap_or_default()
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, taken) = ([0; N], self.take(N));
        array[..taken.len()].copy_from_slice(taken);
        array
    }

    pub fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    pub fn below(&mut self, bound: usize) -> usize {
        let drawn = if bound <= 256 { self.byte().into() } else { u32::from_le_bytes(self.array()) };
        drawn as usize % bound
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    /// Up to `most` bytes as they stand.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1);
        self.take(len)
    }

    /// A number of up to `bits` bits. Half are next to a power of two, where the limits lie.
    pub fn number(&mut self, bits: usize) -> u64 {
        let number = match self.below(4) {
            0 => u128::from(self.byte()),
            1 => (u64::from_le_bytes(self.array()) >> self.below(64)).into(),
            _ => (1u128 << self.below(bits + 1)).wrapping_add_signed(self.below(3) as i128 - 1),
        };
        narrow(number & ((1 << bits) - 1))
    }

    /// Overwrites up to four spans, of a field's size each.
    pub fn patch(&mut self, bytes: &mut [u8]) {
        if bytes.is_empty() {
            return;
        }
        for _ in 0..=self.below(4) {
            let width = 1 << self.below(4);
            let at = self.below(bytes.len().div_ceil(width.min(4))) * width.min(4);
            let field = self.number(8 * width).to_le_bytes();
            bytes[at..].iter_mut().zip(&field[..width]).for_each(|(to, &byte)| *to = byte);
        }
    }
}

/// Fails unless random inputs take a fuzz target through each stage, since a shallow one proves nothing.
pub fn assert_reaches(target: fn(&[u8]) -> Vec<&'static str>, inputs: usize, stages: &[&str]) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut missing = stages.to_vec();
    for _ in 0..inputs {
        let mut input = vec![0; random.usize(..256)];
        random.fill(&mut input);
        let reached = target(&input);
        missing.retain(|stage| !reached.contains(stage));
        if missing.is_empty() {
            return;
        }
    }
    panic!("no input reached {missing:?}");
}
