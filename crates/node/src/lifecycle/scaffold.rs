//! Laying out a new node in a folder: a config, drive files and, where they are needed, secrets.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use super::error::Cause;
use super::{Formatted, NodeError, format};
use crate::config::Config;
use nvmerail_device::PageCount;
use nvmerail_proto::config::{Address, ConfigError, Scheme, WhenFull};
use nvmerail_proto::limits::{CHUNK, MAX_DRIVES, MAX_NODE_SHARDS, narrow};
use nvmerail_store::Layout;
use nvmerail_sys::host::{files, free_space};

const CONFIG: &str = "node.toml";
pub const TOKEN: &str = "token";
const PASSWORD: &str = "redis-password";

/// A new node whose drives are files. This is what `nvmerail init` runs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Scaffold {
    shards: usize,
    drives: usize,
    drive_size: u64,
    workers: usize,
    listen: Vec<Address>,
    max_keys: Option<u64>,
    when_full: WhenFull,
    /// The text of its `[cluster]` table.
    cluster: String,
}

impl Default for Scaffold {
    fn default() -> Self {
        let listen = vec![Address::new(Scheme::Tcp, ([127, 0, 0, 1], 7400).into())];
        Self {
            shards: 1,
            drives: 2,
            drive_size: 1 << 30,
            workers: 1,
            listen,
            max_keys: None,
            when_full: WhenFull::Refuse,
            cluster: String::new(),
        }
    }
}

impl Scaffold {
    /// One shard with two drives of 1 GiB and one worker, on `tcp://127.0.0.1:7400`.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of shards. Each listens on the ports after those of the one before.
    pub fn shards(self, shards: usize) -> Self {
        Self { shards, ..self }
    }

    /// The number of drive files in each shard.
    pub fn drives(self, drives: usize) -> Self {
        Self { drives, ..self }
    }

    /// The size of each, in bytes.
    pub fn drive_size(self, drive_size: u64) -> Self {
        Self { drive_size, ..self }
    }

    /// The number of workers in each shard.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Where the node listens. An address beyond loopback gets the node a token, or a Redis password.
    pub fn listen(self, addresses: impl IntoIterator<Item = Address>) -> Self {
        Self { listen: addresses.into_iter().collect(), ..self }
    }

    /// The keys to reserve index space for on each drive.
    pub fn max_keys(self, max_keys: u64) -> Self {
        Self { max_keys: Some(max_keys), ..self }
    }

    /// Whether it is a store or a cache.
    pub fn when_full(self, when_full: WhenFull) -> Self {
        Self { when_full, ..self }
    }

    /// Has the node join the cluster in this etcd when it starts, under the name `node`.
    pub fn cluster(self, etcd: &[String], name: Option<&str>, node: &str) -> Self {
        let name = name.map_or(String::new(), |name| format!("name = {}\n", json!(name)));
        Self {
            cluster: format!("\n[cluster]\netcd = {}\n{name}node = {}\n", json!(etcd), json!(node)),
            ..self
        }
    }

    /// Writes `node.toml` and formats the drives. It overwrites nothing, and leaves nothing if it fails.
    pub fn create(&self, directory: impl AsRef<Path>) -> Result<Config, NodeError> {
        self.create_and_report(directory.as_ref(), &AtomicBool::new(false)).map(|(config, _)| config)
    }

    #[doc(hidden)]
    pub fn config_path(directory: &Path) -> PathBuf {
        directory.join(CONFIG)
    }

    #[doc(hidden)]
    pub fn create_and_report(
        &self,
        directory: &Path,
        interrupted: &AtomicBool,
    ) -> Result<(Config, Vec<Formatted>), NodeError> {
        if !(1..=MAX_DRIVES).contains(&self.drives) {
            let problem = format!("would have {} entries; ask for 1 to {MAX_DRIVES}", self.drives);
            return Err(ConfigError::setting("drives", problem).into());
        }
        if !(1..=MAX_NODE_SHARDS).contains(&self.shards) {
            let problem = format!("is {}; ask for 1 to {MAX_NODE_SHARDS}", self.shards);
            return Err(ConfigError::setting("shards", problem).into());
        }
        if let Err(error) =
            Layout::plan(PageCount::within(self.drive_size), self.max_keys.map(|keys| keys.min(1 << 36)))
        {
            return Err(ConfigError::setting("size", format!("is wrong: each drive {error}")).into());
        }
        let text = self.config_text()?;
        let config = Config::parse(&text, Self::config_path(directory))?;
        let mut made = Vec::new();
        let outcome = self.write_files(directory, &text, &config, interrupted, &mut made);
        if outcome.is_err() {
            made.iter().for_each(|path| drop(fs::remove_file(path)));
        }
        Ok((config, outcome?))
    }

    fn drive_files(&self, shard: usize) -> impl Iterator<Item = String> {
        (shard * self.drives..(shard + 1) * self.drives).map(|index| format!("drive-{index}.img"))
    }

