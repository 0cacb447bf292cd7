//! Why the text of a number, size, rate or time is refused.

use crate::config::BadValue;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ParseError {
    #[error(transparent)]
    Malformed(#[from] BadValue),
    #[error("{text:?} has no unit; write one, such as {examples}")]
    NoUnit { text: String, examples: String },
    #[error("{text:?} can {meanings}; write {choices}")]
    Ambiguous { text: String, meanings: &'static str, choices: String },
    #[error("{written} can mean {} or {decimal}; write the one that you mean", written.replace('.', ""))]
    AmbiguousDot { written: String, decimal: f64 },
    #[error("{0:?} is too large; give a smaller number")]
    TooLarge(String),
    #[error("{text:?} is out of range; give {range}")]
    OutOfRange { text: String, range: String },
    /// It breaks a rule of the one setting or flag that it is for.
    #[error("{0}")]
    Unsuitable(String),
}
