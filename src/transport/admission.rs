//! Letting a socket in under its worker's memory quota, for `tcp://` and `redis://` alike.

use std::net::TcpStream;
use std::sync::Arc;

use socket2::SockRef;

use super::MAX_CONNECTIONS;
use crate::limits::narrow;
use crate::memory::{Charge, Quota, Use};

/// With this much for each of a worker's sockets, the kernel's own limits are left to apply.
const AMPLE_UNSENT: u64 = 1 << 20;

/// Charges a new connection's `bytes`. `None` if they do not fit.
pub fn admit(socket: &TcpStream, quota: &Arc<Quota>, bytes: usize) -> Option<Charge> {
    // What the kernel queues for a client that does not read counts against the node's cgroup too.
    let unsent = quota.limit() / (2 * MAX_CONNECTIONS as u64);
    if unsent < AMPLE_UNSENT {
        SockRef::from(socket).set_tcp_notsent_lowat(narrow(unsent.max(32 << 10))).ok()?;
    }
    quota.charge(Use::Basic, bytes)
}
