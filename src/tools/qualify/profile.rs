//! What a qualification does and what it demands, as a TOML file holds it. See `docs/profiles.md`.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::config::file::{from_toml, read_text};
use crate::config::settings::{Scalar, size, time};
use crate::device::admin::Smart;
use crate::limits::{CHUNK, PAGE, narrow};
use crate::text::{Size, parse_rate, parse_size, parse_time};
use crate::tools::ToolError;

const BUILT_IN: [(&str, &str); 2] = [
    ("quick", include_str!("../../../config/profiles/quick.toml")),
    ("full", include_str!("../../../config/profiles/full.toml")),
];
const TOP_LEVEL: [&str; 7] =
    ["purge", "precondition", "time", "warm_up", "io_timeout", "min_capacity", "optional"];
/// Each also stands for the checks whose names start with it.
const MAY_BE_OPTIONAL: [&str; 12] = [
    "purge",
    "link",
    "pcie_errors",
    "smart",
    "smart_warning",
    "smart_media_errors",
    "smart_temperature",
    "smart_spare",
    "smart_throttling",
    "siblings",
    "group",
    "port_errors",
];
const MAX_DEPTH: usize = 4096;

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub text: String,
    pub purge: bool,
    /// How often the whole drive is written first.
    pub precondition: u8,
    #[serde(deserialize_with = "time")]
    pub time: Duration,
    #[serde(deserialize_with = "time")]
    pub warm_up: Duration,
    #[serde(deserialize_with = "time")]
    pub io_timeout: Duration,
    #[serde(deserialize_with = "some_size")]
    pub min_capacity: Option<u64>,
    pub optional: Vec<String>,
    pub steady_state: Option<SteadyState>,
    #[serde(rename = "workload")]
    pub workloads: Vec<Workload>,
    #[serde(rename = "verify")]
    pub verifications: Vec<Verification>,
    pub health: Health,
    pub peers: Peers,
    pub network: Network,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            name: String::new(),
            text: String::new(),
            purge: false,
            precondition: 0,
            time: Duration::from_secs(5),
            warm_up: Duration::from_millis(500),
            io_timeout: Duration::from_secs(20),
            min_capacity: None,
            optional: vec!["purge".to_owned(), "pcie_errors".to_owned()],
            steady_state: None,
            workloads: Vec::new(),
            verifications: Vec::new(),
            health: Health::default(),
            peers: Peers::default(),
            network: Network::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pattern {
    #[default]
    Random,
    Sequential,
}

/// What a drive is given to do for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Load {
    #[serde(rename(serialize = "size_bytes"), deserialize_with = "block")]
    pub size: usize,
    #[serde(default)]
    pub pattern: Pattern,
    #[serde(default = "only_reads", deserialize_with = "share")]
    pub read_percent: u8,
    #[serde(deserialize_with = "depth")]
    pub depth: usize,
}

impl Load {
    /// Without its depth.
    pub fn kind(&self) -> String {
        let pattern = if self.pattern == Pattern::Random { "random" } else { "sequential" };
        match self.read_percent {
            100 => format!("{} {pattern} read", Size::of(self.size)),
            0 => format!("{} {pattern} write", Size::of(self.size)),
            reads => format!("{} {pattern} {reads}/{} mixed", Size::of(self.size), 100 - reads),
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at depth {}", self.kind(), self.depth)
    }
}

/// A load with its limits. The parser cannot both flatten a table and refuse unknown keys.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    #[serde(deserialize_with = "block")]
    size: usize,
    #[serde(default)]
    pattern: Pattern,
    #[serde(default = "only_reads", deserialize_with = "share")]
    read_percent: u8,
    #[serde(deserialize_with = "depth")]
    depth: usize,
    #[serde(default, deserialize_with = "some_time")]
    pub time: Option<Duration>,
    /// Further depths, which are only drawn.
    #[serde(default)]
    pub sweep: Vec<usize>,
    /// Whether it also runs on all drives at once.
    #[serde(default)]
    pub together: bool,
    #[serde(default, deserialize_with = "operations")]
    pub min_iops: Option<f64>,
    #[serde(default, deserialize_with = "throughput")]
    pub min_throughput: Option<f64>,
    #[serde(default, deserialize_with = "latency")]
    max_p50: Option<f64>,
    #[serde(default, deserialize_with = "latency")]
    max_p99: Option<f64>,
    #[serde(default, deserialize_with = "latency")]
    max_p99_9: Option<f64>,
    #[serde(default, deserialize_with = "latency")]
    max_p99_99: Option<f64>,
    #[serde(default, deserialize_with = "latency")]
    max_latency: Option<f64>,
}

