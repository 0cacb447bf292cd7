//! What any thread may know of a connection: whose it is, and what it has done.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use nvmerail_proto::config::Scheme;
use nvmerail_proto::stats::Counter;

pub struct ClientInfo {
    pub id: u64,
    pub transport: Scheme,
    /// The client's end of the connection.
    pub address: Option<SocketAddr>,
    pub opened_at: Instant,
    /// What a Redis client has said of itself: its name, its library, and that one's version.
    pub labels: Mutex<[String; 3]>,
    /// Its worker adds to these once a second.
    pub requests: Counter,
    pub sent_bytes: Counter,
    pub received_bytes: Counter,
}

impl ClientInfo {
    pub fn new(transport: Scheme, address: Option<SocketAddr>) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (id, opened_at) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), Instant::now());
        let (labels, [requests, sent_bytes, received_bytes]) = Default::default();
        Arc::new(Self { id, transport, address, opened_at, labels, requests, sent_bytes, received_bytes })
    }

    pub fn name(&self) -> String {
        self.labels.lock()[0].clone()
    }
}
