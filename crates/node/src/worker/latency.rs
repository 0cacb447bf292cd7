//! How long requests stay in a worker. It goes by the times of the steps, and so reads no clock itself.

use std::time::Instant;

use nvmerail_proto::stats::{Latencies, TimedOp};

#[derive(Default)]
pub struct Timer {
    first_step: Option<Instant>,
    now_ns: u64,
    /// The requests that ended in this step, each with its arrival.
    ended: Vec<(TimedOp, u64)>,
}

impl Timer {
    /// Counts the last step's requests, since their replies have left only now.
    #[inline]
    pub fn begin_step(&mut self, now: Instant, latencies: &Latencies) {
        let age = now.saturating_duration_since(*self.first_step.get_or_insert(now));
        self.now_ns = self.now_ns.max(age.as_secs() * 1_000_000_000 + u64::from(age.subsec_nanos()));
        for (op, arrived_ns) in self.ended.drain(..) {
            latencies[op as usize].observe(self.now_ns - arrived_ns);
        }
    }

    pub fn now_ns(&self) -> u64 {
        self.now_ns
    }

    pub fn reserve(&mut self, requests: usize) {
        self.ended.reserve(requests);
    }

    #[inline]
    pub fn end(&mut self, arrival: Option<(TimedOp, u64)>) {
        self.ended.extend(arrival);
    }
}