impl Workload {
    pub fn load(&self) -> Load {
        Load { size: self.size, pattern: self.pattern, read_percent: self.read_percent, depth: self.depth }
    }

    /// Each with the name of its check and its quantile, in microseconds.
    pub fn latency_limits(&self) -> impl Iterator<Item = (&'static str, f64, f64)> {
        [
            ("latency_p50", 0.5, self.max_p50),
            ("latency_p99", 0.99, self.max_p99),
            ("latency_p99_9", 0.999, self.max_p99_9),
            ("latency_p99_99", 0.9999, self.max_p99_99),
            ("latency_max", 1.0, self.max_latency),
        ]
        .into_iter()
        .filter_map(|(name, quantile, limit)| Some((name, quantile, limit?)))
    }

    pub fn has_limit(&self) -> bool {
        self.min_iops.or(self.min_throughput).is_some() || self.latency_limits().next().is_some()
    }
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SteadyState {
    pub track: Vec<Load>,
    /// Of each load in each round.
    #[serde(deserialize_with = "time")]
    pub time: Duration,
    pub window: usize,
    pub max_rounds: usize,
    #[serde(deserialize_with = "percent")]
    pub max_range_percent: f64,
    #[serde(deserialize_with = "percent")]
    pub max_slope_percent: f64,
}

impl Default for SteadyState {
    fn default() -> Self {
        let time = Duration::from_secs(60);
        Self {
            track: Vec::new(),
            time,
            window: 5,
            max_rounds: 25,
            max_range_percent: 20.0,
            max_slope_percent: 10.0,
        }
    }
}

impl SteadyState {
    pub fn likely_rounds(&self) -> usize {
        self.max_rounds.min(2 * self.window)
    }
}

/// One writing and reading of the whole drive.
#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Verification {
    #[serde(deserialize_with = "block")]
    pub write_size: usize,
    #[serde(default)]
    pub write_order: Order,
    #[serde(deserialize_with = "block")]
    pub read_size: usize,
    #[serde(default)]
    pub read_order: Order,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    #[serde(deserialize_with = "percent")]
    pub max_celsius: f64,
    pub min_spare_percent: u8,
    pub max_throttlings: u32,
    pub max_correctable_pcie_errors: u32,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            max_celsius: Smart::HOT - 1.0,
            min_spare_percent: 81,
            max_throttlings: 0,
            max_correctable_pcie_errors: 50,
        }
    }
}

/// How a drive may differ from the others, and from its former self.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Peers {
    #[serde(deserialize_with = "percent")]
    pub min_percent_of_best_sibling: f64,
    #[serde(deserialize_with = "percent")]
    pub min_percent_of_sum: f64,
    #[serde(deserialize_with = "percent")]
    pub min_percent_of_baseline: f64,
    #[serde(deserialize_with = "percent")]
    pub max_percent_of_baseline_p99: f64,
}

impl Default for Peers {
    fn default() -> Self {
        Self {
            min_percent_of_best_sibling: 80.0,
            min_percent_of_sum: 90.0,
            min_percent_of_baseline: 90.0,
            max_percent_of_baseline_p99: 150.0,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    #[serde(deserialize_with = "depth")]
    pub depth: usize,
    #[serde(deserialize_with = "size")]
    pub working_set: u64,
    /// For a way through a slower switch, or ports that report no rate.
    pub gbit_per_s: Option<f64>,
    #[serde(deserialize_with = "percent")]
    pub min_percent_of_port: f64,
    #[serde(deserialize_with = "percent")]
    pub min_percent_of_ceiling: f64,
    pub max_port_errors: u32,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            depth: 64,
            working_set: 1 << 30,
            gbit_per_s: None,
            min_percent_of_port: 85.0,
            min_percent_of_ceiling: 80.0,
            max_port_errors: 0,
        }
    }
}

