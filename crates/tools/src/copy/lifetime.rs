//! A value's time of expiry and its pin, as extended attributes of its file. A value with neither needs none.

use std::fs::File;
use std::io;
use std::time::{Duration, SystemTime};

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use rustix::io::Errno;

use nvmerail_client::Lifetime;

/// In decimal milliseconds since 1970.
const EXPIRES: &str = "user.nvmerail.expires_ms";
/// 1 if it is pinned.
const PINNED: &str = "user.nvmerail.pinned";

pub fn record(file: &File, lifetime: Lifetime) -> io::Result<()> {
    let set = |name, text: &str| match fsetxattr(file, name, text.as_bytes(), XattrFlags::empty()) {
        Err(Errno::NOTSUP) => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "its TTL or pin needs a file system with extended attributes; use one, or add --values-only",
        )),
        outcome => Ok(outcome?),
    };
    if let Some(time) = lifetime.expires_at() {
        let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        set(EXPIRES, &since_1970.as_millis().to_string())?;
    }
    if lifetime.is_pinned() { set(PINNED, "1") } else { Ok(()) }
}

/// When the file's value expires, and whether it is pinned.
pub fn recorded(file: &File) -> io::Result<(Option<SystemTime>, bool)> {
    let invalid = |name| io::Error::other(format!("its attribute {name} is not a number; remove that"));
    let number = |name| {
        let mut text = [0; 20];
        match fgetxattr(file, name, &mut text) {
            Ok(len) => String::from_utf8_lossy(&text[..len]).parse().map(Some).map_err(|_| invalid(name)),
            Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
            Err(Errno::RANGE) => Err(invalid(name)),
            Err(errno) => Err(errno.into()),
        }
    };
    let expires_at = number(EXPIRES)?.map(|time| SystemTime::UNIX_EPOCH + Duration::from_millis(time));
    Ok((expires_at, number(PINNED)? == Some(1)))
}
