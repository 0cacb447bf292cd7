//! Rows of text under a heading, for a terminal, an HTML page or a CSV file.

use std::fmt;

use comfy_table::{CellAlignment, ColumnConstraint, Width};

use nvmerail_proto::text::one_line;

/// A row of cells, from values of any types that have `Display`.
#[macro_export]
macro_rules! cells {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

/// How a terminal shows a column.
#[derive(Clone, Copy)]
pub struct Column {
    alignment: CellAlignment,
    /// Keeps the column in place from one report to the next. A longer cell widens it.
    min_width: u16,
    /// The spaces before it.
    gap: u16,
}

/// These two are as wide as their longest cell.
pub const TEXT: Column = Column { gap: 2, ..left(0) };
pub const FIGURE: Column = Column { gap: 2, ..right(0) };

pub const fn left(min_width: u16) -> Column {
    Column { alignment: CellAlignment::Left, min_width, gap: 1 }
}

pub const fn right(min_width: u16) -> Column {
    Column { alignment: CellAlignment::Right, min_width, gap: 1 }
}

pub struct Table {
    pub head: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(
        head: impl IntoIterator<Item = impl ToString>,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        Self { head: head.into_iter().map(|name| name.to_string()).collect(), rows: Vec::from_iter(rows) }
    }

    /// With no borders and no trailing spaces. The last column of `layout` repeats.
    pub fn lines(&self, layout: &[Column]) -> Vec<String> {
        let mut table = comfy_table::Table::new();
        table
            .load_preset(comfy_table::presets::NOTHING)
            .set_header(self.head.iter().map(|name| one_line(name)));
        table.add_rows(self.rows.iter().map(|row| row.iter().map(|cell| one_line(cell))));
        for (index, column) in table.column_iter_mut().enumerate() {
            let Column { alignment, min_width, gap } = layout[index.min(layout.len() - 1)];
            let gap = if index == 0 { 0 } else { gap };
            column.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(gap + min_width)));
            column.set_padding((gap, 0)).set_cell_alignment(alignment);
        }
        table.lines().map(|line| line.trim_end().to_owned()).collect()
    }

    pub fn write(&self, f: &mut fmt::Formatter<'_>, layout: &[Column]) -> fmt::Result {
        writeln!(f, "{}", self.lines(layout).join("\n"))
    }
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// The pairs of a heading and a line that open a report.
pub fn write_facts(f: &mut fmt::Formatter<'_>, facts: Vec<(&str, String)>) -> fmt::Result {
    facts.iter().try_for_each(|(heading, line)| writeln!(f, "{heading:8} {}", one_line(line)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_keep_their_minimum_width_and_no_line_ends_in_a_space() {
        let table = Table::new(["op", "µs", "drive"], [cells!["get", 1.5, "a"], cells!["mixed", 20]]);
        let expected = ["op        µs  drive", "get      1.5  a", "mixed     20"];
        assert_eq!(table.lines(&[left(4), right(6), TEXT]), expected);
    }
}
