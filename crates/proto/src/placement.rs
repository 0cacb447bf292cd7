//! Which drive of a shard holds a key: a weighted rendezvous hash in integer arithmetic.
//!
//! This is part of the disk format. Changing any result strands stored keys.

/// The one hash of a key, which picks its drive and its place in the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyHash(pub u64);

impl KeyHash {
    #[inline]
    pub fn of(key: &[u8]) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(key))
    }
}

#[derive(Clone, Debug)]
pub struct Placement {
    weights: Vec<u64>,
    /// Those that have a weight.
    positions: Vec<usize>,
    uniform: bool,
}

impl Placement {
    /// Takes one weight per drive position. One of 0 gets no key.
    pub fn new(weights: Vec<u64>) -> Self {
        let positions = Vec::from_iter((0..weights.len()).filter(|&position| weights[position] > 0));
        let first = weights[*positions.first().expect("some position has a weight")];
        Self { uniform: positions.iter().all(|&position| weights[position] == first), weights, positions }
    }

    /// The position with the least `-log2(draw) / weight`. A tie goes to the higher draw.
    #[inline]
    pub fn position_of(&self, key: KeyHash) -> usize {
        let mut best = (self.positions[0], draw(key, self.positions[0]));
        for &position in &self.positions[1..] {
            let drawn = draw(key, position);
            // The logarithm is monotonic, so between equal weights the draws alone decide.
            let wins = if self.uniform {
                drawn > best.1
            } else {
                let mine = u128::from(minus_log2(drawn)) * u128::from(self.weights[best.0]);
                let theirs = u128::from(minus_log2(best.1)) * u128::from(self.weights[position]);
                mine < theirs || (mine == theirs && drawn > best.1)
            };
            if wins {
                best = (position, drawn);
            }
        }
        best.0
    }
}

/// Output number `position` of SplitMix64, seeded with the key's hash.
#[inline]
fn draw(key: KeyHash, position: usize) -> u64 {
    let mut z = key.0.wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// `-log2(draw / 2^64)` with 32 fractional bits, interpolated in [`LOG2`].
fn minus_log2(draw: u64) -> u64 {
    let zeros = (draw | 1).leading_zeros();
    let mantissa = (draw | 1) << zeros;
    let (row, between) = (usize::from((mantissa << 1).to_be_bytes()[0]), (mantissa << 9) >> 32);
    let fraction = LOG2[row] + (((LOG2[row + 1] - LOG2[row]) * between) >> 32);
    ((u64::from(zeros) + 1) << 32) - fraction
}

/// `log2(1 + row / 256)` with 32 fractional bits, rounded down.
const LOG2: [u64; 257] = {
    let mut table = [1 << 32; 257];
    let mut row = 0;
    while row < 256 {
        // Squaring doubles the logarithm, which shifts its next bit out.
        let (mut x, mut log, mut bits) = ((256 + row as u128) << 54, 0, 0);
        while bits < 32 {
            x = (x * x) >> 62;
            log <<= 1;
            if x >= 2 << 62 {
                x >>= 1;
                log |= 1;
            }
            bits += 1;
        }
        table[row] = log;
        row += 1;
    }
    table
};

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(count: u32) -> impl Iterator<Item = KeyHash> {
        (0..count).map(|number| KeyHash::of(format!("key-{number}").as_bytes()))
    }

    #[test]
    fn placement_never_changes() {
        assert_eq!(KeyHash::of(b"").0, 0x2d06_8005_38d3_94c2);
        assert_eq!(draw(KeyHash(0), 0), 0xe220_a839_7b1d_cdaf);
        let place = |weights: &[u64]| {
            let placement = Placement::new(weights.to_vec());
            keys(16).map(|key| placement.position_of(key)).collect::<Vec<_>>()
        };
        assert_eq!(place(&[5; 8]), [6, 3, 0, 6, 3, 7, 6, 0, 6, 4, 2, 0, 3, 5, 0, 5]);
        assert_eq!(place(&[1, 2, 4]), [1, 2, 0, 2, 0, 2, 2, 1, 1, 2, 2, 2, 1, 2, 0, 2]);
    }

    #[test]
    fn each_drive_gets_its_share() {
        for weights in [vec![1; 8], vec![100, 200, 400, 1300]] {
            let placement = Placement::new(weights.clone());
            let mut counts = vec![0u32; weights.len()];
            keys(400_000).for_each(|key| counts[placement.position_of(key)] += 1);
            for (count, weight) in counts.iter().zip(&weights) {
                let share = 400_000.0 * *weight as f64 / weights.iter().sum::<u64>() as f64;
                assert!((f64::from(*count) / share - 1.0).abs() < 0.025, "{counts:?}");
            }
        }
    }

    #[test]
    fn only_the_keys_of_a_position_that_comes_or_goes_move() {
        let (all, fewer) = (Placement::new(vec![3, 5, 4]), Placement::new(vec![0, 5, 4]));
        for key in keys(10_000) {
            let (with, without) = (all.position_of(key), fewer.position_of(key));
            assert!(without != 0 && (with == without || with == 0));
        }
    }

    #[test]
    fn the_shortcut_for_equal_weights_agrees_with_the_full_rule() {
        let short = Placement::new(vec![9; 8]);
        let full = Placement { uniform: false, ..short.clone() };
        assert!(keys(100_000).all(|key| short.position_of(key) == full.position_of(key)));
    }
}
