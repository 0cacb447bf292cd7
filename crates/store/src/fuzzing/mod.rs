//! The bodies of the `journal`, `checkpoint` and `header` fuzz targets.
//!
//! Random bytes never pass a CRC, so each body writes what the store would, lets the input change
//! it, and stamps a right CRC on the result. Each returns the names of the stages that it reached.

mod disk;
mod entries;
#[cfg(test)]
mod findings;
mod header;
mod metadata;
mod oracle;

pub use header::header;
pub use metadata::{checkpoint, journal};
