//! The tests that need no NVMe drive and no RDMA NIC.

#[path = "../common"]
mod common {
    pub mod backend_suite;
    pub mod fixture;
    pub mod ledger;
    pub mod program;
    pub mod steady;
    pub mod transport_suite;
}

mod bad_input;
mod commands;
mod conformance;
mod crash;
mod demo;
mod drives;
mod repair;
mod steady;
mod stopping;
mod store;
