//! `rdma://`: the node's end of each connection.
//!
//! Frames travel in SENDs. The node RDMA-WRITEs a GET from its arena into the client's buffer, and
//! RDMA-READs a PUT. Neither side sends without a receive posted for it, so no NIC ever has to retry.
#![allow(unsafe_code)]

mod accept;
mod connection;
mod port;
mod transport;

pub use accept::RdmaListeners;
pub use transport::RdmaTransport;
