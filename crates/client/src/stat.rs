use crate::Outcome;
use nvmerail_proto::wire::Version;

/// A value's version and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// Names this write of the key.
    pub version: Version,
    /// In bytes.
    pub size: u64,
}

impl From<Outcome> for Stat {
    fn from(Outcome { version, size, .. }: Outcome) -> Self {
        Self { version, size }
    }
}
