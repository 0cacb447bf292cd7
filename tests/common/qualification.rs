//! Running `nvmerail qualify` and reading its report.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::program::nvmerail;

/// `full` itself, but brief, and with limits that any working drive meets however slow the machine is.
pub fn shortened_full(optional: &str) -> String {
    let mut text = include_str!("../../config/profiles/full.toml").to_owned();
    for (old, new) in [
        ("\"60s\"", "\"100ms\""),
        ("\"5s\"", "\"10ms\""),
        ("depth = 256", "depth = 16"),
        ("sweep = [2, 4, 8, 16, 32, 64, 128]", "sweep = [4]"),
        ("sweep = [1, 2, 4, 8, 16, 32, 64, 128]", "sweep = [1, 4]"),
        ("window = 5", "window = 2"),
        ("_percent = 20", "_percent = 200"),
        ("_percent = 10", "_percent = 200"),
        ("# min_iops = \"1000k\"", "min_iops = 1"),
        ("min_spare_percent = 81", "min_spare_percent = 0"),
        ("best_sibling = 80", "best_sibling = 0"),
        ("of_sum = 90", "of_sum = 0"),
        ("[\"purge\", \"pcie_errors\"]", optional),
    ] {
        assert!(text.contains(old), "{old}");
        text = text.replace(old, new);
    }
    text
}

/// With this profile, and with the report in `out`.
pub fn qualify(folder: &Path, profile: &str, words: &str) -> Command {
    std::fs::write(folder.join("profile.toml"), profile).unwrap();
    let usual = "qualify --json --profile profile.toml --out out".split(' ');
    nvmerail(folder, &usual.chain(words.split(' ')).collect::<Vec<_>>())
}

#[track_caller]
pub fn check<'a>(report: &'a Value, subject: &str, name: &str) -> &'a Value {
    let mut checks = report["checks"].as_array().unwrap().iter();
    checks
        .find(|check| check["subject"] == subject && check["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {report:#}"))
}

/// Each subject that has failed, with each of its causes.
pub fn causes(report: &Value) -> Vec<(&str, &str)> {
    let failed = report["checks"].as_array().unwrap().iter().filter(|check| check["status"] == "fail");
    let causes = failed.map(|check| (check["subject"].as_str().unwrap(), check["cause"].as_str().unwrap()));
    Vec::from_iter(BTreeSet::from_iter(causes))
}