impl Profile {
    /// Takes `quick`, `full` or a path.
    pub fn load(name: &Path) -> Result<Self, ToolError> {
        let built_in = BUILT_IN.iter().find(|(known, _)| name.as_os_str().eq_ignore_ascii_case(known));
        let text = built_in.map_or_else(|| read_text(name), |(_, text)| Ok((*text).to_owned())).map_err(
            |cause| {
                ToolError::Usage(format!(
                    "cannot read the profile {name:?} ({cause}); give quick, full or the path of a TOML file"
                ))
            },
        )?;
        Self::parse(text, name)
    }

    pub fn parse(text: String, name: &Path) -> Result<Self, ToolError> {
        let parsed: Self =
            from_toml(&text, name, &TOP_LEVEL).map_err(|error| ToolError::Usage(error.to_string()))?;
        match parsed.flaw() {
            Some(flaw) => Err(ToolError::Usage(format!("the profile {name:?} {flaw}"))),
            None => Ok(Self { name: name.to_string_lossy().into_owned(), text, ..parsed }),
        }
    }

    fn flaw(&self) -> Option<String> {
        let loads: Vec<_> = self.workloads.iter().map(Workload::load).collect();
        let mut sweeps = self.workloads.iter().flat_map(|workload| &workload.sweep);
        Some(
            if let Some(name) = self.optional.iter().find(|name| !MAY_BE_OPTIONAL.contains(&name.as_str())) {
                format!("has {name:?} in `optional`, which takes only {}", MAY_BE_OPTIONAL.join(", "))
            } else if let Some((_, twice)) =
                loads.iter().enumerate().find(|&(place, load)| loads[..place].contains(load))
            {
                format!("has the workload {twice} twice; put all of its limits in one table")
            } else if let Some(depth) = sweeps.find(|depth| !(1..=MAX_DEPTH).contains(depth)) {
                format!("has {depth} in a `sweep`; give depths of 1 to {MAX_DEPTH}")
            } else if self.steady_state.as_ref().is_some_and(|steady| steady.track.is_empty()) {
                "has no loads in `steady_state.track`; list some, or remove the table".to_owned()
            } else if self.steady_state.as_ref().is_some_and(|steady| {
                !(2..=steady.max_rounds).contains(&steady.window) || steady.max_rounds > 1000
            }) {
                "needs a `steady_state.window` of at least 2, and `max_rounds` from that to 1000".to_owned()
            } else if !(1..=3600).contains(&self.io_timeout.as_secs()) {
                "needs an `io_timeout` of \"1s\" to \"1h\"".to_owned()
            } else if self.network.gbit_per_s.is_some_and(|rate| !(1e-3..=1e6).contains(&rate)) {
                "needs a `network.gbit_per_s` above zero, such as 100".to_owned()
            } else {
                return None;
            },
        )
    }

    /// With each depth of a sweep.
    pub fn loads(&self) -> impl Iterator<Item = Load> {
        let measured = self.workloads.iter().flat_map(|workload| {
            workload.sweep.iter().map(|&depth| Load { depth, ..workload.load() }).chain([workload.load()])
        });
        measured.chain(self.steady_state.iter().flat_map(|steady| steady.track.clone()))
    }

    pub fn writes(&self) -> bool {
        let fills = self.purge || self.precondition > 0 || !self.verifications.is_empty();
        fills || self.loads().any(|load| load.read_percent < 100)
    }

    pub fn time_of(&self, workload: &Workload) -> Duration {
        workload.time.unwrap_or(self.time)
    }

    pub fn requires(&self, check: &str) -> bool {
        !self.optional.iter().any(|name| check.starts_with(name))
    }
}

fn only_reads() -> u8 {
    100
}

fn block<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    let fits = |bytes: &u64| (1..=CHUNK as u64).contains(bytes) && bytes.is_multiple_of(PAGE as u64);
    Some(size(from)?)
        .filter(fits)
        .map(narrow)
        .ok_or_else(|| Error::custom("give a multiple of 4 KiB up to 1 MiB, such as \"128KiB\""))
}

fn depth<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    let depth = Some(usize::deserialize(from)?).filter(|depth| (1..=MAX_DEPTH).contains(depth));
    depth.ok_or_else(|| Error::custom(format!("give a depth of 1 to {MAX_DEPTH}")))
}

fn share<'de, D: Deserializer<'de>>(from: D) -> Result<u8, D::Error> {
    Some(u8::deserialize(from)?).filter(|&share| share <= 100).ok_or_else(|| Error::custom("give 0 to 100"))
}

