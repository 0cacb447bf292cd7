//! The `[scrub]` table, and the rate that `auto` stands for.

use std::time::Duration;

use serde::Deserialize;

use nvmerail_device::DriveName;
use nvmerail_proto::config::settings;

/// What `auto` reads from all drives together, so that a node with many idles as cheaply as one with few.
const NODE_RATE: u64 = 32 << 20;
const MAX_DRIVE_RATE: u64 = 4 << 20;
/// How many local drives an NVMe/TCP drive counts as, since the CPU copies each byte that it sends.
const FABRIC_WEIGHT: u64 = 4;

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
}

impl ScrubConfig {
    /// For a node with these drives.
    pub(crate) fn pace<'a>(self, drives: impl Iterator<Item = &'a DriveName>) -> ScrubPace {
        let weight = |drive| if matches!(drive, &DriveName::Fabric { .. }) { FABRIC_WEIGHT } else { 1 };
        let shares: u64 = drives.map(weight).sum();
        let auto = (NODE_RATE / shares.max(1)).min(MAX_DRIVE_RATE);
        ScrubPace { rate: self.rate.unwrap_or(auto), interval: self.interval }
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    const MIB: u64 = 1 << 20;

    /// Each shard is given as its local drives and its fabric drives.
    fn rate(setting: &str, shards: &[(usize, usize)]) -> u64 {
        let tables = shards.iter().enumerate().map(|(shard, &(local, fabric))| {
            let local = (0..local).map(|drive| format!("serial:S{shard}D{drive}"));
            let fabric =
                (0..fabric).map(|drive| format!("nvme+tcp://127.0.0.1/nqn.2026-01.example:s{shard}d{drive}"));
            format!("[[shard]]\ndrives = {:?}\n", local.chain(fabric).collect::<Vec<_>>())
        });
        let text = format!("{setting}\n{}", tables.collect::<String>());
        let config = Config::parse(&text, "/node.toml").unwrap();
        config.scrub.pace(config.drives()).rate
    }

    #[test]
    fn auto_shares_one_budget_among_the_drives_of_all_shards() {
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
