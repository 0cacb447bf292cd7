//! Who loads a shard, and which requests were slow.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// What a request can wait for. `docs/slowness.md` explains each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wait {
    Drive,
    DriveQueue,
    Memory,
    Client,
    Space,
    Commit,
    Backups,
    Move,
    #[default]
    EarlierCommands,
}

impl Wait {
    pub const NAMES: [&str; 9] = [
        "drive",
        "drive_queue",
        "memory",
        "client",
        "space",
        "commit",
        "backups",
        "move",
        "earlier_commands",
    ];
}

/// One entry of a shard's log of slow requests.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SlowRequest {
    /// It rises with each entry.
    pub id: u64,
    /// When it ended, in milliseconds since 1970.
    pub ended_at_ms: u64,
    /// How long it stayed in the node.
    pub duration_us: u64,
    /// `get`, `put`, `delete`, `stat`, `touch`, `expire`, `list`, `count` or `flush`.
    pub op: String,
    /// The first 64 bytes of its key, escaped as `ls` shows them.
    pub key: String,
    /// The bytes of value that it moved.
    pub bytes: u64,
    /// The position of its key's drive, if it has a key.
    pub drive: Option<usize>,
    /// The client's end of its connection.
    pub client: Option<SocketAddr>,
    /// The name that a Redis client has given itself.
    pub client_name: String,
    /// Where its time went, by what it waited for.
    pub waited_us: BTreeMap<String, u64>,
}

impl SlowRequest {
    /// How many a table of the slowest has.
    #[doc(hidden)]
    pub const SHOWN: usize = 5;

    /// What it waited for, the longest first.
    pub fn waits(&self) -> Vec<(&str, u64)> {
        let mut waits = Vec::from_iter(self.waited_us.iter().map(|(name, &time)| (name.as_str(), time)));
        waits.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
        waits
    }
}

/// What one client did in the last second. Connections count as one client if the first three fields are the same.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClientRates {
    /// Its machine.
    pub host: Option<IpAddr>,
    /// `tcp`, `rdma` or `redis`.
    pub transport: String,
    /// The name that a Redis client has given itself.
    pub name: String,
    /// Those of its connections that had requests.
    pub connections: u64,
    /// Its requests for keys that change nothing.
    pub reads_per_s: f64,
    /// Its other requests for keys.
    pub writes_per_s: f64,
    /// Value bytes sent to it.
    pub sent_bytes_per_s: f64,
    /// Value bytes taken from it.
    pub received_bytes_per_s: f64,
}

impl ClientRates {
    /// In bytes, with a request counting for a page.
    #[doc(hidden)]
    pub fn load(&self) -> f64 {
        4096.0 * (self.reads_per_s + self.writes_per_s) + self.sent_bytes_per_s + self.received_bytes_per_s
    }
}
