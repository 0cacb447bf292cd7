//! How a node holds up with size and with time. `docs/performance.md` gives the method.
//!
//! ```text
//! cargo bench --bench scale -- [churn] [crowd] [idle] [recovery[=MILLIONS]] [soak[=MINUTES]]
//! ```

mod churn;
mod crowd;
mod idle;
mod recovery;
mod server;
mod soak;
mod target;

use std::process::ExitCode;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const MIB: usize = 1 << 20;

/// From 64 B to 4 MiB, with each power of two equally likely.
fn mixed_size(random: &mut fastrand::Rng) -> usize {
    let least = 64 << random.u32(..16);
    random.usize(least..2 * least)
}

fn run(part: &str) -> Outcome {
    match part.split_once('=').map_or((part, None), |(name, number)| (name, Some(number))) {
        ("churn", _) => churn::run(),
        ("crowd", _) => crowd::run(),
        ("idle", _) => idle::run(),
        ("recovery", millions) => {
            recovery::run(1_000_000 * millions.map_or(Ok(1), str::parse::<u64>)?.max(1))
        }
        ("soak", minutes) => soak::run(minutes.map_or(Ok(20), str::parse)?),
        _ => Err(format!("{part:?} is not churn, crowd, idle, recovery[=MILLIONS] or soak[=MINUTES]").into()),
    }
}

fn main() -> ExitCode {
    let mut parts: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if parts.is_empty() {
        parts = ["churn", "crowd", "idle", "recovery"].map(str::to_owned).into();
    }
    parts.iter().try_for_each(|part| run(part)).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
