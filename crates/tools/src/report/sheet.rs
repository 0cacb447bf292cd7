//! CSV that a spreadsheet can open safely.

use std::io;

use super::table::Table;
use nvmerail_proto::text::one_line;

/// One that was not measured is an empty cell.
pub fn number(number: Option<f64>) -> String {
    number.map_or_else(String::new, |number| number.to_string())
}

/// Text from a user or a drive. An apostrophe keeps a spreadsheet from running it as a formula.
pub fn text(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", one_line(text))
}

pub fn sheet(table: &Table) -> io::Result<Vec<u8>> {
    let mut sheet = csv::Writer::from_writer(Vec::new());
    sheet.write_record(table.head.iter().map(|name| name.replace('.', "_")))?;
    table.rows.iter().try_for_each(|row| sheet.write_record(row))?;
    sheet.into_inner().map_err(csv::IntoInnerError::into_error)
}
