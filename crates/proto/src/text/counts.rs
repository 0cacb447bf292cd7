//! Reading counts, rates of operations, percentages and temperatures.

use std::ops::RangeInclusive;

use super::ParseError;
use super::number::Number;
use super::quantity::Quantity;
use crate::config::BadValue;

/// A factor, and how it is shown.
fn multiplier(word: &str) -> Option<(u32, &'static str)> {
    match word.trim().to_ascii_lowercase().as_str() {
        "" => Some((1, "")),
        "k" | "thousand" => Some((1000, "k")),
        "m" | "million" => Some((1_000_000, "M")),
        "g" | "billion" => Some((1_000_000_000, "G")),
        _ => None,
    }
}

/// A whole number, such as `250000`, `250,000` or `250k`.
pub fn parse_count<T: TryFrom<u128>>(text: &str) -> Result<T, ParseError> {
    let wrong = || BadValue::new(text, "a whole number", "write one such as 16, 250000 or 250k");
    let (number, word) = Number::split(text).ok_or_else(wrong)?;
    let (factor, _) = multiplier(word).ok_or_else(wrong)?;
    let product = number.unambiguous()?.whole_times(factor.into());
    let Some((count, true)) = product else { return Err(wrong().into()) };
    count.try_into().map_err(|_| ParseError::TooLarge(text.to_owned()))
}

/// A reader of the counts within `range`.
pub fn count_in<T: TryFrom<u128>>(
    range: RangeInclusive<u64>,
) -> impl Fn(&str) -> Result<T, ParseError> + Clone {
    let limits = format!("{} to {}", range.start(), range.end());
    move |text| match range.contains(&parse_count(text)?) {
        true => parse_count(text),
        false => Err(ParseError::OutOfRange { text: text.to_owned(), range: limits.clone() }),
    }
}

/// Operations a second: `5000`, `20k`, `1.5M/s` or `950K IOPS`.
pub fn parse_rate(text: &str) -> Result<Quantity, ParseError> {
    let wrong = || BadValue::new(text, "1 to 1,000,000,000 operations a second", "write 5000 or 20k, say");
    let (number, unit) = Number::split(text).ok_or_else(wrong)?;
    let unit = unit.to_ascii_lowercase().replace(" per ", "/");
    let endings = [&["/s", "/sec", "/second"][..], &["iops", "ops", "op", "operations"]];
    let word = endings.iter().fold(unit.as_str(), |word, endings| {
        endings.iter().find_map(|ending| word.strip_suffix(ending)).unwrap_or(word).trim_end()
    });
    let (factor, letter) = multiplier(word).ok_or_else(wrong)?;
    let rate = Quantity::new(number.unambiguous()?, factor.into(), format!("{letter} IOPS"));
    if (1.0..=1e9).contains(&rate.amount) { Ok(rate) } else { Err(wrong().into()) }
}

/// `80` or `80%`.
pub fn parse_percent(text: &str) -> Result<f64, ParseError> {
    let fix = "give a number from 0 up, such as 80 or \"80%\"";
    match Number::split(text).map(|(number, unit)| (number, number.times(1.0), unit)) {
        Some((number, share, "")) if 0.0 < share && share < 1.0 => {
            let choices = format!("\"{}%\" or \"{share}%\"", number.times(100.0));
            Err(ParseError::Ambiguous {
                text: text.to_owned(),
                meanings: "be a share or a percentage",
                choices,
            })
        }
        Some((_, percent @ ..=1e6, "" | "%" | "percent")) => Ok(percent),
        _ => Err(BadValue::new(text, "a percentage", fix).into()),
    }
}

/// `70` or `70 °C`.
pub fn parse_celsius(text: &str) -> Result<f64, ParseError> {
    let is_celsius = |unit: &str| {
        ["", "c", "celsius", "℃"].contains(&unit.trim_start_matches(['°', 'º', ' ']).to_lowercase().as_str())
    };
    let degrees =
        Number::split(text).filter(|(_, unit)| is_celsius(unit)).map(|(number, _)| number.times(1.0));
    // Anything higher is in kelvins or Fahrenheit, and no drive would reach it.
    degrees.filter(|&degrees| degrees <= 150.0).ok_or_else(|| {
        BadValue::new(text, "0 to 150 degrees Celsius", "write a temperature such as 70 or \"70 °C\"").into()
    })
}
