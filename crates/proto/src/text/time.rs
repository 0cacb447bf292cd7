//! Reading times, and showing estimates of them.

use std::time::Duration;

use super::ParseError;
use super::number::Number;
use super::quantity::Quantity;
use crate::config::BadValue;

const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// Of one `ms`, `µs`, `hour` and so on.
pub(super) fn length_of(unit: &str) -> Option<Duration> {
    let unit = unit.to_lowercase().replace(['\u{b5}', '\u{3bc}'], "u");
    let unit = match unit.trim_end_matches('s') {
        "nanosecond" => "ns",
        "microsecond" | "usec" => "us",
        "millisecond" | "msec" => "ms",
        _ => &unit,
    };
    unit.chars().all(char::is_alphabetic).then(|| humantime::parse_duration(&format!("1{unit}")).ok())?
}

/// The sum of all terms, and the same in the unit of the last.
fn read(text: &str) -> Option<(Duration, Quantity)> {
    let (mut rest, mut nanoseconds) = (text, 0_u128);
    loop {
        let (number, after) = Number::split(rest)?;
        let (unit, after) = after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
        let length = length_of(unit)?.as_nanos();
        nanoseconds = nanoseconds.checked_add(number.whole_times(length)?.0)?;
        rest = after;
        if rest.is_empty() {
            let time = Duration::from_nanos(nanoseconds.try_into().ok()?);
            let last = Quantity::new(number, length as f64 / 1000.0, format!(" {unit}"));
            return (!time.is_zero() && time <= YEAR)
                .then(|| (time, last.with_amount(nanoseconds as f64 / 1000.0)));
        }
    }
}

fn not_a_time(text: &str) -> ParseError {
    BadValue::new(text, "a time", "write one above zero and up to a year, such as 5s or 200ms").into()
}

/// `5s`, `200 ms` or `1m30s`. A bare number is seconds, as it is for `sleep` and `timeout`.
pub fn parse_time(text: &str) -> Result<Duration, ParseError> {
    let is_bare = Number::split(text).is_some_and(|(_, unit)| unit.is_empty());
    let time = if is_bare { read(&format!("{text}s")) } else { read(text) };
    Ok(time.ok_or_else(|| not_a_time(text))?.0)
}

/// For a time that is seldom counted in seconds, so that a bare number would be a guess. `usual` is its unit.
pub fn parse_time_with_unit(text: &str, usual: &str) -> Result<(Duration, Quantity), ParseError> {
    match Number::split(text).map(|(number, unit)| (number.written, unit)) {
        Some((number, "")) => {
            let examples = format!("\"{number}{usual}\" or \"{number}s\"");
            Err(ParseError::NoUnit { text: text.to_owned(), examples })
        }
        Some((number, "M")) => {
            let choices = format!("\"{number} min\" or \"{number} months\"");
            Err(ParseError::Ambiguous { text: text.to_owned(), meanings: "mean minutes or months", choices })
        }
        _ => read(text).ok_or_else(|| not_a_time(text)),
    }
}

/// `40s`, `12m` or `3h 20m`.
pub fn roughly(time: Duration) -> String {
    let unit = if time < Duration::from_secs(120) { 1 } else { 60 };
    humantime::format_duration(Duration::from_secs(((time.as_secs() + unit / 2) / unit * unit).max(1)))
        .to_string()
}
