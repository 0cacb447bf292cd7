//! Showing keys and sizes to people, and reading what they write in configs, profiles and flags.

mod counts;
mod data;
mod error;
mod number;
mod quantity;
#[cfg(test)]
mod tests;
mod time;

use std::fmt::{self, Display, Write};

pub use hex::encode as hex;

pub use self::counts::{count_in, parse_celsius, parse_count, parse_percent, parse_rate};
pub use self::data::{parse_bandwidth, parse_block_size, parse_capacity, parse_size};
pub use self::error::ParseError;
pub use self::quantity::Quantity;
pub use self::time::{parse_time, parse_time_with_unit, roughly};

/// Arbitrary bytes as one line of text that cannot steer a terminal or forge a log line.
///
/// A backslash is doubled. Control and invisible characters and invalid UTF-8 become `\xNN`.
pub struct Escaped<'a>(pub &'a [u8]);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = |f: &mut fmt::Formatter<'_>, bytes: &[u8]| {
            bytes.iter().try_for_each(|byte| write!(f, "\\x{byte:02x}"))
        };
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '\\' => f.write_str("\\\\")?,
                    _ if is_unsafe(character) => {
                        hex(f, character.encode_utf8(&mut [0; 4]).as_bytes())?;
                    }
                    _ => f.write_char(character)?,
                }
            }
            hex(f, chunk.invalid())?;
        }
        Ok(())
    }
}

fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A message, made safe to print on one line.
pub fn one_line(message: &str) -> String {
    message.chars().map(|c| if is_unsafe(c) { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// A byte count in binary units, such as `1.5 GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl Size {
    pub fn of(bytes: usize) -> Self {
        Self(bytes as u64)
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog2() / 10;
        let (scale, unit) = (1u64 << (10 * power), UNITS[power as usize]);
        if self.0.is_multiple_of(scale) {
            f.pad(&format!("{} {unit}", self.0 / scale))
        } else {
            f.pad(&format!("{:.1} {unit}", self.0 as f64 / scale as f64))
        }
    }
}

/// Bytes a second, such as `46.6 GiB/s`.
#[derive(Clone, Copy, Debug)]
pub struct Bandwidth(pub f64);

impl Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 / f64::from(1 << 20) {
            mib @ ..1024.0 => f.pad(&format!("{} MiB/s", three_digits(mib))),
            mib => f.pad(&format!("{} GiB/s", three_digits(mib / 1024.0))),
        }
    }
}

/// With decimals only as far as they give it three digits.
pub fn three_digits(number: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| number.abs() < bound).count();
    format!("{number:.decimals$}")
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates.into_iter().min_by_key(|candidate| strsim::damerau_levenshtein(&word, candidate))
}

/// Quotes a word for a POSIX shell, if it needs that.
pub fn shell_word(word: &str) -> String {
    shlex::Quoter::new().allow_nul(true).quote(word).expect("only a NUL is refused").into_owned()
}

/// `1 drive`, `2 drives`.
pub fn count<N: Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    let ending = if number == N::from(1) { "" } else { "s" };
    format!("{number} {noun}{ending}")
}
