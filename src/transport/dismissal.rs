//! Why a node ends a connection, in words for the client and for the log.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::HANDSHAKE_LIMIT;
use crate::wire::{Head, Kind, Malformed};

const LOG_PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: usize = 10;

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Dismissal {
    #[error("{0}; use a client that follows docs/protocol.md, and check the network")]
    Broke(#[from] Malformed),
    #[error("it did not prove the token; give it the file that `token_file` names")]
    Denied,
    #[error("its handshake took over {HANDSHAKE_LIMIT:?}; check the client and the network")]
    Late,
    #[error("the worker is full and its handshake was the oldest; close some connections, or try again")]
    Displaced,
    #[error(
        "it held memory and moved under 1 MiB in {0:?}; poll the client or read its replies more often, or check the network"
    )]
    Stalled(Duration),
}

impl Dismissal {
    /// The connection's last frame.
    pub fn frame(self) -> Head {
        match self {
            Self::Denied => Head::new(Kind::Denied, &[], 0),
            _ => Head::new(Kind::Goodbye, &[self.to_string().as_bytes()], 0),
        }
    }
}

/// Logs that a client was turned away, unless a flood of them has used up the process's allowance.
pub fn report(client: Option<SocketAddr>, reason: impl Display, now: Instant) {
    static ALLOWANCE: Mutex<Allowance> = Mutex::new(Allowance::new());
    let Some(left_out) = ALLOWANCE.lock().spend(now) else { return };
    let client = client.map_or_else(|| "a client".to_owned(), |address| format!("client {address}"));
    match left_out {
        0 => tracing::warn!("turned {client} away: {reason}"),
        _ => tracing::warn!("turned {client} away, after {left_out} that were not logged: {reason}"),
    }
}

struct Allowance {
    renewal: Option<Instant>,
    lines: usize,
    left_out: u64,
}

impl Allowance {
    const fn new() -> Self {
        Self { renewal: None, lines: 0, left_out: 0 }
    }

    /// `None` if the line must be left out; otherwise how many were since the last.
    fn spend(&mut self, now: Instant) -> Option<u64> {
        if self.renewal.is_none_or(|renewal| now >= renewal) {
            (self.renewal, self.lines) = (Some(now + LOG_PERIOD), 0);
        }
        if self.lines == LINES_PER_PERIOD {
            self.left_out += 1;
            return None;
        }
        self.lines += 1;
        Some(std::mem::take(&mut self.left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_few_lines_and_the_next_line_counts_the_rest() {
        let (mut allowance, start) = (Allowance::new(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| allowance.spend(start)).count(), LINES_PER_PERIOD);
        assert_eq!(allowance.spend(start + LOG_PERIOD), Some(990));
        assert_eq!(allowance.spend(start + LOG_PERIOD), Some(0));
    }
}
