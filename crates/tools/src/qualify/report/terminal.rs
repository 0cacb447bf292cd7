//! The report for a terminal. The verdict comes last, where the eye lands.

use std::fmt;

use super::{DriveRecord, Report, Unit, tables, word};
use crate::qualify::measurement::Measurement;
use crate::report::table::{TEXT, Table, write_facts};
use nvmerail_proto::text::one_line;

fn write_table(f: &mut fmt::Formatter<'_>, title: &str, table: &Table) -> fmt::Result {
    if table.rows.is_empty() {
        return Ok(());
    }
    writeln!(f, "\n{}", one_line(title))?;
    table.lines(&[TEXT]).iter().try_for_each(|line| writeln!(f, "  {line}"))
}

/// The drive's highest rate and throughput, and its lowest median latency.
fn best_figures(drive: &DriveRecord) -> Option<String> {
    let most = |figure: fn(&Measurement) -> f64| drive.runs().map(figure).reduce(f64::max);
    let (rate, throughput) = (most(|run| run.ops_per_s)?, most(|run| run.gib_per_s)?);
    let median = drive.runs().filter_map(|run| run.latency_us.at(0.5)).reduce(f64::min);
    let median = median.map(|us| format!(", and had a median latency from {}", Unit::Us.show(us)));
    let (rate, throughput) = (Unit::OpsPerS.show(rate), Unit::GibPerS.show(throughput));
    Some(format!(
        "{} did up to {rate} and {throughput}{}, with no I/O error.",
        drive.name,
        median.unwrap_or_default()
    ))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_facts(f, tables::preamble(self))?;
        write_table(f, "drives", &tables::inventory(self))?;
        for drive in &self.drives {
            write_table(f, &format!("{} alone", drive.name), &tables::measurements(&drive.measurements))?;
        }
        write_table(f, "all drives at once", &tables::groups(self))?;
        write_table(f, "ports", &tables::ports(self))?;
        write_table(f, "network", &tables::shards(self))?;
        write_table(f, "against the baseline", &tables::baseline(self))?;
        for (subject, checks) in tables::by_subject(self) {
            write_table(f, &format!("checks of {subject}"), &tables::checks(checks))?;
        }
        writeln!(f, "\nverdict: {} ({})", word(self.verdict).to_uppercase(), self.summary())?;
        if self.is_only_unproven() {
            writeln!(f, "Nothing failed.")?;
            for line in self.drives.iter().filter_map(best_figures) {
                writeln!(f, "  {}", one_line(&line))?;
            }
            writeln!(f, "Why that is not yet a pass:")?;
        }
        self.reasons.iter().try_for_each(|reason| writeln!(f, "  - {}", one_line(reason)))?;
        if !self.next_steps.is_empty() {
            writeln!(f, "To get a verdict:")?;
        }
        (1..)
            .zip(&self.next_steps)
            .try_for_each(|(number, step)| writeln!(f, "  {number}. {}", one_line(step)))
    }
}
