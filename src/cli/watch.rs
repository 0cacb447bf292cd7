//! `status --watch`: a report at each interval, on what was done since the one before.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::json;

use super::output::{Failure, Output};
use super::signals;
use nvmerail_client::Client;
use nvmerail_tools::rates::Snapshot;

const POLL: Duration = Duration::from_millis(50);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub struct Watch {
    pub interval: Duration,
    pub count: Option<u64>,
    pub whole_cluster: bool,
}

impl Watch {
    pub fn run(&self, client: &mut Client, output: &mut Output) -> Result<(), Failure> {
        let interrupted = signals::interruption()?;
        let redraws =
            std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        // One document must have an end.
        let count = self.count.unwrap_or(if output.json { 1 } else { u64::MAX });
        let (mut before, mut samples) = (Snapshot::take(client, self.whole_cluster), Vec::new());
        for _ in 0..count {
            if output.is_closed() || !sleep(self.interval, &interrupted) {
                break;
            }
            let now = Snapshot::take(client, self.whole_cluster);
            let rates = now.since(&before);
            match (output.json, redraws) {
                (true, _) => samples.push(rates),
                (_, true) => output.write(format!("{CLEAR_SCREEN}{rates}").as_bytes())?,
                _ => output.write(format!("{rates}\n").as_bytes())?,
            }
            before = now;
        }
        output.report(&json!({ "samples": samples }), "")
    }
}

/// Returns whether it lasted.
fn sleep(time: Duration, interrupted: &AtomicBool) -> bool {
    let end = Instant::now() + time;
    while let Some(left) =
        end.checked_duration_since(Instant::now()).filter(|_| !interrupted.load(Ordering::Relaxed))
    {
        std::thread::sleep(left.min(POLL));
    }
    !interrupted.load(Ordering::Relaxed)
}
