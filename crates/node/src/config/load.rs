//! Reading a config file, and the checks that span several keys.

use std::collections::HashSet;
use std::path::Path;

use super::{Config, ShardConfig};
use nvmerail_device::DriveName;
use nvmerail_proto::config::ConfigError;
use nvmerail_proto::config::file::{from_toml, read_text};
use nvmerail_proto::limits::{MAX_DRIVES, MAX_NODE_SHARDS, MAX_WORKERS};
use nvmerail_proto::text::Size;

const TOP_LEVEL: [&str; 11] = [
    "backend",
    "token_file",
    "read_only_token_file",
    "insecure",
    "when_full",
    "verify",
    "idle",
    "io_timeout",
    "upload_timeout",
    "slow_request",
    "metrics",
];
const MIN_PER_DRIVE: u64 = 1 << 20;
const MIN_ARENA: u64 = 4 << 20;
const MAX_ARENA: u64 = 1 << 40;

impl Config {
    /// Reads and checks a config file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let text = read_text(path).map_err(|cause| ConfigError::Read { path: path.to_owned(), cause })?;
        Ok(Self { source: Some(path.to_owned()), ..Self::parse(&text, path)? })
    }

    /// Checks `text` as if it were the file at `path`. Relative paths start from that file.
    pub fn parse(text: &str, path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let mut config: Self = from_toml(text, path, &TOP_LEVEL)?;
        config.resolve_paths(path.parent().unwrap_or(Path::new("")));
        config.validate()?;
        Ok(config)
    }

    fn resolve_paths(&mut self, directory: &Path) {
        let drives = self.shards.iter_mut().flat_map(|shard| &mut shard.drives);
        let drives = drives.filter_map(|drive| match drive {
            DriveName::Path(path) => Some(path),
            _ => None,
        });
        let files = [
            &mut self.token_file,
            &mut self.read_only_token_file,
            &mut self.redis.password_file,
            &mut self.redis.read_only_password_file,
            &mut self.spdk.shim,
        ];
        for path in drives.chain(files.into_iter().chain(self.cluster.files()).flatten()) {
            *path = directory.join(&path);
        }
    }

    /// Checks what the types cannot. [`load`](Self::load) and a starting node both call it.
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let arena = self.memory.per_worker;
        if !(MIN_ARENA..=MAX_ARENA).contains(&arena) {
            let (least, most) = (Size(MIN_ARENA), Size(MAX_ARENA));
            let problem = format!("is {}; give {least} to {most}, such as \"128MiB\"", Size(arena));
            return Err(ConfigError::setting("memory.per_worker", problem));
        }
        if !(MIN_PER_DRIVE..=MAX_ARENA).contains(&self.memory.per_drive) {
            let (own, least, most) = (Size(self.memory.per_drive), Size(MIN_PER_DRIVE), Size(MAX_ARENA));
            let problem = format!("is {own}; give {least} to {most}, such as \"8MiB\"");
            return Err(ConfigError::setting("memory.per_drive", problem));
        }
        if !self.io_timeout.is_zero() && !(1..=3600).contains(&self.io_timeout.as_secs()) {
            return Err(ConfigError::setting(
                "io_timeout",
                "is out of range; give \"1s\" to \"1h\", or \"auto\"",
            ));
        }
        if !(3..=86_400).contains(&self.upload_timeout.as_secs()) {
            return Err(ConfigError::setting("upload_timeout", "is out of range; give \"3s\" to \"24h\""));
        }
        if self.slow_request.as_secs() > 3600 {
            return Err(ConfigError::setting("slow_request", "is out of range; give at most \"1h\""));
        }
        self.validate_secret_files()?;
        if self.shards.is_empty() {
            return Err(ConfigError::setting("[[shard]]", "is missing; add one with `listen` and `drives`"));
        }
        if self.shards.len() > MAX_NODE_SHARDS {
            let problem =
                format!("stands {} times; give a node at most {MAX_NODE_SHARDS}", self.shards.len());
            return Err(ConfigError::setting("[[shard]]", problem));
        }
        self.cluster.validate()?;
        self.moves.validate()?;
        self.shards.iter().try_for_each(ShardConfig::validate)?;

        let mut drives = HashSet::new();
        if let Some(twice) = self.drives().find(|drive| !drives.insert(*drive)) {
            return Err(ConfigError::setting("drives", format!("has {twice} twice; remove one")));
        }
        let mut listeners = HashSet::new();
        for address in self.shards.iter().flat_map(|shard| &shard.listen) {
            if address.port() != 0 && !listeners.insert(address) {
                return Err(ConfigError::setting("listen", format!("has {address} twice; remove one")));
            }
            let (key, secret) = match address.is_native() {
                true => ("token_file", &self.token_file),
                false => ("redis.password_file", &self.redis.password_file),
            };
            if !address.is_loopback() && secret.is_none() && !self.insecure {
                let problem = format!(
                    "has {address}, which other machines can reach; set `{key}`, or \
                     `insecure = true` to let anyone read and write"
                );
                return Err(ConfigError::setting("listen", problem));
            }
        }
        Ok(())
    }

    /// The drives of all shards.
    pub fn drives(&self) -> impl Iterator<Item = &DriveName> {
        self.shards.iter().flat_map(|shard| &shard.drives)
    }

    /// The full path of the file that it was loaded from.
    #[doc(hidden)]
    pub fn file(&self) -> Option<String> {
        Some(self.source.as_ref()?.canonicalize().ok()?.to_string_lossy().into_owned())
    }
}

