//! One worker's share of the node's memory budget: the heap that its clients can make it hold.
//!
//! Bulk uses get half of it at most, so clients that stall with large buffers cannot keep others from
//! connecting or from being served.

use std::sync::Arc;

use nvmerail_proto::limits::{MAX_RECORD, narrow};
use nvmerail_proto::stats::Counter;

/// One part in this many of a quota is kept for new connections and requests.
const RESERVE_PART: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// A connection, or a request in flight.
    Basic,
    /// A large command or reply, or a buffer that was spilled from the arena.
    Bulk,
}

/// Only its worker charges it. Any thread may read it.
#[derive(Debug)]
pub struct Quota {
    limit: Counter,
    used: Counter,
    used_in_bulk: Counter,
    refusals: Counter,
}

impl Quota {
    /// The limit is known only once the node has recovered its drives and mapped its arenas.
    pub fn unlimited() -> Arc<Self> {
        let [limit, used, used_in_bulk, refusals] = std::array::from_fn(|_| Counter::default());
        limit.set(u64::MAX);
        Arc::new(Self { limit, used, used_in_bulk, refusals })
    }

    pub fn set_limit(&self, bytes: u64) {
        self.limit.set(bytes);
    }

    pub fn limit(&self) -> u64 {
        self.limit.get()
    }

    pub fn used(&self) -> u64 {
        self.used.get()
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.get()
    }

    /// The bytes that can still be charged for this use.
    pub fn available(&self, purpose: Use) -> usize {
        let left = self.limit().saturating_sub(self.used());
        narrow(match purpose {
            Use::Basic => left,
            Use::Bulk => (self.limit() / 2)
                .saturating_sub(self.used_in_bulk.get())
                .min(left.saturating_sub(self.limit() / RESERVE_PART)),
        })
    }

    /// Whether so much is taken that what stalled or idle clients hold should be won back.
    pub fn is_short(&self) -> bool {
        (self.available(Use::Bulk) as u64) < self.limit() / 4
    }

    /// Whether new clients may soon be refused, although bulk uses hold memory.
    #[inline]
    pub fn is_nearly_used_up(&self) -> bool {
        self.used_in_bulk.get() > 0 && (self.available(Use::Basic) as u64) < self.limit() / RESERVE_PART
    }

    /// Whether bulk uses leave too little for one more record.
    pub fn is_too_full_to_spill(&self) -> bool {
        self.used_in_bulk.get() > 0 && self.available(Use::Bulk) < MAX_RECORD
    }

    pub fn charge(self: &Arc<Self>, purpose: Use, bytes: usize) -> Option<Charge> {
        let mut charge = Charge::empty(self, purpose);
        charge.try_resize(bytes).then_some(charge)
    }
}

/// Bytes that count against a quota until this is dropped.
#[derive(Debug)]
pub struct Charge {
    quota: Arc<Quota>,
    purpose: Use,
    bytes: u32,
}

impl Charge {
    pub fn empty(quota: &Arc<Quota>, purpose: Use) -> Self {
        Self { quota: Arc::clone(quota), purpose, bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }

    pub fn quota(&self) -> &Arc<Quota> {
        &self.quota
    }

    /// Changes nothing, and counts a refusal, if the quota cannot cover the growth.
    #[inline]
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        let growth = bytes.saturating_sub(self.bytes as usize);
        let fits = growth == 0 || growth <= self.quota.available(self.purpose);
        if fits {
            self.resize(bytes)
        } else {
            self.quota.refusals.add(1)
        }
        fits
    }

    /// For memory that is held already. It may overdraw the quota, which then refuses all else.
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        let old = std::mem::replace(&mut self.bytes, narrow(bytes));
        let update = |counter: &Counter| counter.set(counter.get() - u64::from(old) + bytes as u64);
        update(&self.quota.used);
        if self.purpose == Use::Bulk {
            update(&self.quota.used_in_bulk);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bulk_leaves_half_for_basic_uses_and_every_charge_comes_back() {
        let quota = Quota::unlimited();
        quota.set_limit(1000);
        let mut bulk = quota.charge(Use::Bulk, 400).unwrap();
        assert!(quota.is_short() && !bulk.try_resize(501) && bulk.try_resize(500));
        let basic = quota.charge(Use::Basic, 500).unwrap();
        assert!(quota.charge(Use::Basic, 1).is_none());
        drop((bulk, basic));
        assert_eq!((quota.used(), quota.refusals(), quota.is_short()), (0, 2, false));
    }
}
