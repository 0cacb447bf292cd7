//! Showing on standard error how far a long step has come.

use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

const STEPS: u64 = 1000;

/// Runs `work`. A terminal gets a bar that `measure` feeds with the thousandths done and a
/// remark; anything else gets one line.
pub fn show<T>(label: &str, measure: impl Fn() -> (u64, String) + Sync, work: impl FnOnce() -> T) -> T {
    if !std::io::stderr().is_terminal() {
        tracing::info!("{label}");
        return work();
    }
    let style = ProgressStyle::with_template("{prefix:32} [{bar:24}] {msg}").expect("the template is valid");
    let bar = ProgressBar::new(STEPS).with_style(style.progress_chars("=> ")).with_prefix(label.to_owned());
    let (finish, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let measure = &measure;
        scope.spawn(move || {
            while finished.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                let (done, remark) = measure();
                bar.set_position(done.min(STEPS));
                bar.set_message(remark);
            }
            bar.finish_and_clear();
        });
        let _finish = finish;
        work()
    })
}
