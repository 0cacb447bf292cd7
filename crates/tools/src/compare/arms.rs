//! The arms of an experiment, and which arm each is held against.

use itertools::Itertools;

use super::settings::{Setting, Settings, Variation};
use crate::ToolError;
use nvmerail_device::DriveName;
use nvmerail_node::config::Config;
use nvmerail_proto::config::Pages;

const MAX_ARMS: usize = 64;

#[derive(Clone, Debug)]
pub struct Arm {
    pub name: String,
    pub settings: Settings,
    /// The places of the earlier arms that it is compared with.
    pub baselines: Vec<usize>,
}

/// Every combination of the values. An arm's baseline differs from it in one setting, where the
/// baseline has the first value.
pub fn combinations(variations: &[Variation]) -> Result<Vec<Arm>, ToolError> {
    let count =
        variations.iter().fold(1_usize, |count, variation| count.saturating_mul(variation.values.len()));
    if !(2..=MAX_ARMS).contains(&count) {
        return Err(ToolError::Usage(format!(
            "--vary must make 2 to {MAX_ARMS} arms, and makes {count}; the same value twice is an A/A control"
        )));
    }
    let mut arms = vec![Arm { name: String::new(), settings: Settings::default(), baselines: Vec::new() }];
    for Variation { setting, values } in variations {
        if arms[0].settings.0.contains_key(setting) {
            return Err(ToolError::Usage(format!(
                "{} is varied twice; list all of its values in one --vary",
                setting.name()
            )));
        }
        let extend = |(place, arm): (usize, &Arm), (index, value): (usize, &String)| {
            let repeats = values[..index].iter().filter(|earlier| *earlier == value).count();
            let again = if repeats > 0 { format!("#{}", repeats + 1) } else { String::new() };
            let baselines = if index == 0 { &arm.baselines[..] } else { &[place] };
            Arm {
                name: format!("{} {}={value}{again}", arm.name, setting.name()).trim_start().to_owned(),
                settings: arm.settings.with(&[(*setting, value)]),
                baselines: baselines.iter().map(|place| place * values.len()).collect(),
            }
        };
        let extended = arms.iter().enumerate().cartesian_product(values.iter().enumerate());
        arms = extended.map(|(arm, value)| extend(arm, value)).collect();
    }
    Ok(arms)
}

/// A step of the ladder.
pub struct Step {
    pub name: &'static str,
    /// What it changes in the last step that was taken: the first of these that works.
    pub choices: Vec<Vec<(Setting, &'static str)>>,
    /// Why there is no point in trying.
    pub obstacle: Option<&'static str>,
}

/// With no config, it is for a temporary file.
pub fn ladder(config: Option<&Config>) -> Vec<Step> {
    use Setting::{Backend, FixedBuffers, FixedFiles, Iopoll, Sqpoll};
    let is_file = |drive: &DriveName| matches!(drive, DriveName::Path(path) if path.is_file());
    let on_files = config
        .is_none_or(|config| config.drives().any(is_file))
        .then_some("it needs NVMe drives, and these are files; give -c with a config that names some");
    let step = |name, change| Step { name, choices: vec![vec![change]], obstacle: None };
    let plain = [FixedBuffers, FixedFiles, Iopoll, Sqpoll].map(|setting| (setting, "off"));
    let hugepages = ["1g", "2m", "thp"]
        .into_iter()
        .skip(usize::from(config.is_none_or(|config| config.memory.pages != Pages::Huge1G)));
    vec![
        Step {
            name: "plain READ",
            choices: vec![[(Backend, "uring"), (Setting::Pages, "4k")].into_iter().chain(plain).collect()],
            obstacle: None,
        },
        step("READ_FIXED", (FixedBuffers, "on")),
        step("registered files", (FixedFiles, "on")),
        Step {
            name: "hugepages",
            choices: hugepages.map(|size| vec![(Setting::Pages, size)]).collect(),
            obstacle: None,
        },
        Step { obstacle: on_files, ..step("IOPOLL", (Iopoll, "on")) },
        Step { obstacle: on_files, ..step("passthrough", (Backend, "passthru")) },
        Step { obstacle: on_files, ..step("SPDK", (Backend, "spdk")) },
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arms(variations: &[&str]) -> Result<Vec<(String, Vec<usize>)>, ToolError> {
        let arms = combinations(&variations.iter().map(|text| text.parse().unwrap()).collect::<Vec<_>>())?;
        Ok(arms.into_iter().map(|arm| (arm.name, arm.baselines)).collect())
    }

    #[test]
    fn each_arm_has_its_own_name_and_a_baseline_that_differs_in_one_setting() {
        let expected = [
            ("pages=4k verify=crc", vec![]),
            ("pages=4k verify=off", vec![0]),
            ("pages=4k verify=off#2", vec![0]),
            ("pages=thp verify=crc", vec![0]),
            ("pages=thp verify=off", vec![3]),
            ("pages=thp verify=off#2", vec![3]),
        ];
        assert_eq!(
            arms(&["pages=4k,thp", "verify=crc,off,off"]).unwrap(),
            expected.map(|(name, of)| (name.to_owned(), of))
        );
    }

    #[test]
    fn one_arm_or_a_setting_varied_twice_is_refused() {
        assert!(arms(&["pages=4k"]).unwrap_err().to_string().contains("A/A"));
        assert!(arms(&["pages=4k,2m", "pages=thp"]).unwrap_err().to_string().contains("twice"));
    }
}
