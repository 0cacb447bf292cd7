//! Reading a config file, and the checks that span several keys.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::{Config, DriveName, ShardConfig, Token};
use crate::limits::{MAX_DRIVES, MAX_WORKERS};
use crate::text::{Size, nearest, one_line};

const MAX_FILE: u64 = 1 << 20;
const TOP_LEVEL: [&str; 6] = ["backend", "token_file", "insecure", "verify", "idle", "io_timeout"];
const MIN_ARENA: u64 = 4 << 20;
const MAX_ARENA: u64 = 1 << 40;

/// Why a configuration cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The file cannot be read.
    #[error(
        "cannot read the config {path:?} ({cause}); check the path, or make one with `nvmerail init DIR`"
    )]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// One line is wrong.
    #[error("{}, line {line}: {problem}", one_line(&path.to_string_lossy()))]
    Line {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong, and the fix.
        problem: String,
    },
    /// A setting is out of range, or contradicts another.
    #[error("config: `{key}` {problem}")]
    Setting {
        /// The setting.
        key: &'static str,
        /// What is wrong, and the fix.
        problem: String,
    },
    /// The token file is unusable.
    #[error(
        "the token file {path:?} {problem}; it should hold one secret, such as the output of `openssl rand -hex 32`"
    )]
    Token {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        problem: String,
    },
}

impl ConfigError {
    pub(crate) fn setting(key: &'static str, problem: impl Into<String>) -> Self {
        Self::Setting { key, problem: problem.into() }
    }
}

impl Config {
    /// Reads and checks a config file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let read = || {
            let mut bytes = Vec::new();
            std::fs::File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_FILE {
                return Err(io::Error::other("it is too large to be one"));
            }
            decode(bytes).ok_or_else(|| io::Error::other("it is not text; save it as UTF-8"))
        };
        let text = read().map_err(|cause| ConfigError::Read { path: path.to_owned(), cause })?;
        Ok(Self { source: Some(path.to_owned()), ..Self::parse(&text, path)? })
    }

    /// Checks `text` as if it were the file at `path`. Relative paths start from that file.
    pub fn parse(text: &str, path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let text = text.trim_start_matches('\u{feff}');
        let mut config: Self = toml::from_str(text).map_err(|error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            let problem = explain(error.message(), text.lines().nth(line - 1).unwrap_or(""));
            ConfigError::Line { path: path.to_owned(), line, problem: one_line(&problem) }
        })?;
        config.anchor(path.parent().unwrap_or(Path::new("")));
        config.validate()?;
        Ok(config)
    }

    fn anchor(&mut self, directory: &Path) {
        let drives = self.shards.iter_mut().flat_map(|shard| &mut shard.drives);
        let drives = drives.filter_map(|drive| match drive {
            DriveName::Path(path) => Some(path),
            _ => None,
        });
        for path in drives.chain(&mut self.token_file).chain(&mut self.spdk.shim) {
            *path = directory.join(&path);
        }
    }

    /// Checks what the types cannot. [`load`](Self::load) and a starting node both call it.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let arena = self.memory.per_worker;
        if !(MIN_ARENA..=MAX_ARENA).contains(&arena) {
            let (least, most) = (Size(MIN_ARENA), Size(MAX_ARENA));
            let problem = format!("is {}; give {least} to {most}, such as \"128MiB\"", Size(arena));
            return Err(ConfigError::setting("memory.per_worker", problem));
        }
        if !(1..=3600).contains(&self.io_timeout.as_secs()) {
            return Err(ConfigError::setting("io_timeout", "is out of range; give \"1s\" to \"1h\""));
        }
        match self.shards.len() {
            0 => {
                return Err(ConfigError::setting(
                    "[[shard]]",
                    "is missing; add one with `listen` and `drives`",
                ));
            }
            1 => {}
            _ => {
                return Err(ConfigError::setting(
                    "[[shard]]",
                    "stands more than once; run one node per shard",
                ));
            }
        }
        self.shards.iter().try_for_each(ShardConfig::validate)?;

        let mut drives = HashSet::new();
        if let Some(twice) = self.shards.iter().flat_map(|s| &s.drives).find(|d| !drives.insert(*d)) {
            return Err(ConfigError::setting("drives", format!("has {twice} twice; remove one")));
        }
        let mut listeners = HashSet::new();
        for address in self.shards.iter().flat_map(|shard| &shard.listen) {
            if address.port() != 0 && !listeners.insert(address) {
                return Err(ConfigError::setting("listen", format!("has {address} twice; remove one")));
            }
            if !address.is_loopback() && self.token_file.is_none() && !self.insecure {
                let problem = format!(
                    "has {address}, which other machines can reach; set `token_file`, or \
                     `insecure = true` to let anyone read and write"
                );
                return Err(ConfigError::setting("listen", problem));
            }
        }
        Ok(())
    }

    /// The full path of the file that it was loaded from.
    pub(crate) fn file(&self) -> Option<String> {
        Some(self.source.as_ref()?.canonicalize().ok()?.to_string_lossy().into_owned())
    }

    /// Reads the token that `token_file` names.
    pub fn token(&self) -> Result<Option<Token>, ConfigError> {
        self.token_file.as_ref().map(Token::from_file).transpose()
    }
}

