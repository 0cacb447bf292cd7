//! The `[scrub]` table, and the pace that it gives a drive.

use std::time::Duration;

use serde::Deserialize;

use nvmerail_device::DriveName;
use nvmerail_proto::config::settings;
use nvmerail_proto::limits::{CHUNK, narrow};

/// What `auto` plans for a pass. That is half of the two weeks that a pass should take at most, since a mix
/// of sizes can cost half as much again as planned, and the scrub gives way to requests.
const PASS_TIME: Duration = Duration::from_secs(7 * 86_400);
/// In multiples of the planned time: how long a pass may take over the metadata, and then over the records,
/// before it stops giving way to requests. Together that is 12¼ days.
const METADATA_ALLOWANCE: f64 = 0.15;
const RECORDS_ALLOWANCE: f64 = 1.6;
/// What `auto` reads from all drives together while they hold little, so that a node with many idles as
/// cheaply as one with few.
const NODE_RATE: u64 = 32 << 20;
const MAX_DRIVE_RATE: u64 = 4 << 20;
/// How many local drives an NVMe/TCP drive counts as, since the CPU copies each byte that it sends.
const FABRIC_WEIGHT: u64 = 4;
/// An idle worker polls a drive once a millisecond, so one read at a time manages at most four times this.
const READS_PER_LANE: u64 = 250;

/// The `[scrub]` table.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ScrubConfig {
    /// The bytes that it reads from each drive in a second. 0 turns it off, and `None` is `auto`.
    #[serde(deserialize_with = "settings::rate_or_auto")]
    pub rate: Option<u64>,
    /// The time from the start of one pass to the start of the next.
    #[serde(deserialize_with = "settings::long_time")]
    pub interval: Duration,
}

impl Default for ScrubConfig {
    fn default() -> Self {
        Self { rate: None, interval: Duration::from_secs(86_400) }
    }
}

/// The same, with `auto` worked out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScrubPace {
    pub rate: u64,
    pub interval: Duration,
    /// For `auto`, which raises the rate so that a pass takes no longer than this.
    pub pass_time: Option<Duration>,
}

/// What a drive gives the scrub to read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScrubWork {
    pub records: u64,
    pub record_bytes: u64,
    /// What counts against the rate besides the records.
    pub other_bytes: u64,
}

impl ScrubWork {
    /// A small record counts as this much, so that the rate also bounds the wake-ups of an idle node.
    pub const MIN_CHARGE: usize = CHUNK / 2;

    /// What a pass counts against the rate. It is exact unless records lie on both sides of `MIN_CHARGE`.
    pub fn cost(self) -> u64 {
        self.record_bytes.max(self.records * Self::MIN_CHARGE as u64) + self.other_bytes
    }
}

impl ScrubPace {
    pub const MAX_DEPTH: usize = 64;

    /// Whether a pass of this age, with this many records read, must stop giving way to end in time.
    pub fn is_behind(self, work: ScrubWork, age: Duration, records_read: u64) -> bool {
        let due = |time| {
            work.records as f64 * (age.div_duration_f64(time) - METADATA_ALLOWANCE) / RECORDS_ALLOWANCE
        };
        self.pass_time.is_some_and(|time| (records_read + 1) as f64 <= due(time))
    }

    pub fn rate_for(self, work: ScrubWork) -> u64 {
        self.rate.max(self.per_second(work.cost()))
    }

    /// The reads to keep in flight.
    pub fn depth_for(self, work: ScrubWork) -> usize {
        narrow::<usize, _>(self.per_second(work.records).div_ceil(READS_PER_LANE)).clamp(1, Self::MAX_DEPTH)
    }

    fn per_second(self, per_pass: u64) -> u64 {
        self.pass_time.map_or(0, |time| narrow((u128::from(per_pass) * 1000).div_ceil(time.as_millis())))
    }
}

