//! Showing keys and sizes to people, and reading sizes back.

use std::fmt::{self, Display, Write};
use std::time::Duration;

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

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("{0:?} is not a size; write a number with an optional unit, such as 4096, 64KiB or 1.5GiB")]
pub struct BadSize(String);

/// Reads `4096`, `64MiB`, `64 mib`, `64M` or `1.5GiB`. Only `kB`, `MB`, `GB` and `TB` are decimal.
pub fn parse_size(text: &str) -> Result<u64, BadSize> {
    let parse = || {
        let text = text.trim().to_ascii_lowercase().replace('_', "");
        let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let mut unit = text[digits.len()..].chars();
        let scale = match unit.next() {
            None => 1,
            Some('b') if unit.as_str().is_empty() => 1,
            Some(prefix) => {
                let power = u32::try_from("kmgt".find(prefix)?).ok()? + 1;
                match unit.as_str() {
                    "" | "i" | "ib" => 1024u128.pow(power),
                    "b" => 1000u128.pow(power),
                    _ => return None,
                }
            }
        };
        let digits = digits.trim_end();
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let mantissa: u64 = format!("{whole}{fraction}").parse().ok()?;
        let divisor = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
        if scale == 1 && divisor != 1 {
            return None;
        }
        u64::try_from(u128::from(mantissa) * scale / divisor).ok()
    };
    parse().ok_or_else(|| BadSize(text.to_owned()))
}

/// `5s`, `200ms` or `1m30s`; a bare number is seconds.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(&text.to_ascii_lowercase()).ok());
    time.filter(|time| !time.is_zero() && *time <= YEAR)
        .ok_or_else(|| "write a time above zero and up to a year, such as 5s or 200ms".to_owned())
}

/// Operations a second: `5000`, `20k` or `1.5M/s`.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let text = text.strip_suffix("/s").unwrap_or(&text);
    let scaled = |suffix, scale| Some(text.strip_suffix(suffix)?.trim_end().parse::<f64>().ok()? * scale);
    let rate = scaled("k", 1e3).or_else(|| scaled("m", 1e6)).or_else(|| scaled("", 1.0));
    rate.filter(|rate| (1.0..=1e9).contains(rate))
        .ok_or_else(|| "write 1 to 1,000,000,000 operations a second, such as 5000 or 20k".to_owned())
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates.into_iter().min_by_key(|candidate| strsim::damerau_levenshtein(&word, candidate))
}

/// A word as a shell must be given it.
pub fn shell_word(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "/.:_+-".contains(c)) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `1 drive`, `2 drives`.
pub fn count<N: Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    let ending = if number == N::from(1) { "" } else { "s" };
    format!("{number} {noun}{ending}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_cannot_break_the_line_or_steer_the_terminal() {
        let shown = Escaped(b"a\nb\x1b[2J\\\xff caf\xc3\xa9\xe2\x80\xae").to_string();
        assert_eq!(shown, r"a\x0ab\x1b[2J\\\xff café\xe2\x80\xae");
    }

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["64MiB", "64 mib", "64M", "64Mi", " 65536k ", "67_108_864", "0.0625GiB"] {
            assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
        }
        assert_eq!(parse_size("64MB"), Ok(64_000_000));
        assert_eq!(parse_size("0B"), Ok(0));
    }

    #[test]
    fn times_are_read_in_any_letter_case() {
        for text in ["1m", "1M", "60 S", "60", "1 Min"] {
            assert_eq!(parse_time(text), Ok(Duration::from_secs(60)), "{text}");
        }
    }

    #[test]
    fn rates_are_read_as_people_write_them() {
        for text in ["20000", "20k", "20 K/s", "0.02M", "20_000/s", "2e4"] {
            assert_eq!(parse_rate(text), Ok(20_000.0), "{text}");
        }
        for text in ["", "0", "-5", "nan", "inf", "k", "1MiB", "2000m"] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_size_is_refused() {
        for text in ["", "MiB", "-1", "1.5", "1,5G", "64 mibs", "1e3", "99999999999T", "1..2K", "é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_shown_in_binary_units() {
        let shown = [0, 1023, 1 << 20, 3 << 29, u64::MAX].map(|bytes| Size(bytes).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1 MiB", "1.5 GiB", "16.0 EiB"]);
    }
}
