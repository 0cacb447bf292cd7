//! What each client does, and which of a worker's were the busiest in the last second.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use nvmerail_proto::limits::PAGE;
use nvmerail_proto::stats::ClientRates;
use nvmerail_server::ClientInfo;

const PERIOD: Duration = Duration::from_secs(1);
/// How many connections a worker reports, and how many clients a shard.
const MOST_CONNECTIONS: usize = 256;
const MOST_CLIENTS: usize = 10;

/// Of one connection in one period.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub reads: u64,
    pub writes: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl Tally {
    fn load(&self) -> u64 {
        PAGE as u64 * (self.reads + self.writes) + self.sent_bytes + self.received_bytes
    }
}

type Tallies = Vec<(Arc<ClientInfo>, Tally)>;

/// The part that other threads read.
pub struct SharedClients {
    /// By their ids.
    pub open: Mutex<BTreeMap<u64, Arc<ClientInfo>>>,
    /// With the length of their period.
    busiest: Mutex<(Tallies, Duration)>,
}

impl Default for SharedClients {
    fn default() -> Self {
        Self {
            open: Mutex::default(),
            busiest: Mutex::new((Vec::with_capacity(2 * MOST_CONNECTIONS), PERIOD)),
        }
    }
}

/// Gathers the tallies of a period. It allocates nothing.
pub struct Ranking {
    began: Instant,
    tallies: Tallies,
}

impl Ranking {
    pub fn new(now: Instant) -> Self {
        Self { began: now, tallies: Vec::with_capacity(2 * MOST_CONNECTIONS) }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.began + PERIOD
    }

    pub fn add(&mut self, info: &Arc<ClientInfo>, tally: Tally) {
        info.requests.add(tally.reads + tally.writes);
        info.sent_bytes.add(tally.sent_bytes);
        info.received_bytes.add(tally.received_bytes);
        if self.tallies.len() == 2 * MOST_CONNECTIONS {
            self.tallies
                .select_nth_unstable_by_key(MOST_CONNECTIONS, |(_, tally)| std::cmp::Reverse(tally.load()));
            self.tallies.truncate(MOST_CONNECTIONS);
        }
        self.tallies.extend((tally.load() > 0).then(|| (Arc::clone(info), tally)));
    }

    pub fn publish(&mut self, shared: &SharedClients, now: Instant) {
        let (tallies, period) = &mut *shared.busiest.lock();
        std::mem::swap(tallies, &mut self.tallies);
        (*period, self.began) = (now - self.began, now);
        self.tallies.clear();
    }
}

pub fn busiest<'a>(workers: impl Iterator<Item = &'a SharedClients>) -> Vec<ClientRates> {
    let mut clients = BTreeMap::<_, ClientRates>::new();
    for (tallies, period) in workers.map(|worker| worker.busiest.lock().clone()) {
        for (info, tally) in tallies {
            let identity = (
                info.address.map(|address| address.ip().to_canonical()),
                info.transport.to_string(),
                info.name(),
            );
            let (rates, rate) =
                (clients.entry(identity.clone()).or_default(), |count| count as f64 / period.as_secs_f64());
            (rates.host, rates.transport, rates.name) = identity;
            rates.connections += 1;
            rates.reads_per_s += rate(tally.reads);
            rates.writes_per_s += rate(tally.writes);
            rates.sent_bytes_per_s += rate(tally.sent_bytes);
            rates.received_bytes_per_s += rate(tally.received_bytes);
        }
    }
    let mut all = Vec::from_iter(clients.into_values());
    all.sort_by(|one, other| other.load().total_cmp(&one.load()));
    all.truncate(MOST_CLIENTS);
    all
}
