//! `tcp://`: the same requests where there is no RDMA, straight from and to the arena.
//!
//! The node pulls each part of a large PUT once it has a buffer for it, as it would with an RDMA
//! READ. So it never has to leave bytes unread, and no request waits behind another's value.

mod accept;
mod transport;

pub use accept::TcpAcceptor;
pub use transport::TcpTransport;
