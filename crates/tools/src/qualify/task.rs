//! What the workers are to do with a drive, and which operation comes next. It does no I/O.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::profile::{Load, Order, Pattern};
use super::stamp::{Stamp, gcd};
use nvmerail_proto::limits::{PAGE, narrow};

/// A way through every block of a drive, lap after lap. The last block may be short.
#[derive(Clone, Copy)]
pub struct Walk {
    pages: u64,
    block_pages: u64,
    order: Order,
    stride: u64,
}

impl Walk {
    pub fn new(pages: u64, block_bytes: usize, order: Order) -> Self {
        let block_pages = (block_bytes / PAGE) as u64;
        let blocks = pages.div_ceil(block_pages);
        // The golden section spreads best, and a stride with no common factor meets every block.
        let golden: u64 = narrow(u128::from(blocks) * 618_033_988_750 / 1_000_000_000_000);
        let stride = (golden..).find(|&stride| gcd(blocks, stride) == 1).unwrap_or(1);
        Self { pages, block_pages, order, stride }
    }

    pub fn blocks(&self) -> u64 {
        self.pages.div_ceil(self.block_pages)
    }

    fn at(&self, step: u64) -> Range<u64> {
        let (blocks, place) = (self.blocks(), step % self.blocks());
        let block = match self.order {
            Order::Ascending => place,
            Order::Descending => blocks - 1 - place,
            Order::Scattered => narrow(u128::from(place) * u128::from(self.stride) % u128::from(blocks)),
        };
        block * self.block_pages..self.pages.min((block + 1) * self.block_pages)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// With no look at the bytes.
    Read,
    Write,
    /// Reads, and holds each page against what was written there.
    Check,
    /// The same, where a later lap may have been under way.
    CheckAfterCut,
    Flush,
}

#[derive(Clone)]
pub enum Work {
    Timed { load: Load, pages: u64, warm_up: Duration, time: Duration },
    Steps { action: Action, walk: Walk, steps: Range<u64> },
}

/// All workers of a drive share it.
pub struct Task {
    pub work: Work,
    /// Tells its pages from those of any other task.
    run: u64,
    taken: AtomicU64,
}

pub struct Operation {
    pub action: Action,
    /// That of its first page.
    pub stamp: Stamp,
    pub len: usize,
}

impl Task {
    pub fn timed(load: Load, pages: u64, warm_up: Duration, time: Duration) -> Self {
        // A sequential load starts anywhere, so that it does not meet what the last one left in a cache.
        let taken = AtomicU64::new(fastrand::u64(..pages));
        Self { work: Work::Timed { load, pages, warm_up, time }, run: fastrand::u64(..), taken }
    }

    pub fn steps(action: Action, walk: Walk, steps: Range<u64>, run: u64) -> Self {
        Self { taken: AtomicU64::new(steps.start), work: Work::Steps { action, walk, steps }, run }
    }

    /// So that no two drives get the same bytes, and one cannot answer for another.
    pub fn for_drive(self, number: usize) -> Self {
        Self { run: self.run ^ number as u64, ..self }
    }

    pub fn flush() -> Self {
        Self::steps(Action::Flush, Walk::new(1, PAGE, Order::Ascending), 0..1, 0)
    }

    pub fn warm_up(&self) -> Duration {
        if let Work::Timed { warm_up, .. } = self.work { warm_up } else { Duration::ZERO }
    }

    /// `None` is the end.
    pub fn next(&self, elapsed: Duration, random: &mut fastrand::Rng) -> Option<Operation> {
        let take = || self.taken.fetch_add(1, Ordering::Relaxed);
        let (action, pages, lap) = match &self.work {
            Work::Timed { warm_up, time, .. } if elapsed >= *warm_up + *time => return None,
            Work::Timed { load, pages, .. } => {
                let block_pages = (load.size / PAGE) as u64;
                let block = match load.pattern {
                    Pattern::Random => random.u64(..pages / block_pages),
                    Pattern::Sequential => take() % (pages / block_pages),
                };
                let action = if random.u8(..100) < load.read_percent { Action::Read } else { Action::Write };
                (action, block * block_pages..(block + 1) * block_pages, random.u64(..))
            }
            Work::Steps { action, walk, steps } => {
                let step = Some(take()).filter(|step| steps.contains(step))?;
                (*action, walk.at(step), step / walk.blocks())
            }
        };
        let len = narrow::<usize, _>(pages.end - pages.start) * PAGE;
        Some(Operation { action, stamp: Stamp { run: self.run, page: pages.start, lap }, len })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_order_meets_every_page_once_in_a_lap() {
        for (pages, order) in (1..200).flat_map(|pages| {
            [Order::Ascending, Order::Descending, Order::Scattered].map(|order| (pages, order))
        }) {
            let walk = Walk::new(pages, 3 * PAGE, order);
            let mut met: Vec<_> = (5..5 + walk.blocks()).flat_map(|step| walk.at(step)).collect();
            met.sort_unstable();
            assert!(met.into_iter().eq(0..pages), "{pages} pages, {order:?}");
        }
    }
}
