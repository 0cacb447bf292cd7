//! `nvmerail doctor` on whatever machine this is. Its unit tests plant the faults.

use std::fs;

use common::fixture::{Site, scaffold};
use common::program::{nvmerail, run};

#[test]
fn every_finding_has_a_fix_and_a_running_node_is_left_alone() {
    let site = Site::new(&scaffold());
    let (_node, mut client) = site.start();
    for words in [&["doctor", "--json"][..], &["doctor", "--json", "-c", "node.toml"]] {
        let ended = run(&mut nvmerail(site.folder.path(), words));
        let report = ended.json();
        let checks = report["checks"].as_array().unwrap();
        for check in checks {
            let is_finding = check["status"] == "warn" || check["status"] == "fail";
            assert!(is_finding == check["fix"].is_string() && check["found"] != "", "{check}");
        }
        assert_eq!(ended.status, Some(checks.iter().any(|check| check["status"] == "fail").into()));
        assert!(
            checks.iter().any(|check| check["name"] == "io_uring" && check["status"] == "ok"),
            "{report}"
        );
    }
    client.put("key", b"value").unwrap();
}

#[test]
fn a_missing_drive_fails_and_a_bad_config_is_bad_usage() {
    let site = Site::new(&scaffold());
    let doctor = || run(&mut nvmerail(site.folder.path(), &["doctor", "-c", "node.toml"]));
    fs::remove_file(site.folder.path().join("drive-1.img")).unwrap();
    let said = String::from_utf8(doctor().failed(1, &["each has its fix"]).stdout).unwrap();
    assert!(said.contains("drive-1.img was not found"), "{said}");
    let verdict = said.lines().last().unwrap();
    assert!(verdict.starts_with("verdict: FAIL (") && verdict.contains("drives"), "{said}");
    fs::write(site.folder.path().join("node.toml"), "bakend = 'auto'").unwrap();
    doctor().failed(2, &["did you mean `backend`"]);
}
