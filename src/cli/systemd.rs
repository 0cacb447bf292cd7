//! Telling systemd how the service is, as sd_notify(3) describes it.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use nvmerail_proto::os_error::{BAD_PATH, OWN, explain};

/// Does nothing unless systemd listens.
pub fn notify(assignments: &str) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return };
    let send = || -> io::Result<usize> {
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(abstract_name) => SocketAddr::from_abstract_name(abstract_name),
            None => SocketAddr::from_pathname(&name),
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_secs(1)))?;
        socket.send_to_addr(assignments.as_bytes(), &address?)
    };
    if let Err(error) = send() {
        let fix = "check NOTIFY_SOCKET";
        let why = explain(&error, &[(BAD_PATH, fix), (&[OWN, libc::ECONNREFUSED, libc::EPROTOTYPE], fix)]);
        tracing::warn!("cannot notify systemd at {name:?} {why}");
    }
}

/// How long systemd waits for a sign of life from this process, if it wants any.
pub fn watchdog_limit() -> Option<Duration> {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
    let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    number("WATCHDOG_USEC").filter(|&limit| is_ours && limit > 0).map(Duration::from_micros)
}
