//! SPDK's NVMe driver, through the C shim in `spdk/`.
#![allow(unsafe_code)]

mod controller;
mod log;
mod queue;
mod shim;

pub use controller::{Attacher, Environment, SpdkDrive};
pub use queue::{Mapped, QueuePair};
pub use shim::{RawCompletion, probe_shim};
