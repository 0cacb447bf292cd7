//! `nvmerail doctor` on the kernel's own sysfs. The guest has its first NIC and its even drives on node 1.

use common::program::{nvmerail, run};
use nvmerail::config::Backend;
use serde_json::{Value, json};

use crate::guest::{Undo, bind, block_device, shell, site_on};

fn findings(report: &Value) -> Vec<&Value> {
    report["checks"].as_array().unwrap().iter().filter(|check| check["fix"].is_string()).collect()
}

#[test]
fn each_numa_node_has_its_drives_and_nics_and_the_fixes_cure_what_was_planted() {
    bind(Backend::Uring);
    let site = site_on(&["serial:N0", "serial:N2"], 1, "");
    let doctor = |words: &[&str]| {
        run(&mut nvmerail(site.folder.path(), &[&["doctor", "--json"], words].concat())).json()
    };
    let whole = doctor(&[]);
    let shards: Vec<_> = whole["shards"]
        .as_array()
        .unwrap()
        .iter()
        .map(|shard| (shard["drives"].as_array().unwrap().len(), &shard["nics"]))
        .collect();
    assert_eq!(shards, [(2, &json!(["lab1"])), (2, &json!(["lab0", "lab2"]))]);
    assert!(
        whole["tree"][1].to_string().contains("serial N2")
            && whole["shards"][0]["ceiling"]["set_by"].is_string(),
        "{whole:#}"
    );

    let (before, queue) =
        (doctor(&["-c", "node.toml"]), format!("/sys/block/{}/queue", block_device("serial:N0")));
    let _undo = Undo("ip link set lab0 mtu 4200".to_owned());
    shell(&format!(
        "ip link set lab0 mtu 1500; echo 64 >{queue}/max_sectors_kb; echo mq-deadline >{queue}/scheduler"
    ));
    let after = doctor(&["-c", "node.toml"]);
    let new: Vec<_> = findings(&after)
        .into_iter()
        .filter(|found| findings(&before).iter().all(|old| old["name"] != found["name"]))
        .collect();
    assert_eq!(
        new.iter().map(|found| &found["name"]).collect::<Vec<_>>(),
        ["split_requests", "io_scheduler", "nic_mtu"],
        "{after:#}"
    );
    new.iter().for_each(|found| drop(shell(found["fix"].as_str().unwrap())));
    assert_eq!(findings(&doctor(&["-c", "node.toml"])).len(), findings(&before).len());
    let smart = before["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|check| check["name"] == "smart" || check["name"] == "temperature");
    assert_eq!(smart.map(|check| &check["status"]).collect::<Vec<_>>(), ["ok"; 2]);
}