fn percent<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    let number = Some(f64::deserialize(from)?).filter(|number| (0.0..=1e6).contains(number));
    number.ok_or_else(|| Error::custom("give a number from 0 up"))
}

fn some_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    size(from).map(Some)
}

fn some_time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    time(from).map(Some)
}

fn operations<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    parse_rate(&from.deserialize_any(Scalar("a count such as 900000 or \"900k\""))?)
        .map(Some)
        .map_err(Error::custom)
}

/// A limit that was meant in another unit would be met by any drive.
fn with_unit<'de, D: Deserializer<'de>>(from: D, example: &'static str) -> Result<String, D::Error> {
    let text = from.deserialize_any(Scalar(example))?;
    text.contains(char::is_alphabetic)
        .then_some(text)
        .ok_or_else(|| Error::custom(format!("give it a unit, as in {example}")))
}

/// Bytes a second.
fn throughput<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    let text = with_unit(from, "\"6800MB/s\"")?;
    if text.contains("b/") && text.contains(['K', 'M', 'G', 'T']) {
        return Err(Error::custom("a small b means bits; give bytes, as in \"6800MB/s\""));
    }
    match parse_size(text.to_ascii_lowercase().trim().trim_end_matches("/s")).map_err(Error::custom)? {
        0 => Err(Error::custom("give a throughput above zero")),
        bytes => Ok(Some(bytes as f64)),
    }
}

/// Microseconds.
fn latency<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    let time = parse_time(&with_unit(from, "\"80us\"")?.replace('\u{3bc}', "u")).map_err(Error::custom)?;
    Ok(Some(time.as_nanos() as f64 / 1000.0))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    #[default]
    Ascending,
    Descending,
    /// Any run of steps is spread evenly over the drive.
    Scattered,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Profile, String> {
        Profile::parse(text.to_owned(), Path::new("p.toml")).map_err(|error| error.to_string())
    }

    #[test]
    fn quick_only_reads_and_full_does_every_step() {
        let [quick, full] = ["quick", "FULL"].map(|name| Profile::load(Path::new(name)).unwrap());
        assert!(!quick.writes() && full.purge && full.precondition == 2 && full.verifications.len() == 2);
        assert_eq!(full.steady_state.unwrap().track.len(), 3);
        let example = parse(include_str!("../../../config/profiles/data-sheet.toml")).unwrap();
        assert!(
            example.workloads.iter().all(Workload::has_limit)
                && !quick.workloads.iter().any(Workload::has_limit)
        );
    }

    #[test]
    fn limits_are_read_as_data_sheets_write_them() {
        let text = "[[workload]]\nsize = '4k'\ndepth = 1\nmin_iops = '1.1M'\nmin_throughput = '6800 MB/s'\n\
                    max_p50 = '80µs'\nmax_p99 = '90 μs'\nmax_latency = '1.5ms'";
        let workload = parse(text).unwrap().workloads.remove(0);
        assert_eq!((workload.min_iops.map(f64::round), workload.min_throughput), (Some(1.1e6), Some(6.8e9)));
        assert_eq!(
            workload.latency_limits().map(|(.., limit)| limit).collect::<Vec<_>>(),
            [80.0, 90.0, 1500.0]
        );
    }

    #[test]
    fn a_wrong_profile_is_refused_with_the_fix() {
        let workload = "[[workload]]\nsize = '4k'\ndepth = 1\n";
        for (text, said) in [
            (format!("{workload}max_p99 = 80"), "line 4: give it a unit"),
            (format!("{workload}min_throughput = '6800'"), "give it a unit"),
            (format!("{workload}min_throughput = '50Gb/s'"), "means bits"),
            (format!("{workload}min_iop = 5"), "did you mean `min_iops`"),
            (format!("{workload}purge = true"), "move it above"),
            (format!("{workload}read_percent = 101"), "0 to 100"),
            (format!("{workload}sweep = [0]"), "depths of 1 to"),
            (workload.repeat(2), "twice"),
            (workload.replace("4k", "512"), "a multiple of 4 KiB"),
            (workload.replace("= 1", "= 0"), "a depth of 1 to"),
            ("optional = ['written']".to_owned(), "takes only"),
            ("[steady_state]".to_owned(), "list some"),
            ("[peers]\nmin_percent_of_sum = nan".to_owned(), "from 0 up"),
        ] {
            let error = parse(&text).err().unwrap();
            assert!(error.contains(said), "{error}");
        }
    }
}
