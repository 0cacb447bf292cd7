//! Letting a socket in under its worker's memory quota, for `tcp://` and `redis://` alike.

use std::net::TcpStream;
use std::sync::Arc;

use socket2::SockRef;

use crate::MAX_CONNECTIONS;
use nvmerail_proto::limits::narrow;
use nvmerail_sys::memory::{Charge, Quota, Use};

/// What the kernel may queue for one client beyond what is on its way. Less than this costs throughput.
const MOST_UNSENT: u64 = 512 << 10;
const LEAST_UNSENT: u64 = 32 << 10;

/// Charges a new connection's `bytes`. `None` if they do not fit.
pub fn admit(socket: &TcpStream, quota: &Arc<Quota>, bytes: usize) -> Option<Charge> {
    // The kernel would take several MiB for a client that does not read. Reading those from the drive
    // holds the others up, and they count against the node's cgroup.
    let unsent = (quota.limit() / (2 * MAX_CONNECTIONS as u64)).clamp(LEAST_UNSENT, MOST_UNSENT);
    SockRef::from(socket).set_tcp_notsent_lowat(narrow(unsent)).ok()?;
    quota.charge(Use::Basic, bytes)
}