impl ShardConfig {
    fn validate(&self) -> Result<(), ConfigError> {
        if !(1..=MAX_DRIVES).contains(&self.drives.len()) {
            let problem = format!("has {} entries; list 1 to {MAX_DRIVES}", self.drives.len());
            return Err(ConfigError::setting("drives", problem));
        }
        self.check_advertised()?;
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

#[cfg(test)]
mod tests {
    use super::*;
    use nvmerail_proto::config::file::decode;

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
            (format!("[memory]\nper_drive = 8\n{SHARD}"), "`memory.per_drive` is 8 B"),
            (format!("[memory]\nper_worker = 128\n{SHARD}"), "`memory.per_worker` is 128 B"),
            (format!("{SHARD}io_timeout = \"5s\""), "line 4: `io_timeout` is not a key of this table"),
            (format!("upload_timeout = '1s'\n{SHARD}"), "`upload_timeout` is out of range"),
            (format!("scrub = \"off\"\n{SHARD}"), "this is a table"),
            (format!("{SHARD}workers = 0"), "`workers` gives 0 workers"),
            (format!("{SHARD}workers = 2\ncpus = [1]"), "disagrees with `cpus`"),
            (SHARD.replace("127.0.0.1", "0.0.0.0"), "set `token_file`"),
            (
                format!("token_file = \"t\"\n{}", SHARD.replace("tcp://127.0.0.1", "redis://0.0.0.0")),
                "set `redis.password_file`",
            ),
            (format!("metrics = 7409\n{SHARD}"), "such as \"127.0.0.1:7409\""),
            (format!("deallocate = false\n{SHARD}"), "write deallocate.rate = \"off\""),
            (format!("scrub.rate = 'fast'\n{SHARD}"), "It also takes \"auto\" or \"off\""),
            (format!("scrub.rate = 50\n{SHARD}"), "\"50 MB/s\" for bytes, or \"50 Mbit/s\" for bits"),
            (format!("idle =\u{a0}'spin'\n{SHARD}"), "no-break space"),
            (format!("scrub.interval = 24\n{SHARD}"), "\"24h\" or \"24s\""),
            (format!("memory.per_worker = '1Gb'\n{SHARD}"), "can mean bytes or bits"),
            (
                format!("deallocate.rate = '1 gb/s'\n{SHARD}"),
                "\"1 GB/s\" for bytes, or \"1 Gbit/s\" for bits",
            ),
            (format!("when_full = \"lru\"\n{SHARD}"), "use one of refuse, evict"),
            (SHARD.replace("\"a\"", "\"a\", \"./a\""), "twice"),
            (SHARD.replace("[\"a\"]", "\"a\""), "[brackets]"),
            (SHARD.replace("[[shard]]", "[shard]"), "write [[shard]]"),
        ] {
            let said = Config::parse(&text, "/etc/node.toml").unwrap_err().to_string();
            assert!(said.contains(expected), "{said}");
        }
    }

    #[test]
    fn numbers_and_words_mean_the_same_however_they_are_written() {
        let parse = |top, shard| Config::parse(&format!("{top}\n{SHARD}{shard}"), "node.toml").unwrap();
        assert_eq!(
            parse("insecure = 'Yes'\nio_timeout = 1.5\nidle = 'SPIN'", "workers = '2'\nmax_keys = '2.5M'"),
            parse("insecure = true\nio_timeout = '1500ms'\nidle = 'spin'", "workers = 2\nmax_keys = 2500000")
        );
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

    #[test]
    fn an_error_repeats_no_secret_that_was_put_in_the_config() {
        for text in [
            "token = s3cret",
            "token = 's3cret'",
            "Token: s3cret",
            "redis = 's3cret'",
            "[redis]\npassword = s3cret",
            "[[shard]]\nlisten = ['redis://:s3cret@127.0.0.1:7401']",
        ] {
            let said = Config::parse(text, "node.toml").unwrap_err().to_string();
            assert!(!said.contains("s3cret") && said.contains("_file"), "{said}");
        }
    }

    #[test]
    fn an_error_repeats_nothing_of_a_token_file_that_was_given_as_the_config() {
        for text in ["s3cret0123456789\n", "s3cret+/==", "s3cret="] {
            let said = Config::parse(text, "token").unwrap_err().to_string();
            assert!(!said.contains("s3cret") && said.contains("the right file"), "{said}");
        }
    }
}
