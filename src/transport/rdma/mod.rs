//! `rdma://`: rdma_cm and reliable queue pairs.
//!
//! Frames travel in SENDs. The node RDMA-WRITEs a GET from its arena into the client's buffer, and
//! RDMA-READs a PUT. Neither side sends without a receive posted for it, so no NIC ever has to retry.
#![allow(unsafe_code)]

mod accept;
mod cm;
mod connection;
mod lease;
mod link;
mod nic;
mod port;
mod queue_pair;
mod transport;
mod verbs;

pub use accept::RdmaEntrance;
pub use link::RdmaDialer;

/// The sends that the node starts with. A client keeps one more receive posted, for a goodbye.
const REPLY_WINDOW: u32 = 128;
