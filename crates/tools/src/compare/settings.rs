//! The settings that an arm changes in the config.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use nvmerail_node::config::Config;
use nvmerail_proto::config::{BadValue, ConfigError, Switch, parse_flag};
use nvmerail_proto::limits::MAX_WORKERS;
use nvmerail_proto::text::{ParseError, nearest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Setting {
    Backend,
    Pages,
    FixedBuffers,
    FixedFiles,
    Iopoll,
    Sqpoll,
    Verify,
    Workers,
}

impl Setting {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().to_owned()
    }

    /// In the config.
    pub fn key(self) -> &'static str {
        match self {
            Self::Backend => "backend",
            Self::Pages => "memory.pages",
            Self::FixedBuffers => "uring.fixed_buffers",
            Self::FixedFiles => "uring.fixed_files",
            Self::Iopoll => "uring.iopoll",
            Self::Sqpoll => "uring.sqpoll",
            Self::Verify => "verify",
            Self::Workers => "workers",
        }
    }

    pub fn needs_a_ring(self) -> bool {
        matches!(self, Self::FixedBuffers | Self::FixedFiles | Self::Iopoll | Self::Sqpoll)
    }

    /// Returns the value in its usual spelling.
    fn set(self, value: &str, config: &mut Config) -> Result<String, ParseError> {
        fn put<T: FromStr<Err = BadValue> + Display>(
            field: &mut T,
            value: &str,
        ) -> Result<String, ParseError> {
            *field = value.parse()?;
            Ok(field.to_string())
        }
        match self {
            Self::Backend => put(&mut config.backend, value),
            Self::Pages => put(&mut config.memory.pages, value),
            Self::FixedBuffers => put(&mut config.uring.fixed_buffers, value),
            Self::FixedFiles => put(&mut config.uring.fixed_files, value),
            Self::Iopoll => put(&mut config.uring.iopoll, value),
            Self::Verify => put(&mut config.verify, value),
            Self::Sqpoll => {
                config.uring.sqpoll = parse_flag(value)?;
                Ok(if config.uring.sqpoll { Switch::On } else { Switch::Off }.to_string())
            }
            Self::Workers => {
                let workers = value.parse().ok().filter(|workers| (1..=MAX_WORKERS).contains(workers));
                let workers = workers.ok_or_else(|| {
                    BadValue::new(value, "a number of workers", format!("give 1 to {MAX_WORKERS}"))
                })?;
                for shard in &mut config.shards {
                    if shard.cpus.as_ref().is_some_and(|cpus| cpus.len() < workers) {
                        return Err(ParseError::Unsuitable(format!(
                            "{workers} is more than `cpus` names; add some there, or remove that key"
                        )));
                    }
                    shard.cpus.iter_mut().for_each(|cpus| cpus.truncate(workers));
                    shard.workers = Some(workers);
                }
                Ok(workers.to_string())
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings(pub BTreeMap<Setting, String>);

impl Settings {
    pub fn with(&self, changes: &[(Setting, &str)]) -> Self {
        let changes = changes.iter().map(|&(setting, value)| (setting, value.to_owned()));
        Self(self.0.clone().into_iter().chain(changes).collect())
    }

    pub fn applied_to(&self, config: &Config) -> Result<Config, ConfigError> {
        let mut config = config.clone();
        for (setting, value) in &self.0 {
            let refused = |problem| ConfigError::setting("--vary", format!("{}: {problem}", setting.name()));
            setting.set(value, &mut config).map_err(refused)?;
        }
        Ok(config)
    }
}

/// One `--vary SETTING=A,B,...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variation {
    pub setting: Setting,
    pub values: Vec<String>,
}

impl FromStr for Variation {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let malformed = || ParseError::Unsuitable("write SETTING=A,B, such as pages=4k,thp".to_owned());
        let (name, values) = text.split_once('=').ok_or_else(malformed)?;
        let name = name.trim().to_ascii_lowercase().replace('-', "_");
        // As the config spells it, too.
        let name = name.trim_start_matches("uring.").trim_start_matches("memory.");
        let setting = <Setting as ValueEnum>::from_str(name, false).map_err(|_| {
            let known: Vec<_> = Setting::value_variants().iter().map(|setting| setting.name()).collect();
            let nearest = nearest(name, known.iter().map(String::as_str)).unwrap_or_default();
            let is_near = 2 * strsim::damerau_levenshtein(name, nearest) <= nearest.len();
            let hint = if is_near { format!("; did you mean {nearest}?") } else { ".".to_owned() };
            ParseError::Unsuitable(format!("{name:?} cannot be varied{hint} These can: {}", known.join(", ")))
        })?;
        let values = values.split(',').map(|value| setting.set(value.trim(), &mut Config::default()));
        Ok(Self { setting, values: values.collect::<Result<_, _>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variation_is_read_however_it_is_spelt_and_a_wrong_one_names_the_fix() {
        let found: Variation = "uring.Fixed-Buffers = false, ON".parse().unwrap();
        assert_eq!(
            found,
            Variation { setting: Setting::FixedBuffers, values: vec!["off".into(), "on".into()] }
        );
        for (text, fix) in [
            ("pages", "SETTING=A,B"),
            ("page=4k,2m", "did you mean pages"),
            ("foo=a,b", "varied. These can: backend"),
            ("pages=4k,", "use one of auto"),
            ("sqpoll=auto,on", "on, off"),
            ("workers=0,1", "1 to 256"),
        ] {
            assert!(text.parse::<Variation>().unwrap_err().to_string().contains(fix), "{text}");
        }
    }

    #[test]
    fn workers_take_the_first_of_the_configured_cpus() {
        let config = Config::parse("[[shard]]\ndrives = ['d']\ncpus = [5, 3, 4]", "n.toml").unwrap();
        let with = |workers| Settings::default().with(&[(Setting::Workers, workers)]).applied_to(&config);
        assert_eq!(with("2").unwrap().shards[0].cpus, Some(vec![5, 3]));
        assert!(with("4").unwrap_err().to_string().contains("more than `cpus` names"));
    }
}
