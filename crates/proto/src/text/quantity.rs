//! A number with the unit that it was written in.

use std::fmt;

use super::number::Number;

#[derive(Clone, Debug, PartialEq)]
pub struct Quantity {
    /// In bytes, bytes a second, operations a second or microseconds.
    pub amount: f64,
    number: f64,
    /// How much of the amount one of the unit is.
    scale: f64,
    /// What follows the number, with any space before it.
    suffix: String,
}

impl Quantity {
    pub(super) fn new(number: Number<'_>, scale: f64, suffix: String) -> Self {
        Self { amount: number.times(scale), number: number.times(1.0), scale, suffix }
    }

    /// Another amount in the same unit.
    pub fn with_amount(self, amount: f64) -> Self {
        let number = amount / self.scale;
        // Six digits, since the division makes up the last ones.
        Self { amount, number: format!("{number:.5e}").parse().unwrap_or(number), ..self }
    }

    /// Another amount in this one's unit. It gets three digits, or as many as tell it from this one.
    pub fn show(&self, amount: f64) -> String {
        let number = amount / self.scale;
        let is_enough = |shown: &String| {
            let rounded: f64 = shown.parse().unwrap_or(number);
            let digits = shown.replace('.', "").trim_start_matches('0').len();
            (digits >= 3 || number == 0.0)
                && rounded.partial_cmp(&self.number) == number.partial_cmp(&self.number)
        };
        let shown = (0..12).map(|decimals| format!("{number:.decimals$}")).find(is_enough);
        shown.unwrap_or_else(|| number.to_string()) + &self.suffix
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.number, self.suffix)
    }
}
