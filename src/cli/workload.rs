//! The flags that describe a load, which `bench` and `compare` share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;

use crate::client::check_value_size;
use crate::limits::narrow;
use crate::text::{parse_rate, parse_size};
use crate::tools::bench::{Mix, Plan};

const DEPTHS: [usize; 4] = [1, 4, 16, 32];
const DEPTH_AT_A_RATE: usize = 64;

#[derive(clap::Args)]
pub struct Workload {
    /// The operations to run
    #[arg(long, value_delimiter = ',', default_value = "get")]
    op: Vec<Mix>,
    /// The sizes of the values
    #[arg(long, value_delimiter = ',', default_value = "1MiB", value_parser = parse_value_size)]
    size: Vec<usize>,
    /// The numbers of operations to keep in flight; with --rate, the most [default: 1,4,16,32; with --rate, 64]
    #[arg(long, value_delimiter = ',', value_parser = RangedU64ValueParser::<usize>::new().range(1..=65_536))]
    depth: Vec<usize>,
    /// Start this many operations a second, such as 20k, and count latency from each one's scheduled start
    #[arg(long, value_name = "OPS", value_parser = parse_rate)]
    rate: Option<f64>,
    /// The number of keys [default: 1 GiB of values, within half of the free space and 65,536 keys]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1 << 32))]
    keys: Option<u64>,
}

fn parse_value_size(text: &str) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
    let size = parse_size(text)?;
    check_value_size(size)?;
    Ok(narrow(size))
}

impl Workload {
    pub fn plan(self, time: Duration, interrupted: Arc<AtomicBool>) -> Plan {
        let Self { op: mixes, size: sizes, depth, rate, keys } = self;
        let depths = match (depth.is_empty(), rate) {
            (false, _) => depth,
            (true, None) => DEPTHS.to_vec(),
            (true, Some(_)) => vec![DEPTH_AT_A_RATE],
        };
        Plan { mixes, sizes, depths, rate, keys, time, interrupted }
    }
}
