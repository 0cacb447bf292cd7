//! One finding in a report, and the verdict that follows from all of them.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::NotMeasured;
use crate::qualify::cause::Cause;
use crate::qualify::measurement::{GIB, describe_absence};
use crate::report::word;
use nvmerail_proto::text::{Bandwidth, Quantity, Size, three_digits};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Fail,
    #[default]
    Skip,
    Pass,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Fail,
    #[default]
    Incomplete,
    Error,
}

impl Verdict {
    /// A fault that has been seen stands, however the run ended.
    pub fn of(checks: &[Check], has_error: bool) -> Self {
        if checks.iter().any(|check| check.status == Status::Fail) {
            Self::Fail
        } else if has_error {
            Self::Error
        } else if checks.is_empty() || checks.iter().any(Check::blocks_a_pass) {
            Self::Incomplete
        } else {
            Self::Pass
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast,
    #[default]
    AtMost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    #[default]
    Count,
    Bytes,
    GibPerS,
    OpsPerS,
    Us,
    Percent,
    Celsius,
}

impl Unit {
    /// One of it, as the amount of a [`Quantity`].
    fn amount(self) -> f64 {
        if self == Self::GibPerS { GIB } else { 1.0 }
    }

    pub fn show(self, value: f64) -> String {
        match self {
            Self::Count => format!("{value}"),
            Self::Bytes => Size(format!("{value:.0}").parse().unwrap_or(0)).to_string(),
            Self::GibPerS => Bandwidth(value * GIB).to_string(),
            Self::OpsPerS => format!("{value:.0} IOPS"),
            Self::Us => format!("{} µs", three_digits(value)),
            Self::Percent => format!("{}%", (value * 10.0).round() / 10.0),
            Self::Celsius => format!("{value:.0} °C"),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Check {
    pub name: &'static str,
    /// A drive, a shard, or nothing for the run as a whole.
    pub subject: Option<String>,
    pub workload: Option<String>,
    pub status: Status,
    pub measured: Option<f64>,
    pub bound: Bound,
    pub limit: Option<f64>,
    pub unit: Unit,
    /// The limit as the profile has it. People are shown both figures in its unit.
    #[serde(serialize_with = "as_text")]
    pub limit_as_written: Option<Quantity>,
    /// Of a failure.
    pub cause: Option<Cause>,
    /// The evidence, or the reason for a skip.
    pub detail: String,
    /// Whether a skip keeps the verdict from being a pass.
    pub required: bool,
}

fn as_text<S: Serializer>(limit: &Option<Quantity>, to: S) -> Result<S::Ok, S::Error> {
    limit.as_ref().map(ToString::to_string).serialize(to)
}

impl Check {
    pub fn passed(name: &'static str) -> Self {
        Self { name, status: Status::Pass, required: true, ..Self::default() }
    }

    pub fn skipped(name: &'static str, reason: impl ToString) -> Self {
        Self::passed(name).skip(reason)
    }

    pub fn compare(
        name: &'static str,
        measured: Result<f64, NotMeasured>,
        (bound, limit, unit): (Bound, f64, Unit),
        cause: Cause,
    ) -> Self {
        let check = Self { bound, limit: Some(limit), unit, ..Self::passed(name) };
        let figure = match measured {
            Ok(figure) => figure,
            Err(reason) => return check.skip(reason),
        };
        let is_met = if bound == Bound::AtLeast { figure >= limit } else { figure <= limit };
        let check = Self { measured: Some(figure), ..check };
        if is_met { check } else { Self { status: Status::Fail, cause: Some(cause), ..check } }
    }

    /// The same, with a limit from the profile.
    pub fn compare_to_written(
        name: &'static str,
        measured: Result<f64, NotMeasured>,
        (bound, limit, unit): (Bound, &Quantity, Unit),
        cause: Cause,
    ) -> Self {
        let check = Self::compare(name, measured, (bound, limit.amount / unit.amount(), unit), cause);
        Self { limit_as_written: Some(limit.clone()), ..check }
    }

    pub fn at_most(name: &'static str, count: Result<u64, NotMeasured>, limit: u32, cause: Cause) -> Self {
        let limit = (Bound::AtMost, limit.into(), Unit::Count);
        Self::compare(name, count.map(|count| count as f64), limit, cause)
    }

    /// A skip that does not keep the verdict from being a pass.
    pub fn not_applicable(name: &'static str, reason: &str) -> Self {
        Self { required: false, ..Self::skipped(name, reason) }
    }

    pub fn skip(self, reason: impl ToString) -> Self {
        Self { status: Status::Skip, cause: None, detail: reason.to_string(), ..self }
    }

    /// A failure that the host may have caused does not count against the drive.
    pub fn unless_host_bound(self, why: Option<&String>) -> Self {
        match why.filter(|_| self.status == Status::Fail) {
            Some(why) => self.skip(format!("it fell short, but the host was the limit: {why}")),
            None => self,
        }
    }

    /// The same for a rate that would have been enough, had its worker not been away for this share of the time.
    pub fn unless_away(self, share: f64) -> Self {
        let is_explained =
            self.bound == Bound::AtLeast && self.measured >= self.limit.map(|limit| limit * (1.0 - share));
        self.unless_host_bound(is_explained.then(|| describe_absence(share)).as_ref())
    }

    /// The reason for a skip stays.
    pub fn with_detail(self, detail: impl Into<String>) -> Self {
        if self.status == Status::Skip { self } else { Self { detail: detail.into(), ..self } }
    }

    pub fn of_workload(self, workload: impl fmt::Display) -> Self {
        Self { workload: Some(workload.to_string()), ..self }
    }

    pub fn of_subject(self, subject: impl fmt::Display) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }

    pub fn blocks_a_pass(&self) -> bool {
        self.status == Status::Fail || (self.status == Status::Skip && self.required)
    }

    /// A figure in the unit of the limit.
    pub fn show(&self, figure: f64) -> String {
        match &self.limit_as_written {
            Some(limit) => limit.show(figure * self.unit.amount()),
            None => self.unit.show(figure),
        }
    }

    /// Its name, and its workload if it has one.
    pub fn title(&self, separator: &str) -> String {
        self.workload.iter().fold(self.name.to_owned(), |name, workload| name + separator + workload)
    }

    pub fn measured_text(&self) -> String {
        self.measured.map_or_else(String::new, |figure| self.show(figure))
    }

    pub fn limit_text(&self) -> String {
        let sign = if self.bound == Bound::AtLeast { '≥' } else { '≤' };
        let written = self.limit_as_written.as_ref().map(ToString::to_string);
        let limit = written.or_else(|| self.limit.map(|limit| self.unit.show(limit)));
        limit.map_or_else(String::new, |limit| format!("{sign} {limit}"))
    }
}

/// As a sentence.
impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.subject.iter().try_for_each(|subject| write!(f, "{subject}: "))?;
        match self.cause {
            Some(cause) => write!(f, "{} ({}", word(cause).replace('_', " "), self.name)?,
            None if self.status == Status::Skip => write!(f, "{} (skipped", self.name)?,
            None => write!(f, "{} (passed", self.name)?,
        }
        self.workload.iter().try_for_each(|workload| write!(f, ", {workload}"))?;
        if self.measured.and(self.limit).is_some() {
            write!(f, ": {}, wanted {}", self.measured_text(), self.limit_text())?;
        }
        write!(f, "){}{}", if self.detail.is_empty() { "" } else { ": " }, self.detail)
    }
}
