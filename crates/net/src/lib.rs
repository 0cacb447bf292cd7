//! Sockets and RDMA verbs, and the client's end of a connection over either.
//!
//! The node's end is in `nvmerail-server`, which builds on the same sockets and verbs.

mod dialer;
pub mod error;
pub mod link;
#[cfg(feature = "rdma")]
pub mod rdma;
pub mod socket;
pub mod tcp;

pub use dialer::Dialer;
pub use error::LinkError;
pub use link::{Call, Delivery, Link};
