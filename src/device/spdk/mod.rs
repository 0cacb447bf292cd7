//! The `spdk` backend: SPDK's NVMe driver, through the C shim in `spdk/`.
#![allow(unsafe_code)]

mod controller;
mod log;
mod queue;
mod shim;

pub use controller::{Attacher, SpdkDrive};
pub use queue::SpdkDevice;
pub use shim::probe_shim;
