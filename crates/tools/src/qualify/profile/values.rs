//! Reading a profile's values. A limit that was meant in another unit would be met by any drive.

use std::time::Duration;

use serde::{Deserialize, Deserializer};

use nvmerail_proto::config::settings::{scalar, time};
use nvmerail_proto::limits::{CHUNK, PAGE, narrow};
use nvmerail_proto::text::{
    ParseError, Quantity, count_in, parse_bandwidth, parse_block_size, parse_capacity, parse_celsius,
    parse_percent, parse_rate, parse_time_with_unit,
};

const MAX_DEPTH: u64 = 4096;

pub fn only_reads() -> u8 {
    100
}

pub fn words<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    Ok(Vec::<String>::deserialize(from)?.iter().map(|word| word.trim().to_ascii_lowercase()).collect())
}

pub fn block<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    scalar(from, "a size such as \"128KiB\"", |text| {
        let fits = |bytes: &u64| (1..=CHUNK as u64).contains(bytes) && bytes.is_multiple_of(PAGE as u64);
        let fix =
            || ParseError::Unsuitable("give a multiple of 4 KiB up to 1 MiB, such as \"128KiB\"".to_owned());
        Some(parse_block_size(text)?).filter(fits).map(narrow).ok_or_else(fix)
    })
}

pub fn depth<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    scalar(from, "a depth", |text| {
        count_in(1..=MAX_DEPTH)(text.trim().to_uppercase().trim_start_matches("QD"))
    })
}

pub fn depths<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<usize>, D::Error> {
    #[derive(Deserialize)]
    struct Depth(#[serde(deserialize_with = "depth")] usize);
    Ok(Vec::deserialize(from)?.into_iter().map(|Depth(depth)| depth).collect())
}

/// A whole percentage of at most 100.
pub fn share<'de, D: Deserializer<'de>>(from: D) -> Result<u8, D::Error> {
    scalar(from, "a percentage", |text| count_in(0..=100)(&parse_percent(text)?.to_string()))
}

pub fn percent<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    scalar(from, "a percentage", parse_percent)
}

pub fn celsius<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    scalar(from, "a temperature", parse_celsius)
}

pub fn some_time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    time(from).map(Some)
}

pub fn short_time<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    scalar(from, "a time such as \"500ms\"", |text| Ok(parse_time_with_unit(text, "ms")?.0))
}

pub fn latency<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Quantity>, D::Error> {
    scalar(from, "a time such as \"80us\"", |text| Ok(Some(parse_time_with_unit(text, "us")?.1)))
}

pub fn capacity<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Quantity>, D::Error> {
    scalar(from, "a size such as \"7.68TB\"", |text| match parse_capacity(text)? {
        least if least.amount < 1e6 => Err(ParseError::Unsuitable(format!(
            "every drive holds {least}; give the unit that you mean, such as \"7680GB\""
        ))),
        least => Ok(Some(least)),
    })
}

pub fn operations<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Quantity>, D::Error> {
    scalar(from, "a count such as 900000 or \"900k\"", parse_rate).map(Some)
}

pub fn throughput<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Quantity>, D::Error> {
    scalar(from, "a rate such as \"6800MB/s\"", above_zero).map(Some)
}

/// The key names the unit of a bare number.
pub fn link_rate<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Quantity>, D::Error> {
    scalar(from, "a rate such as 100", |text| match text.trim_end().ends_with(|c: char| c.is_ascii_digit()) {
        true => above_zero(&format!("{text} Gb/s")),
        false => above_zero(text),
    })
    .map(Some)
}

fn above_zero(text: &str) -> Result<Quantity, ParseError> {
    let rate = parse_bandwidth(text)?;
    if rate.amount > 0.0 {
        Ok(rate)
    } else {
        Err(ParseError::Unsuitable("give a rate above zero".to_owned()))
    }
}
