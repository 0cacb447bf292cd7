//! The tests that need NVMe drives and an RDMA NIC. They run in the guest of `scripts/lab`.
//!
//! Each runs in a process of its own, since SPDK starts once per process. Those with `spdk` in
//! their name need the shim. `scripts/lab-tests` gives some of the modules a guest of their own.

mod blank;
mod cluster;
mod compare;
mod conformance;
mod costs;
mod data_path;
mod deallocation;
mod deployment;
mod discover;
mod doctor;
mod fabric;
mod files;
mod flushes;
mod frozen;
mod full_file_system;
mod guest;
mod host_faults;
mod kernels;
mod killed;
mod listeners;
mod load;
mod monitoring;
mod narrow_iommu;
mod network;
mod nics;
mod numa;
mod odd_drives;
mod pci;
mod pulled;
mod python;
mod qualify;
mod queue_pairs;
mod redis;
mod remount;
mod reservations;
mod setup;
mod shim_calls;
mod target;
mod threads;
mod zero_copy;