impl ShardConfig {
    fn validate(&self) -> Result<(), ConfigError> {
        if !(1..=MAX_DRIVES).contains(&self.drives.len()) {
            let problem = format!("has {} entries; list 1 to {MAX_DRIVES}", self.drives.len());
            return Err(ConfigError::setting("drives", problem));
        }
        let workers = self.worker_count();
        if self.workers.is_some_and(|asked| asked != workers) {
            return Err(ConfigError::setting("workers", "disagrees with `cpus`; keep one of them"));
        }
        if !(1..=MAX_WORKERS).contains(&workers) {
            let key = if self.cpus.is_some() { "cpus" } else { "workers" };
            let problem = format!("gives {workers} workers; give 1 to {MAX_WORKERS}");
            return Err(ConfigError::setting(key, problem));
        }
        if self.max_keys.is_some_and(|keys| !(1..=1 << 36).contains(&keys)) {
            return Err(ConfigError::setting("max_keys", "is out of range; give 1 to 2^36"));
        }
        Ok(())
    }
}

/// UTF-8, or the UTF-16 with a byte order mark that Windows tools write.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    let (units, odd) = bytes.as_chunks::<2>();
    odd.is_empty().then_some(())?;
    char::decode_utf16(units.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

/// Turns the parser's message into one that gives the fix.
fn explain(message: &str, line: &str) -> String {
    if message.starts_with("unknown field") {
        let mut quoted = message.split('`').skip(1).step_by(2);
        let key = quoted.next().unwrap_or_default();
        if TOP_LEVEL.contains(&key) {
            return format!("`{key}` is not a key of this table; move it above the first [table]");
        }
        let known: Vec<_> = quoted.collect();
        let nearest = nearest(key, known.iter().copied()).unwrap_or_default();
        let known = known.join(", ");
        return format!("unknown key `{key}`; did you mean `{nearest}`? This table takes {known}");
    }
    let line = line.trim();
    let hint = match line {
        "[shard]" => "; write [[shard]]",
        _ if message.contains("expected struct") => {
            "; this is a table, so write its name in [brackets] and its keys below"
        }
        _ if message.contains("expected a sequence") => "; put the value in [brackets]",
        _ if line.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) => "; use straight quotes",
        _ => "",
    };
    format!("{message}{hint} (in `{}`)", line.chars().take(100).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARD: &str = "[[shard]]\nlisten = [\"tcp://127.0.0.1:1\"]\ndrives = [\"a\"]\n";

    fn problem(text: &str) -> String {
        Config::parse(text, "node.toml").unwrap_err().to_string()
    }

    #[test]
    fn a_misspelt_key_gives_its_line_and_the_nearest_name() {
        let said = problem(&format!("{SHARD}wrokers = 2\n"));
        assert!(said.contains("line 4") && said.contains("did you mean `workers`"), "{said}");
    }

    #[test]
    fn each_mistake_names_its_setting_and_the_fix() {
        for (text, expected) in [
            (String::new(), "`[[shard]]` is missing"),
            (format!("backend = \"dpdk\"\n{SHARD}"), "line 1: \"dpdk\" is not a backend; use one of auto"),
            (format!("[memory]\nper_worker = 128\n{SHARD}"), "`memory.per_worker` is 128 B"),
            (format!("{SHARD}io_timeout = \"5s\""), "line 4: `io_timeout` is not a key of this table"),
            (format!("scrub = \"off\"\n{SHARD}"), "this is a table"),
            (format!("{SHARD}workers = 0"), "`workers` gives 0 workers"),
            (format!("{SHARD}workers = 2\ncpus = [1]"), "disagrees with `cpus`"),
            (SHARD.replace("127.0.0.1", "0.0.0.0"), "set `token_file`"),
            (SHARD.replace("\"a\"", "\"a\", \"./a\""), "twice"),
            (SHARD.replace("[\"a\"]", "\"a\""), "[brackets]"),
            (SHARD.replace("[[shard]]", "[shard]"), "write [[shard]]"),
        ] {
            let said = Config::parse(&text, "/etc/node.toml").unwrap_err().to_string();
            assert!(said.contains(expected), "{said}");
        }
    }

    #[test]
    fn files_mean_the_same_however_they_were_saved() {
        let plain = format!("[memory]\nper_worker = \"64MiB\"\n{SHARD}");
        let expected = Config::parse(&plain, "node.toml").unwrap();
        let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            utf16,
            windows.into_bytes(),
            plain.replace("64MiB", "64 mib").into_bytes(),
            plain.replace("64MiB", "64M").into_bytes(),
            plain.replace("\"64MiB\"", "67108864").into_bytes(),
        ] {
            assert_eq!(Config::parse(&decode(bytes).unwrap(), "node.toml").unwrap(), expected);
        }
    }
}
