//! Showing on standard error how far a long step has come.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use nvmerail_proto::text::Size;

const STEPS: u64 = 1000;
const LOG_EVERY: Duration = Duration::from_secs(60);

/// Runs `work`. A terminal gets a bar that `measure` feeds with the thousandths done and a
/// remark; anything else gets one line.
pub fn show<T>(label: &str, measure: impl Fn() -> (u64, String) + Sync, work: impl FnOnce() -> T) -> T {
    if !std::io::stderr().is_terminal() {
        tracing::info!("{label}");
    }
    show_on_a_terminal(label, measure, work)
}

/// The same, where anything else gets nothing.
pub fn show_on_a_terminal<T>(
    label: &str,
    measure: impl Fn() -> (u64, String) + Sync,
    work: impl FnOnce() -> T,
) -> T {
    match std::io::stderr().is_terminal() {
        true => with_bar("{prefix:32} [{bar:24}] {msg}", label, measure, work),
        false => work(),
    }
}

/// The same for work that counts the bytes which it moves, of `size` if that is known.
pub fn show_bytes<T>(label: &str, size: Option<u64>, work: impl FnOnce(&dyn Fn(usize)) -> T) -> T {
    let moved = AtomicU64::new(0);
    let measure = || {
        let moved = moved.load(Ordering::Relaxed);
        (size.map_or(0, |size| moved / size.div_ceil(STEPS).max(1)), Size(moved).to_string())
    };
    show_on_a_terminal(label, measure, || work(&|bytes| _ = moved.fetch_add(bytes as u64, Ordering::Relaxed)))
}

/// For work that may take hours. Without a terminal it logs the remark at the start, and then every minute.
pub fn show_with_remark<T>(
    label: &str,
    measure: impl Fn() -> (u64, String) + Sync,
    work: impl FnOnce() -> T,
) -> T {
    if std::io::stderr().is_terminal() {
        return with_bar("[{bar:16}] {msg}; {prefix}", label, measure, work);
    }
    tracing::info!("{label}; {}", measure().1);
    let log = || {
        let (done, remark) = measure();
        tracing::info!("{label}; {}% done, {remark}", done.min(STEPS) / 10);
    };
    beside(LOG_EVERY, log, work)
}

fn with_bar<T>(
    template: &str,
    label: &str,
    measure: impl Fn() -> (u64, String) + Sync,
    work: impl FnOnce() -> T,
) -> T {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(STEPS).with_style(style.progress_chars("=> ")).with_prefix(label.to_owned());
    let update = || {
        let (done, remark) = measure();
        bar.set_position(done.min(STEPS));
        bar.set_message(remark);
    };
    let outcome = beside(Duration::from_millis(200), update, work);
    bar.finish_and_clear();
    outcome
}

/// Calls `tick` on another thread, at this interval, for as long as `work` runs.
fn beside<T>(interval: Duration, tick: impl Fn() + Send, work: impl FnOnce() -> T) -> T {
    let (finish, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while finished.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        });
        let _finish = finish;
        work()
    })
}
