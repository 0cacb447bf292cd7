//! `init --discover`, in the guest with two NUMA nodes. Its even drives and NICs are on node 1.

use std::fs::File;

use common::program::{nvmerail, run};
use nvmerail::config::Backend;
use serde_json::{Value, json};

use crate::guest::{bind, block_device, shell};

fn discover(options: &[&str]) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let mut command = nvmerail(folder.path(), &["init", "node", "--discover", "--json"]);
    let report = run(command.args(options)).succeeded().json();
    run(&mut command).failed(1, &["exists already"]);
    report
}

#[test]
fn each_numa_node_gets_a_shard_of_its_free_drives_and_nothing_is_written_to_them() {
    bind(Backend::Uring);
    let [n0, n1, n2, n3] =
        ["N0", "N1", "N2", "N3"].map(|serial| format!("/dev/{}", block_device(&format!("serial:{serial}"))));
    shell(&format!(
        "for drive in {n0} {n1} {n2} {n3}; do blkdiscard -f $drive; done; echo data | dd of={n2} conv=fsync status=none"
    ));
    let writes = || shell("cat /sys/block/nvme?n1/stat | awk '{ print $5, $12 }'");
    let (before, _held) = (writes(), File::open(&n3).unwrap());

    let report = discover(&[]);
    let shard = |number: usize| {
        ["numa_node", "drives", "workers"].map(|field| report["shards"][number][field].clone())
    };
    assert_eq!(
        [shard(0), shard(1)],
        [[json!(0), json!(["serial:N1"]), json!(1)], [json!(1), json!(["serial:N0"]), json!(1)]]
    );
    assert_eq!(
        report["shards"][0]["listen"],
        json!(["rdma://192.0.2.17:7400", "tcp://192.0.2.17:7400", "tcp://127.0.0.1:7400"])
    );
    assert_eq!(report["shards"][1]["listen"].as_array().unwrap().len(), 4);
    let notes = report["notes"].to_string();
    assert!(notes.contains("serial:N2 holds data") && notes.contains("serial:N3 is in use"), "{notes}");

    let shards = discover(&["--with-data"])["shards"].clone();
    assert_eq!(
        [&shards[0]["drives"], &shards[1]["drives"]],
        [&json!(["serial:N1"]), &json!(["serial:N0", "serial:N2"])]
    );
    assert_eq!(writes(), before);
}
