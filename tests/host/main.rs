//! The tests that need no NVMe drive and no RDMA NIC.

#[path = "../common"]
mod common {
    pub mod backend_suite;
    pub mod cluster;
    pub mod departures;
    pub mod fixture;
    pub mod ledger;
    pub mod program;
    pub mod qualification;
    pub mod raw;
    #[allow(dead_code, reason = "the tests with Redis itself use the rest")]
    pub mod resp;
    pub mod scrape;
    pub mod stalled_node;
    pub mod steady;
    pub mod transport_suite;
}

mod advice;
mod bad_input;
mod blocked_log;
mod cache;
mod clients;
mod clients_limits;
mod clients_secrets;
mod cluster;
mod cluster_maps;
mod commands;
mod compare;
mod conformance;
mod crash;
mod demo;
mod doctor;
mod drives;
mod examples;
mod imports;
mod late_writes;
mod listeners;
mod memory_budget;
mod monitoring;
mod qualify;
mod redis;
mod redis_faults;
mod redis_limits;
mod released_formats;
mod repair;
mod shards;
mod steady;
mod stopping;
mod store;
mod trees;
mod unattended;
