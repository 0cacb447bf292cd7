//! The report for a terminal. The verdict comes last, where the eye lands.

use std::fmt;

use super::tables::{self, Table};
use super::{Report, word};
use crate::text::one_line;

fn write_table(f: &mut fmt::Formatter<'_>, title: &str, table: &Table) -> fmt::Result {
    if table.len() < 2 {
        return Ok(());
    }
    writeln!(f, "\n{}", one_line(title))?;
    let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    table.iter().try_for_each(|row| {
        let cells = row.iter().enumerate().map(|(column, cell)| {
            format!("  {}{}", one_line(cell), " ".repeat(width(column) - cell.chars().count()))
        });
        writeln!(f, "{}", cells.collect::<String>().trim_end())
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        tables::preamble(self)
            .iter()
            .try_for_each(|(heading, line)| writeln!(f, "{heading:9}{}", one_line(line)))?;
        write_table(f, "drives", &tables::inventory(self))?;
        for drive in &self.drives {
            write_table(f, &format!("{} alone", drive.name), &tables::measurements(&drive.measurements))?;
        }
        write_table(f, "all drives at once", &tables::groups(self))?;
        write_table(f, "ports", &tables::ports(self))?;
        write_table(f, "network", &tables::shards(self))?;
        write_table(f, "against the baseline", &tables::baseline(self))?;
        for (subject, checks) in tables::by_subject(self) {
            write_table(f, &format!("checks of {subject}"), &tables::checks(checks.iter()))?;
        }
        writeln!(f, "\nverdict: {} ({})", word(self.verdict).to_uppercase(), self.summary())?;
        self.reasons.iter().try_for_each(|reason| writeln!(f, "  - {}", one_line(reason)))
    }
}
