//! Sockets and RDMA verbs, and the client's end of a connection over either.
//!
//! The node's end is in `nvmerail-server`, which builds on the same sockets and verbs.

pub mod connection;
mod dialer;
pub mod error;
#[cfg(feature = "rdma")]
pub mod rdma;
pub mod socket;
pub mod tcp;

pub use connection::{Call, ClientConnection, Delivery, Dialed};
pub use dialer::Dialer;
pub use error::ConnectionError;
