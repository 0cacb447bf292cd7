//! The tests that need NVMe drives and an RDMA NIC. They run in the guest of `scripts/lab`.
//!
//! Each runs in a process of its own, since SPDK starts once per process. Those with `spdk` in
//! their name need the shim. `scripts/lab-tests` gives some of the modules a guest of their own.

#[path = "../common"]
mod common {
    pub mod backend_suite;
    #[allow(dead_code, reason = "the host's tests use the rest")]
    pub mod cluster;
    pub mod departures;
    pub mod fixture;
    pub mod ledger;
    pub mod program;
    pub mod qualification;
    #[allow(dead_code, reason = "the host's tests use the rest")]
    pub mod raw;
    #[allow(dead_code, reason = "the host's tests use the rest")]
    pub mod resp;
    pub mod scrape;
    pub mod stalled_node;
    pub mod steady;
    pub mod transport_suite;
}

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
mod qualify;
mod redis;
mod setup;
mod target;
mod threads;
