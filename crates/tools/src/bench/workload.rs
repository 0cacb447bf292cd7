//! What one run of the benchmark asks for.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::report::word;
use nvmerail_proto::text::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mix {
    Get,
    Put,
    /// 70% GET and 30% PUT
    Mixed,
    /// 75% GET and 25% PUT
    Mixed75,
}

impl Mix {
    pub(super) fn get_percent(self) -> u8 {
        match self {
            Self::Get => 100,
            Self::Put => 0,
            Self::Mixed => 70,
            Self::Mixed75 => 75,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub op: Mix,
    pub size_bytes: usize,
    /// With a rate, the most in flight.
    pub depth: usize,
    /// Operations a second, for an open loop.
    pub rate: Option<f64>,
}

impl Workload {
    /// A closed loop always meets its rate.
    pub fn is_met_by(&self, ops_per_s: f64) -> bool {
        self.rate.is_none_or(|rate| ops_per_s >= 0.95 * rate - 1.0)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} at depth {}", word(self.op), Size::of(self.size_bytes), self.depth)?;
        self.rate.map_or(Ok(()), |rate| write!(f, " and {rate} ops/s"))
    }
}
