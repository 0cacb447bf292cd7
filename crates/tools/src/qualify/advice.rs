//! What to do about a run that has ended with no failure, and yet with no pass.

use std::collections::BTreeSet;

use super::profile::Profile;
use super::report::{Check, Report, Status};
use nvmerail_proto::text::shell_word;

const OWN_PROFILE: &str = "model.toml";

/// The steps that lead to a verdict. A skip that they do not cover has its fix in its reason.
pub fn next_steps(profile: &Profile, report: &Report, checks: &[Check]) -> Vec<String> {
    if !report.finished || checks.iter().any(|check| check.status == Status::Fail) {
        return Vec::new();
    }
    let skipped: Vec<_> = checks.iter().filter(|check| check.blocks_a_pass()).collect();
    let is_skipped = |name| skipped.iter().any(|check| check.name == name);
    let drives: Vec<_> = report.drives.iter().map(|drive| shell_word(&drive.name)).collect();
    let mut steps = Vec::new();
    if is_skipped("performance_limits") {
        steps.push("Give a [[workload]] the data sheet's limits, such as `min_iops = \"950k\"`.".to_owned());
    }
    let must_write = is_skipped("written") && profile.precondition == 0;
    if must_write {
        steps.push(
            "Put `precondition = 1` at the top, so that there is data to read. That ERASES the drives."
                .to_owned(),
        );
    }
    let unseen: BTreeSet<_> = skipped.iter().filter_map(|check| Profile::optional_name(check.name)).collect();
    if !unseen.is_empty() {
        let optional: Vec<_> =
            profile.optional.iter().map(String::as_str).chain(unseen.iter().copied()).collect();
        steps.push(format!(
            "Remove what kept {} from being checked, or do without: put `optional = {optional:?}` at the top.",
            Vec::from_iter(unseen).join(" and ")
        ));
    }
    if steps.is_empty() {
        return steps;
    }
    let name = shell_word(&profile.name);
    let (first, file) = match profile.is_built_in() {
        true => (
            format!("Copy the profile: nvmerail qualify --profile {name} --print-profile >{OWN_PROFILE}"),
            OWN_PROFILE,
        ),
        false => (format!("Open the profile {name}."), name.as_str()),
    };
    let last = match must_write || profile.writes() {
        true => format!("Run this command again with `--profile {file}`. It says which --destroy it needs."),
        false if report.server.is_some() => format!("Run this command again with `--profile {file}`."),
        false => format!("Run: nvmerail qualify {} --profile {file}", drives.join(" ")),
    };
    [first].into_iter().chain(steps).chain([last]).collect()
}
