//! Turning the signals that ask for an end, or for a reload, into flags.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};

use super::log;
use super::output::Failure;

/// A flag that the first SIGINT, SIGTERM or SIGHUP sets. A SIGINT after that ends the process.
///
/// No other signal does, since `timeout` sends each of its own twice.
pub fn interruption() -> Result<Arc<AtomicBool>, Failure> {
    flag_on_signals(true)
}

/// The same for a command that must put things back, so that a second signal does not end it either.
pub fn patient_interruption() -> Result<Arc<AtomicBool>, Failure> {
    flag_on_signals(false)
}

/// A flag that each SIGUSR1 sets.
pub fn reload() -> Result<Arc<AtomicBool>, Failure> {
    let flag = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGUSR1, Arc::clone(&flag)).map_err(cannot_handle).map(|_| flag)
}

fn cannot_handle(cause: io::Error) -> Failure {
    Failure::io(format!("cannot handle signals ({cause})"))
}

/// For a loop that can only fail as I/O does.
pub fn check(interrupted: &AtomicBool) -> io::Result<()> {
    if interrupted.load(Ordering::Relaxed) { Err(io::Error::other("interrupted")) } else { Ok(()) }
}

fn flag_on_signals(second_ends: bool) -> Result<Arc<AtomicBool>, Failure> {
    let flag = Arc::new(AtomicBool::new(false));
    // `nohup` must keep its meaning.
    let hangup = (!nvmerail_sys::host::ignores_signal(SIGHUP)).then_some(SIGHUP);
    let register = |signal| {
        if second_ends && signal == SIGINT {
            signal_hook::flag::register_conditional_shutdown(signal, 1, Arc::clone(&flag))?;
        }
        signal_hook::flag::register(signal, Arc::clone(&log::IS_HURRIED))?;
        signal_hook::flag::register(signal, Arc::clone(&flag)).map(drop)
    };
    let registered = [SIGINT, SIGTERM].into_iter().chain(hangup).try_for_each(register);
    // A write past the limit on file sizes then fails, and can be cleaned up after.
    let registered = registered.and_then(|()| signal_hook::flag::register(SIGXFSZ, Arc::default()));
    registered.map_err(cannot_handle)?;
    Ok(flag)
}
