//! What the commands that move data share: their flags, and waiting for a move with its progress on show.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::output::Failure;
use super::signals;
use nvmerail_proto::text::{count, one_line, roughly};
use nvmerail_tools::progress;

const POLL: Duration = Duration::from_millis(200);
/// A problem that lasts this long is reported. Most end sooner.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Flags {
    /// Show what would move, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Return once the move has begun
    #[arg(long)]
    pub no_wait: bool,
    /// In a cache, drop the values that would move instead of copying them
    #[arg(long)]
    pub drop: bool,
}

/// One look at a move.
pub struct Look {
    /// `None` once it has ended.
    pub slots_left: Option<u64>,
    pub problems: Vec<String>,
}

/// Returns once the move has ended. `goes_on` says what becomes of it if the command is interrupted.
pub fn wait(label: &str, goes_on: &str, mut look: impl FnMut() -> Look) -> Result<(), Failure> {
    let (interrupted, began, shown) =
        (signals::interruption()?, Instant::now(), Mutex::new((0, "starting".to_owned())));
    let (mut whole, mut problems) = (0, Vec::<(String, Option<Instant>)>::new());
    let watch = || {
        while !interrupted.load(Ordering::Relaxed) {
            let Look { slots_left: Some(left), problems: current } = look() else { return Ok(()) };
            whole = left.max(whole);
            let time_left =
                (whole > left).then(|| began.elapsed().mul_f64(left as f64 / (whole - left) as f64));
            let time_left = time_left.map_or_else(String::new, |time| format!(", about {}", roughly(time)));
            *shown.lock() =
                (1000 * (whole - left) / whole.max(1), format!("{} left{time_left}", count(left, "slot")));
            problems.retain(|(known, _)| current.contains(known));
            for problem in current {
                match problems.iter_mut().find(|(known, _)| *known == problem) {
                    None => problems.push((problem, Some(Instant::now()))),
                    Some((_, since)) if since.is_some_and(|since| since.elapsed() >= PATIENCE) => {
                        *since = None;
                        tracing::warn!("waiting: {}", one_line(&problem));
                    }
                    Some(_) => {}
                }
            }
            std::thread::sleep(POLL);
        }
        Err(Failure::io(format!("interrupted; {goes_on}")))
    };
    progress::show_with_remark(label, || shown.lock().clone(), watch)
}
