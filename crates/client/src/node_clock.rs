//! What a client knows of a node's monotonic clock: a reading that it has certainly passed.
//!
//! A write's deadline is such a reading for some time ahead. Once that time has come on the client's own
//! clock, the write can no longer be ordered, and only then may the client call its outcome unknown.

use std::time::Instant;

use nvmerail_proto::wire::Timestamp;

/// The node's clock may run slower than ours by one part in this many. NTP slews each by half of that at most.
const DRIFT: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NodeClock {
    reading: Timestamp,
    /// The reading had reached us by then.
    pub seen_at: Instant,
}

impl NodeClock {
    pub fn new(reading: Timestamp, seen_at: Instant) -> Self {
        Self { reading, seen_at }
    }

    /// A reading that the node's clock has reached by `time`, which must not be before it was seen.
    pub fn passed_by(&self, time: Instant) -> Timestamp {
        let elapsed = time.saturating_duration_since(self.seen_at);
        self.reading.plus(elapsed - elapsed / DRIFT)
    }

    /// Takes a reading that was made between `asked_at` and `seen_at`.
    ///
    /// One that lay unread for a while says less than is known already, and is ignored. One from before
    /// it can have been made shows that the node's clock has stood still, as in a paused virtual machine.
    pub fn observe(&mut self, reading: Timestamp, asked_at: Instant, seen_at: Instant) {
        if !(self.passed_by(asked_at)..self.passed_by(seen_at)).contains(&reading) {
            *self = Self { reading, seen_at };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_is_never_ahead_of_the_node_and_a_reply_that_lay_unread_does_not_set_it_back() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let reading = |seconds| Timestamp::at(start, at(seconds));
        let mut clock = NodeClock::new(reading(0), at(0));
        assert_eq!(clock.passed_by(at(1000)), reading(999));
        clock.observe(reading(10), at(10), at(500));
        assert_eq!(clock.passed_by(at(1000)), reading(999));
        clock.observe(reading(1000), at(1000), at(1000));
        assert_eq!(clock.passed_by(at(1000)), reading(1000));
        clock.observe(reading(1100), at(2000), at(2000));
        assert_eq!(clock.passed_by(at(2000)), reading(1100), "the node was paused for 900 s");
    }
}
