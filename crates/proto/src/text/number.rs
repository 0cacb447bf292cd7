//! Reading a number as people write it: `6450`, `6,450`, `6 450`, `6_450`, `6.45`, `6,45` or `6.45e3`.

use super::ParseError;

/// What may stand between groups of three digits, besides the mark that is not the decimal one.
const GROUP_MARKS: [char; 6] = [' ', '\u{a0}', '\u{2009}', '\u{202f}', '\'', '\u{2019}'];

/// It is kept in decimal, so that a size comes out exact.
#[derive(Clone, Copy)]
pub struct Number<'a> {
    pub written: &'a str,
    digits: u128,
    exponent: i32,
}

impl<'a> Number<'a> {
    /// The number at the start of `text`, and what follows it.
    pub fn split(text: &'a str) -> Option<(Self, &'a str)> {
        let text = text.trim();
        let text = text.strip_prefix('+').unwrap_or(text);
        let is_numeral = |c: char| c.is_ascii_digit() || ".,_".contains(c) || GROUP_MARKS.contains(&c);
        let numeral = text[..text.find(|c| !is_numeral(c)).unwrap_or(text.len())].trim_end();
        let plain = numeral.replace('_', "");
        let (digits, decimals) = read(&plain, '.', ',').or_else(|| read(&plain, ',', '.'))?;
        let (power, rest) = split_exponent(&text[numeral.len()..]);
        let written = &text[..text.len() - rest.len()];
        Some((Self { written, digits, exponent: i32::from(power) - decimals }, rest.trim_start()))
    }

    /// Much of Europe writes 6450 as `6.450`, and few would end a fraction in a zero.
    pub fn unambiguous(self) -> Result<Self, ParseError> {
        match self.written.split_once('.') {
            Some((whole, part)) if part.ends_with('0') && is_grouped(&[whole, part]) => {
                Err(ParseError::AmbiguousDot { written: self.written.to_owned(), decimal: self.times(1.0) })
            }
            _ => Ok(self),
        }
    }

    pub fn is_zero(self) -> bool {
        self.digits == 0
    }

    pub fn times(self, scale: f64) -> f64 {
        let (product, power) = (self.digits as f64 * scale, 10_f64.powi(self.exponent.abs()));
        if self.exponent < 0 { product / power } else { product * power }
    }

    /// The product rounded down, and whether that was exact. `None` if it is too large.
    pub fn whole_times(self, scale: u128) -> Option<(u128, bool)> {
        let (product, power) =
            (self.digits.checked_mul(scale)?, 10_u128.checked_pow(self.exponent.unsigned_abs())?);
        match self.exponent < 0 {
            true => Some((product / power, product.is_multiple_of(power))),
            false => Some((product.checked_mul(power)?, true)),
        }
    }
}

/// All digits as one number, and how many of them follow the decimal mark.
fn read(numeral: &str, decimal_mark: char, group_mark: char) -> Option<(u128, i32)> {
    let (whole, fraction) = numeral.split_once(decimal_mark).unwrap_or((numeral, ""));
    let groups: Vec<_> = match whole.chars().find(|&c| c == group_mark || GROUP_MARKS.contains(&c)) {
        Some(mark) => Some(whole.split(mark).collect::<Vec<_>>()).filter(|groups| is_grouped(groups))?,
        None => vec![whole],
    };
    Some(((groups.concat() + fraction).parse().ok()?, fraction.len().try_into().ok()?))
}

fn is_grouped(groups: &[&str]) -> bool {
    (1..=3).contains(&groups[0].len())
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3)
        && groups.concat().bytes().all(|byte| byte.is_ascii_digit())
}

fn split_exponent(text: &str) -> (i8, &str) {
    let split = text.strip_prefix(['e', 'E']).and_then(|signed| {
        let rest = signed.trim_start_matches(['+', '-']).trim_start_matches(|c: char| c.is_ascii_digit());
        Some((signed[..signed.len() - rest.len()].parse().ok()?, rest))
    });
    split.unwrap_or((0, text))
}
