//! The guest's Soft-RoCE NICs, by their numbers, as the kernel sees them.

use std::fs;

use crate::guest::shell;

pub fn address(nic: usize) -> String {
    format!("192.0.2.{}", 16 * nic + 1)
}

/// The bytes that it has sent and received.
pub fn traffic(nic: usize) -> [u64; 2] {
    let read = |way| fs::read_to_string(format!("/sys/class/net/lab{nic}/statistics/{way}_bytes")).unwrap();
    ["tx", "rx"].map(|way| read(way).trim().parse().unwrap())
}

/// Each `qp` or `cq` that is not the kernel's own, in order: its NIC, and the thread that made it,
/// or 0 if that has ended.
pub fn objects(kind: &str) -> Vec<(usize, u32)> {
    let all: Vec<serde_json::Value> =
        serde_json::from_str(&shell(&format!("rdma -j resource show {kind}"))).unwrap();
    let owner = |object: &serde_json::Value| {
        let nic = object["ifname"].as_str().unwrap().strip_prefix("rxe").unwrap().parse().unwrap();
        (nic, object["pid"].as_u64().unwrap_or(0).try_into().unwrap())
    };
    let mut owners: Vec<_> = all.iter().filter(|object| object["comm"] != "ib_core").map(owner).collect();
    owners.sort_unstable();
    owners
}
