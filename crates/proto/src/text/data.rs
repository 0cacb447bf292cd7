//! Reading sizes and bandwidths. Bits are never taken for bytes: a unit that can be either is refused.

use super::ParseError;
use super::number::Number;
use super::quantity::Quantity;
use crate::config::BadValue;

const PREFIXES: [[&str; 4]; 5] = [
    ["k", "kilo", "ki", "kibi"],
    ["m", "mega", "mi", "mebi"],
    ["g", "giga", "gi", "gibi"],
    ["t", "tera", "ti", "tebi"],
    ["p", "peta", "pi", "pebi"],
];

/// What follows a unit's prefix.
#[derive(Clone, Copy, PartialEq)]
enum Symbol {
    Nothing,
    Bytes,
    Bits,
    /// As in `Gb`, where the capital shows that the case was chosen.
    SmallBAfterCapital,
    /// As in `gb`, which may be `GB` or `Gb` in lower case.
    SmallB,
}

#[derive(Clone, Copy)]
struct Unit {
    power: u32,
    is_binary: bool,
    symbol: Symbol,
}

impl Unit {
    fn read(text: &str) -> Option<Self> {
        let lower = text.to_ascii_lowercase();
        let word = |word| lower.strip_suffix('s').unwrap_or(&lower).strip_suffix(word);
        let (prefix, symbol) = match (word("byte"), word("bit"), lower.strip_suffix('b')) {
            (Some(prefix), ..) => (prefix, Symbol::Bytes),
            (_, Some(prefix), _) => (prefix, Symbol::Bits),
            (.., Some(prefix)) if text.ends_with('B') => (prefix, Symbol::Bytes),
            (.., Some(prefix)) if text != lower => (prefix, Symbol::SmallBAfterCapital),
            (.., Some(prefix)) => (prefix, Symbol::SmallB),
            _ => (lower.as_str(), Symbol::Nothing),
        };
        if prefix.is_empty() {
            return Some(Self { power: 0, is_binary: false, symbol });
        }
        let (power, names) = (1..).zip(PREFIXES).find(|(_, names)| names.contains(&prefix))?;
        Some(Self { power, is_binary: names[2..].contains(&prefix), symbol })
    }

    fn factor(self) -> u128 {
        if self.is_binary { 1024_u128 } else { 1000 }.pow(self.power)
    }

    /// `per` is the rest of a bandwidth's unit.
    fn both_readings(self, text: &str, number: Number<'_>, per: &str) -> ParseError {
        let letter = ["", "k", "M", "G", "T", "P"][self.power as usize];
        let prefix = if self.is_binary { letter.to_uppercase() + "i" } else { letter.to_owned() };
        let start = format!("{} {prefix}", number.written);
        let choices = format!("\"{start}B{per}\" for bytes, or \"{start}bit{per}\" for bits");
        ParseError::Ambiguous { text: text.to_owned(), meanings: "mean bytes or bits", choices }
    }
}

/// The bytes, and the same as it was written.
fn read_size(text: &str, is_always_binary: bool) -> Result<(u64, Quantity), ParseError> {
    let wrong = || {
        BadValue::new(text, "a size", "write a number with an optional unit, such as 4096, 64KiB or 1.5GiB")
    };
    let (number, name) = Number::split(text).ok_or_else(wrong)?;
    let (number, unit) = (number.unambiguous()?, Unit::read(name).ok_or_else(wrong)?);
    if unit.symbol == Symbol::SmallBAfterCapital {
        return Err(unit.both_readings(text, number, ""));
    }
    let is_binary = unit.is_binary || is_always_binary || unit.symbol == Symbol::Nothing;
    let (factor, in_a_byte) =
        (Unit { is_binary, ..unit }.factor(), if unit.symbol == Symbol::Bits { 8_u8 } else { 1 });
    let whole = number.whole_times(factor).filter(|&(_, is_exact)| is_exact || unit.power > 0);
    let bytes = whole.and_then(|(whole, _)| u64::try_from(whole / u128::from(in_a_byte)).ok());
    let suffix = format!(" {}", if name.is_empty() { "B" } else { name });
    Ok((bytes.ok_or_else(wrong)?, Quantity::new(number, factor as f64 / f64::from(in_a_byte), suffix)))
}

/// Reads `4096`, `64MiB`, `64 mib`, `64M` or `1.5GiB`. Only `kB`, `MB`, `GB` and `TB` are decimal.
pub fn parse_size(text: &str) -> Result<u64, ParseError> {
    Ok(read_size(text, false)?.0)
}

/// The same, but `4KB` is 4 KiB, as it is on every data sheet.
pub fn parse_block_size(text: &str) -> Result<u64, ParseError> {
    Ok(read_size(text, true)?.0)
}

/// A size that keeps its unit.
pub fn parse_capacity(text: &str) -> Result<Quantity, ParseError> {
    Ok(read_size(text, false)?.1)
}

/// Bytes a second, from `50MiB/s`, `6,450 MBps`, `100 Gb/s` or `2 TB/day`. A size alone is for each second.
pub fn parse_bandwidth(text: &str) -> Result<Quantity, ParseError> {
    let wrong =
        || BadValue::new(text, "a rate", "write a number and a unit, such as \"8MiB/s\" or \"1Gbit/s\"");
    let (number, name) = Number::split(text).ok_or_else(wrong)?;
    let (number, slashed) = (number.unambiguous()?, name.replace(" per ", "/"));
    let (data, period) = match (slashed.split_once('/'), slashed.to_ascii_lowercase().ends_with("ps")) {
        (Some((data, period)), _) => (data.trim(), period.trim()),
        (None, true) => (&slashed[..slashed.len() - 2], "s"),
        (None, false) => (slashed.as_str(), "s"),
    };
    let seconds = super::time::length_of(period).ok_or_else(wrong)?.as_secs_f64();
    let unit = Unit::read(data).ok_or_else(wrong)?;
    let bits_each = match unit.symbol {
        _ if number.is_zero() => 8.0,
        Symbol::Bits => 1.0,
        Symbol::SmallBAfterCapital if !unit.is_binary => 1.0,
        Symbol::Bytes if !name.ends_with("BPS") => 8.0,
        // No link is rated in powers of two.
        Symbol::SmallB | Symbol::Nothing if unit.is_binary => 8.0,
        Symbol::Nothing if unit.power == 0 => {
            let number = number.written;
            let examples =
                format!("\"{number} B/s\" or \"{number} MB/s\" for bytes, or \"{number} Mbit/s\" for bits");
            return Err(ParseError::NoUnit { text: text.to_owned(), examples });
        }
        _ => return Err(unit.both_readings(text, number, &format!("/{period}"))),
    };
    let suffix = if name == data { format!(" {name}/s") } else { format!(" {name}") };
    let rate = Quantity::new(number, unit.factor() as f64 * bits_each / 8.0 / seconds, suffix);
    match number.is_zero() || (1.0..=1e18).contains(&rate.amount) {
        true => Ok(rate),
        false => {
            Err(ParseError::OutOfRange { text: text.to_owned(), range: "1 B/s to 1000 PB/s".to_owned() })
        }
    }
}
