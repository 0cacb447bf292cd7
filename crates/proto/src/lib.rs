//! What nodes and clients share: the wire protocol, limits, checksums, key placement and common settings.
//!
//! It imports no other crate of the workspace.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("nvmerail needs 64-bit Linux");

pub mod checksum;
pub mod config;
#[cfg(any(test, feature = "testing"))]
pub mod fuzz_input;
pub mod limits;
pub mod offset;
pub mod os_error;
pub mod parts;
pub mod placement;
pub mod queue_sizes;
pub mod slots;
pub mod stats;
pub mod text;
pub mod wire;
