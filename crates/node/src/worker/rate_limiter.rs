//! The bytes that a background task may still cover in this tick.

use super::times::TICK;

pub struct RateLimiter {
    per_tick: i64,
    /// A large operation takes it below zero, and later ticks pay that back. None of it is saved up.
    credit: i64,
}

impl RateLimiter {
    /// Takes bytes a second.
    pub fn new(rate: u64) -> Self {
        let per_tick = (u128::from(rate) * TICK.as_millis()).div_ceil(1000);
        Self { per_tick: per_tick.try_into().unwrap_or(i64::MAX), credit: 0 }
    }

    pub fn is_off(&self) -> bool {
        self.per_tick == 0
    }

    pub fn tick(&mut self) {
        self.credit = self.credit.min(0) + self.per_tick;
    }

    #[inline]
    pub fn left(&self) -> usize {
        self.credit.try_into().unwrap_or(0)
    }

    #[inline]
    pub fn spend(&mut self, bytes: usize) {
        self.credit -= bytes.cast_signed() as i64;
    }
}