    fn config_text(&self) -> Result<String, ConfigError> {
        let (native, redis): (Vec<_>, Vec<_>) = self.listen.iter().partition(|address| address.is_native());
        let unless_needed = |addresses: &[&Address]| {
            if addresses.iter().all(|address| address.is_loopback()) { "# " } else { "" }
        };
        let (token, when_full) = (unless_needed(&native), self.when_full);
        let redis = match redis.is_empty() {
            true => String::new(),
            false => format!("\n[redis]\n{}password_file = \"{PASSWORD}\"\n", unless_needed(&redis)),
        };
        let shards = (0..self.shards).map(|shard| self.shard_text(shard)).collect::<Result<String, _>>()?;
        Ok(format!(
            "# An nvmerail node. Relative paths start from this file.\n\
             backend = \"auto\"\n\
             {token}token_file = \"{TOKEN}\"\n\
             when_full = \"{when_full}\"\n\
             \n\
             [memory]\n\
             pages = \"auto\"\n\
             per_worker = \"128MiB\"\n\
             {redis}{}{shards}",
            self.cluster
        ))
    }

    /// 1, unless the shards' ports would then run into those of another address.
    fn port_stride(&self) -> usize {
        let collides = |stride: usize| {
            let later = |address: &Address, shard| usize::from(address.port()) + shard * stride;
            self.listen.iter().any(|own| {
                self.listen
                    .iter()
                    .any(|other| (1..self.shards).any(|shard| later(own, shard) == later(other, 0)))
            })
        };
        (1..).find(|&stride| !collides(stride)).expect("a stride past all ports collides with none")
    }

    fn shard_text(&self, shard: usize) -> Result<String, ConfigError> {
        let list = |items: Vec<String>| format!("[\"{}\"]", items.join("\", \"")).replace("[\"\"]", "[]");
        let own = |first: &Address| match first.port().checked_add(narrow(shard * self.port_stride())) {
            _ if first.port() == 0 => Ok(first.to_string()),
            Some(port) => Ok(first.with_port(port).to_string()),
            None => Err(ConfigError::setting("listen", "leaves no port for each shard; give a lower one")),
        };
        Ok(format!(
            "\n[[shard]]\nlisten = {}\nworkers = {}\ndrives = {}\n{}",
            list(self.listen.iter().map(own).collect::<Result<_, _>>()?),
            self.workers,
            list(self.drive_files(shard).collect()),
            self.max_keys.map_or(String::new(), |keys| format!("max_keys = {keys}\n")),
        ))
    }

    fn write_files(
        &self,
        directory: &Path,
        text: &str,
        config: &Config,
        interrupted: &AtomicBool,
        made: &mut Vec<PathBuf>,
    ) -> Result<Vec<Formatted>, NodeError> {
        let failed = |path: &Path, cause| Cause::Write { path: path.to_owned(), cause };
        fs::create_dir_all(directory).map_err(|cause| failed(directory, cause))?;
        let drives: Vec<_> = (0..self.shards)
            .flat_map(|shard| self.drive_files(shard))
            .map(|name| directory.join(name))
            .collect();
        let config_path = Self::config_path(directory);
        let secrets = || config.token_file.iter().chain(&config.redis.password_file);
        let mut new_files = [&config_path].into_iter().chain(&drives).chain(secrets());
        if let Some(taken) = new_files.find(|path| path.symlink_metadata().is_ok()) {
            return Err(Cause::Exists(taken.clone()).into());
        }
        let needed = self.drive_size.saturating_mul(drives.len() as u64);
        let free = free_space(directory).map_err(|cause| failed(directory, cause))?;
        if needed > free {
            return Err(Cause::NoSpace { directory: directory.to_owned(), needed, free }.into());
        }

        let mut create = |path: &Path, make: &dyn Fn(&Path) -> io::Result<()>| {
            make(path).map_err(|cause| match interrupted.load(Ordering::Relaxed) {
                true => Cause::Interrupted.into(),
                false => NodeError::writing(path, cause),
            })?;
            made.push(path.to_owned());
            Ok::<_, NodeError>(())
        };
        for drive in &drives {
            create(drive, &|path| {
                files::create_with(path, 0o600, |file| write_zeros(file, self.drive_size, interrupted))
            })?;
        }
        secrets().try_for_each(|path| create(path, &files::create_secret))?;
        let formatted = format(config, &Vec::from_iter(config.drives().cloned()))?;
        create(&config_path, &|path| files::create_text(path, text))?;
        Ok(formatted)
    }
}

/// Really writes them: unwritten extents are slow to fill and unrealistically fast to read.
fn write_zeros(file: &mut File, size: u64, interrupted: &AtomicBool) -> io::Result<()> {
    // One allocation up front keeps the file in few extents, where the file system can.
    let _ = rustix::fs::fallocate(&*file, rustix::fs::FallocateFlags::empty(), 0, size);
    let zeros = vec![0; CHUNK];
    (0..size).step_by(CHUNK).try_for_each(|offset| match interrupted.load(Ordering::Relaxed) {
        true => Err(io::ErrorKind::Interrupted.into()),
        false => file.write_all(&zeros[..narrow((size - offset).min(CHUNK as u64))]),
    })?;
    file.sync_all()?;
    // Direct I/O would have to evict these pages one range at a time.
    Ok(rustix::fs::fadvise(&*file, 0, None, rustix::fs::Advice::DontNeed)?)
}
