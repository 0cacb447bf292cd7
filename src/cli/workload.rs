//! The flags that describe a load, which `bench` and `compare` share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use nvmerail_client::check_value_size;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::text::{ParseError, Quantity, count_in, parse_rate, parse_size};
use nvmerail_tools::bench::{Mix, Plan};

const DEPTHS: [usize; 4] = [1, 4, 16, 32];
const DEPTH_AT_A_RATE: usize = 64;

#[derive(clap::Args)]
pub struct Workload {
    /// The operations to run
    #[arg(long, value_delimiter = ',', default_value = "get", ignore_case = true)]
    op: Vec<Mix>,
    /// The sizes of the values
    #[arg(long, value_delimiter = ',', default_value = "1MiB", value_parser = parse_value_size)]
    size: Vec<usize>,
    /// The numbers of operations to keep in flight; with --rate, the most [default: 1,4,16,32; with --rate, 64]
    #[arg(long, value_delimiter = ',', value_parser = parse_depth)]
    depth: Vec<usize>,
    /// Start this many operations a second, such as 20k, and count latency from each one's scheduled start
    #[arg(long, value_name = "OPS", value_parser = parse_rate)]
    rate: Option<Quantity>,
    /// The number of keys [default: 1 GiB of values, within half of the free space and 65,536 keys]
    #[arg(long, value_name = "N", value_parser = count_in::<u64>(1..=1 << 32))]
    keys: Option<u64>,
}

/// `1,024` has been split into two items by now, and only the zero shows it.
fn list_item(text: &str) -> Result<&str, ParseError> {
    match text.as_bytes() {
        [b'0', b'0'..=b'9', b'0'..=b'9', ..] => Err(ParseError::Unsuitable(
            "a comma separates the items of this list; write each number without one".to_owned(),
        )),
        _ => Ok(text),
    }
}

fn parse_depth(text: &str) -> Result<usize, ParseError> {
    count_in(1..=65_536)(list_item(text)?)
}

fn parse_value_size(text: &str) -> Result<usize, ParseError> {
    let size = parse_size(list_item(text)?)?;
    check_value_size(size).map_err(|error| ParseError::Unsuitable(error.to_string()))?;
    Ok(narrow(size))
}

impl Workload {
    pub fn plan(self, time: Duration, interrupted: Arc<AtomicBool>) -> Plan {
        let Self { op: mixes, size: sizes, depth, rate, keys } = self;
        let rate = rate.map(|rate| rate.amount);
        let depths = match (depth.is_empty(), rate) {
            (false, _) => depth,
            (true, None) => DEPTHS.to_vec(),
            (true, Some(_)) => vec![DEPTH_AT_A_RATE],
        };
        Plan { mixes, sizes, depths, rate, keys, time, interrupted }
    }
}