impl ScrubConfig {
    /// For a node with these drives.
    pub(crate) fn pace<'a>(self, drives: impl Iterator<Item = &'a DriveName>) -> ScrubPace {
        let weight = |drive| if matches!(drive, &DriveName::Fabric { .. }) { FABRIC_WEIGHT } else { 1 };
        let shares: u64 = drives.map(weight).sum();
        let auto = (NODE_RATE / shares.max(1)).min(MAX_DRIVE_RATE);
        let pass_time = self.rate.is_none().then_some(PASS_TIME);
        ScrubPace { rate: self.rate.unwrap_or(auto), interval: self.interval, pass_time }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    const MIB: u64 = 1 << 20;

    /// Each shard is given as its local drives and its fabric drives.
    fn pace(setting: &str, shards: &[(usize, usize)]) -> ScrubPace {
        let tables = shards.iter().enumerate().map(|(shard, &(local, fabric))| {
            let local = (0..local).map(|drive| format!("serial:S{shard}D{drive}"));
            let fabric =
                (0..fabric).map(|drive| format!("nvme+tcp://127.0.0.1/nqn.2026-01.example:s{shard}d{drive}"));
            format!("[[shard]]\ndrives = {:?}\n", local.chain(fabric).collect::<Vec<_>>())
        });
        let text = format!("{setting}\n{}", tables.collect::<String>());
        let config = Config::parse(&text, "/node.toml").unwrap();
        config.scrub.pace(config.drives())
    }

    /// On a drive that holds little.
    fn rate(setting: &str, shards: &[(usize, usize)]) -> u64 {
        pace(setting, shards).rate_for(full_of(1 << 30, 1 << 20))
    }

    fn full_of(capacity: u64, value: u64) -> ScrubWork {
        ScrubWork { records: capacity / (value + 4096), record_bytes: capacity, other_bytes: 0 }
    }

    #[test]
    fn auto_reads_a_full_drive_in_a_week_whatever_its_size_its_values_and_its_neighbours() {
        for shards in [&[(1, 0)][..], &[(8, 0), (8, 0)], &[(64, 0); 2], &[(0, 16)]] {
            for (terabytes, value) in [(30, 1 << 20), (30, 64 << 10), (30, 4 << 10), (245, 64 << 10)] {
                let (pace, work) = (pace("", shards), full_of(terabytes * 1_024_000_000_000, value));
                let by_rate = work.records * (value + 4096).max(512 << 10) / pace.rate_for(work);
                // With each read taking two of an idle worker's polls.
                let by_depth = work.records / (500 * pace.depth_for(work) as u64);
                assert!((6 * 86_400..=7 * 86_400).contains(&by_rate), "{by_rate} s for {work:?}");
                assert!(by_depth <= by_rate, "{by_depth} s for {work:?}");
            }
        }
    }

    #[test]
    fn a_given_rate_holds_however_much_a_drive_holds() {
        let work = full_of(30_720_000_000_000, 64 << 10);
        for (setting, rate) in [("scrub.rate = '50MiB/s'", 50 * MIB), ("scrub.rate = 'off'", 0)] {
            let pace = pace(setting, &[(1, 0)]);
            assert_eq!((pace.rate_for(work), pace.depth_for(work)), (rate, 1));
        }
    }

    #[test]
    fn auto_shares_one_budget_among_the_drives_of_all_shards_while_they_hold_little() {
        for setting in ["", "scrub.rate = 'auto'", "scrub.rate = ' Auto '"] {
            assert_eq!(rate(setting, &[(1, 0)]), 4 * MIB);
            assert_eq!(rate(setting, &[(8, 0)]), 4 * MIB);
            assert_eq!(rate(setting, &[(8, 0), (8, 0)]), 2 * MIB);
            assert_eq!(rate(setting, &[(0, 2)]), 4 * MIB);
            assert_eq!(rate(setting, &[(0, 8)]), MIB);
            assert_eq!(rate(setting, &[(8, 0), (0, 2)]), 2 * MIB);
            assert_eq!(rate(setting, &[(0, 64); 64]), 2048, "it never rounds down to off");
        }
    }

    #[test]
    fn a_given_rate_holds_for_each_drive_however_many_there_are() {
        assert_eq!(rate("scrub.rate = '100MiB/s'", &[(24, 0), (0, 24)]), 100 * MIB);
        assert_eq!(rate("scrub.rate = 'off'", &[(1, 0)]), 0);
    }

    #[test]
    fn a_rate_in_bits_is_not_taken_for_bytes() {
        assert_eq!(rate("scrub.rate = '1Gb/s'", &[(1, 0)]), 125_000_000);
        assert_eq!(rate("scrub.rate = '1GBps'", &[(1, 0)]), 1_000_000_000);
    }
}
