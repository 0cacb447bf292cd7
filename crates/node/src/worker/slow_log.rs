//! Where each request's time goes, and a shard's log of those that took too long. Neither allocates.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use nvmerail_proto::limits::{CHUNK, narrow};
use nvmerail_proto::stats::{SlowRequest, TimedOp, Wait};
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::Op;
use nvmerail_server::ClientInfo;

const ENTRIES: usize = 128;
const ENTRIES_IN_THE_STATUS: usize = 32;
const KEY_BYTES: usize = 64;

/// Its times are those of the worker's [timer](super::latency::Timer).
/// A quick GET touches only the fields before `waited_ns`, so they lie together.
#[derive(Clone)]
#[repr(C)]
pub struct Trace {
    pub op: Op,
    pub arrived_ns: u64,
    /// What it waits for, and since when.
    awaited: (Wait, u64),
    pub bytes: usize,
    position: usize,
    key_len: usize,
    /// They add up to the time from its arrival until the present wait began.
    waited_ns: [u64; Wait::NAMES.len()],
    key: [u8; KEY_BYTES],
}

impl Default for Trace {
    fn default() -> Self {
        let (awaited, waited_ns) = Default::default();
        Self {
            op: Op::Unknown,
            arrived_ns: 0,
            awaited,
            waited_ns,
            bytes: 0,
            position: 0,
            key_len: 0,
            key: [0; KEY_BYTES],
        }
    }
}

impl Trace {
    #[inline(always)]
    pub fn begin(&mut self, op: Op, position: usize, now_ns: u64) {
        if self.awaited.1 > self.arrived_ns {
            self.waited_ns = Default::default();
        }
        (self.op, self.arrived_ns, self.awaited) = (op, now_ns, (Wait::default(), now_ns));
        (self.bytes, self.position, self.key_len) = (0, position, 0);
    }

    /// `None` if its latency is not measured.
    #[inline(always)]
    pub fn timed_op(&self) -> Option<TimedOp> {
        match self.op {
            Op::Get => Some(TimedOp::Get),
            op if op.is_put() => Some(TimedOp::Put),
            Op::Delete => Some(TimedOp::Delete),
            _ => None,
        }
    }

    /// `None` for what the nodes ask of each other and for the operator's requests, which may be meant to wait.
    fn name(&self) -> Option<&'static str> {
        match self.op {
            Op::Stat | Op::Footprint | Op::GetPartList => Some("stat"),
            Op::Touch => Some("touch"),
            Op::Expire => Some("expire"),
            Op::List => Some("list"),
            Op::Count => Some("count"),
            Op::Flush => Some("flush"),
            _ => self.timed_op().map(|op| TimedOp::NAMES[op as usize]),
        }
    }

    pub fn set_key(&mut self, key: &[u8]) {
        self.key_len = key.len().min(KEY_BYTES);
        self.key[..self.key_len].copy_from_slice(&key[..self.key_len]);
    }

    #[inline(always)]
    pub fn wait_for(&mut self, next: Wait, now_ns: u64) {
        let (awaited, since) = std::mem::replace(&mut self.awaited, (next, now_ns));
        if now_ns > since {
            self.waited_ns[awaited as usize] += now_ns - since;
        }
    }

    /// Whether it has taken longer than `limit_ns` for each MiB that it has begun.
    pub fn is_slow(&self, limit_ns: u64, now_ns: u64) -> bool {
        self.name().is_some()
            && now_ns - self.arrived_ns > limit_ns.saturating_mul(self.bytes.div_ceil(CHUNK).max(1) as u64)
    }
}

#[derive(Clone, Default)]
struct Entry {
    ended_at: Duration,
    trace: Trace,
    client: Option<Arc<ClientInfo>>,
}

#[derive(Clone)]
pub struct SlowLog {
    /// A ring, by id.
    entries: Vec<Entry>,
    /// The ids that it shows.
    first: u64,
    next: u64,
    /// Of all entries that it has ever had.
    pub waited_ns: [u64; Wait::NAMES.len()],
}

impl Default for SlowLog {
    fn default() -> Self {
        Self { entries: vec![Entry::default(); ENTRIES], first: 0, next: 0, waited_ns: Default::default() }
    }
}

impl SlowLog {
    pub fn add(&mut self, trace: &Trace, client: Option<Arc<ClientInfo>>, ended_at: Duration) {
        self.waited_ns.iter_mut().zip(trace.waited_ns).for_each(|(sum, time)| *sum += time);
        self.entries[narrow::<usize, _>(self.next) % ENTRIES] =
            Entry { ended_at, trace: trace.clone(), client };
        self.next += 1;
        self.first = self.first.max(self.next.saturating_sub(ENTRIES as u64));
    }

    pub fn forget(&mut self) {
        self.first = self.next;
    }

    /// Those that are among the slowest since some time, so that a watch with any interval finds its own. The newest first.
    pub fn for_the_status(&self) -> Vec<SlowRequest> {
        let mut chosen = Vec::<SlowRequest>::new();
        for request in self.requests() {
            if chosen.iter().filter(|newer| newer.duration_us >= request.duration_us).count()
                < SlowRequest::SHOWN
            {
                chosen.push(request);
            }
        }
        chosen.sort_by_key(|request| Reverse(request.duration_us));
        chosen.truncate(ENTRIES_IN_THE_STATUS);
        chosen.sort_by_key(|request| Reverse(request.id));
        chosen
    }

    /// The newest first.
    pub fn requests(&self) -> impl Iterator<Item = SlowRequest> {
        (self.first..self.next).rev().map(|id| {
            let Entry { ended_at, trace, client } = &self.entries[narrow::<usize, _>(id) % ENTRIES];
            let waits = Wait::NAMES.iter().zip(trace.waited_ns).filter(|&(_, time)| time >= 1000);
            let mut request = SlowRequest::default();
            (request.id, request.ended_at_ms) = (id, narrow(ended_at.as_millis()));
            request.duration_us = trace.waited_ns.iter().sum::<u64>() / 1000;
            request.op = trace.name().unwrap_or_default().to_owned();
            request.key = Escaped(&trace.key[..trace.key_len]).to_string();
            (request.bytes, request.drive) =
                (trace.bytes as u64, trace.op.is_on_key().then_some(trace.position));
            request.client = client.as_ref().and_then(|info| info.address);
            request.client_name = client.as_ref().map_or_else(String::new, |info| info.name());
            request.waited_us = waits.map(|(name, time)| (name.to_string(), time / 1000)).collect();
            request
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_trace_has_only_its_own_waits() {
        let mut trace = Trace::default();
        for (arrived_ns, waited_ns) in [(10, 5), (20, 0), (30, 7), (40, 1)] {
            trace.begin(Op::Get, 0, arrived_ns);
            trace.wait_for(Wait::Drive, arrived_ns);
            trace.wait_for(Wait::default(), arrived_ns + waited_ns);
            assert_eq!(
                (trace.waited_ns[Wait::Drive as usize], trace.waited_ns.iter().sum()),
                (waited_ns, waited_ns)
            );
        }
    }

    #[test]
    fn the_status_has_the_slowest_of_each_recent_period() {
        let mut log = SlowLog::default();
        for took_us in [[9000; 40].as_slice(), &[1000], &[25; 60]].concat() {
            let mut trace = Trace::default();
            trace.wait_for(Wait::default(), took_us * 1000);
            log.add(&trace, None, Duration::ZERO);
        }
        let shown = Vec::from_iter(log.for_the_status().iter().map(|request| request.duration_us));
        assert_eq!(shown, [[25; 5].as_slice(), &[1000], &[9000; 5]].concat());
    }
}
