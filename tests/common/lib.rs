//! What the test programs share: nodes to test against, raw clients, and the suites for every backend and transport.

pub mod backend_suite;
pub mod cluster;
pub mod departures;
pub mod etcd;
pub mod fixture;
pub mod ledger;
pub mod program;
pub mod qualification;
pub mod raw;
pub mod resp;
pub mod scrape;
pub mod stalled_node;
pub mod steady;
pub mod transport_suite;
