//! The `spdk` backend: SPDK's NVMe driver, through the C shim in `spdk/`.
#![allow(unsafe_code)]

mod controller;
mod queue;
mod shim;

pub use controller::{SpdkDrive, open};
pub use queue::SpdkDevice;
