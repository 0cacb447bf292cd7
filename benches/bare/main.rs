//! The ceilings of `scripts/bench-peers`: programs that do only the work that no node could avoid.
//!
//! They move the same bytes, check every CRC and make writes durable in the same two steps. They have no index,
//! no protocol, no limits and no error handling. Each prints a line of JSON.

mod commits;
mod drive;
mod local;
mod tcp;

use std::hint::black_box;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use nvmerail_proto::checksum::block_crcs;
use nvmerail_proto::config::Pages;
use serde_json::json;

const WARM_UP: Duration = Duration::from_millis(300);

#[derive(Parser)]
struct Options {
    /// A file of 2 GiB. Writes destroy what it holds.
    file: PathBuf,
    /// Of each value, in bytes.
    #[arg(long)]
    size: usize,
    #[arg(long)]
    depth: usize,
    #[arg(long)]
    seconds: u64,
    #[arg(long, default_value_t = 0)]
    put_percent: u8,
    /// Serves a client on this CPU over loopback TCP. It sends only GETs, or only PUTs.
    #[arg(long)]
    client_cpu: Option<usize>,
    /// That client asks for `depth` values at once, and for the next ones only when all have come.
    #[arg(long, requires = "client_cpu")]
    batches: bool,
    /// That client is a second node, which stores what it gets in this file of 2 GiB.
    #[arg(long, requires = "client_cpu")]
    copy_to: Option<PathBuf>,
}

impl Options {
    /// As the nodes have that it is compared with.
    fn pages(&self) -> Pages {
        if self.copy_to.is_some() { Pages::Transparent } else { Pages::Huge2M }
    }
}

fn main() {
    if std::env::args().any(|word| word == "--bench") {
        return eprintln!("scripts/bench-peers runs this benchmark, on a file of its own");
    }
    let options = Options::parse();
    let (meter, drive) = (Meter::new(&options), drive::Drive::open(&options.file, &options));
    match options.client_cpu {
        Some(cpu) => tcp::run(&options, drive, meter, cpu),
        None => local::run(&options, drive, meter),
    }
}

fn check(value: &[u8]) {
    block_crcs(value).for_each(|crc| _ = black_box(crc));
}

struct Meter {
    start: Instant,
    time: Duration,
    size: usize,
    ops: usize,
}

impl Meter {
    fn new(options: &Options) -> Self {
        Self {
            start: Instant::now() + WARM_UP,
            time: Duration::from_secs(options.seconds),
            size: options.size,
            ops: 0,
        }
    }

    /// Once the time is up, it prints the result and ends the process.
    fn count(&mut self, ops: usize) {
        let Some(elapsed) = Instant::now().checked_duration_since(self.start) else { return };
        self.ops += ops;
        if elapsed >= self.time {
            let rate = self.ops as f64 / elapsed.as_secs_f64();
            println!("{}", json!({ "ops": rate, "gib": rate * self.size as f64 / f64::from(1 << 30) }));
            std::process::exit(0);
        }
    }
}
