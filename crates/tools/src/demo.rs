//! The main job from nothing: drives, a node, values that survive a restart, and a checked load.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::Serialize;

use crate::ToolError;
use crate::bench::{self, Mix, Plan, Remote, describe_nodes};
use nvmerail_client::{Client, Options};
use nvmerail_device::DriveName;
use nvmerail_node::config::{Config, ShardConfig};
use nvmerail_node::{self as node, Node, Scaffold};
use nvmerail_proto::config::{Address, Backend, Pages, Scheme};
use nvmerail_proto::limits::{CHUNK, PAGE};
use nvmerail_proto::text::Size;
use nvmerail_sys::host::{files, free_space};

const SIZES: [usize; 6] = [0, 1, PAGE, CHUNK, CHUNK + 1, 9 * CHUNK];
const DRIVE_SIZES: std::ops::Range<u64> = 20 << 20..256 << 20;
const ARENA: u64 = 64 << 20;

pub struct Demo {
    pub directory: PathBuf,
    /// Blank drives to use in place of temporary files.
    pub drives: Vec<DriveName>,
    pub listen: Address,
    pub backend: Backend,
    pub workers: usize,
    pub keys: Option<u64>,
    pub time: Duration,
    pub interrupted: Arc<AtomicBool>,
}

#[derive(Serialize)]
pub struct Report {
    backend: Backend,
    pages: Option<Pages>,
    transport: String,
    drives: Vec<String>,
    verified_sizes: [usize; 6],
    #[serde(flatten)]
    bench: bench::Report,
}

impl Demo {
    pub fn run(&self) -> Result<Report, ToolError> {
        let unusable = |cause| ToolError::Scratch(self.directory.clone(), cause);
        let scratch = tempfile::Builder::new()
            .prefix("nvmerail-demo-")
            .tempdir_in(&self.directory)
            .map_err(unusable)?;
        let config = self.prepare(scratch.path())?;

        tracing::info!("storing values, restarting the node and reading them back");
        let mut random = fastrand::Rng::new();
        let values = SIZES.map(|size| {
            (format!("demo/{size}"), std::iter::repeat_with(|| random.u8(..)).take(size).collect::<Vec<_>>())
        });
        let (node, mut client) = start(&config)?;
        values.iter().try_for_each(|(key, value)| client.put(key, value).map(drop))?;
        drop(client);
        node.stop()?;
        let (node, mut client) = start(&config)?;
        for (key, value) in &values {
            if client.get(key)?.is_none_or(|read| read.bytes != *value) {
                return Err(ToolError::Wrong(format!("key \"{key}\" did not come back as it was stored")));
            }
            client.delete(key)?;
        }

        let smallest = node.status().drives().map(|drive| drive.free_bytes).min().unwrap_or(0);
        let depths = if smallest > 64 << 20 { vec![1, 16] } else { vec![1, 2] };
        let interrupted = Arc::clone(&self.interrupted);
        let plan = Plan {
            mixes: vec![Mix::Get, Mix::Put],
            sizes: vec![CHUNK],
            depths,
            rate: None,
            keys: self.keys,
            time: self.time,
            interrupted,
        };
        drop(client);
        let mut remote = Remote::connect(&node.addresses()[0].to_string(), &options(&config)?, &[], 1)?;
        let (bench, outcome) = bench::run(&mut remote, &plan)?;
        outcome?;
        node.stop()?;
        let pages = bench.setup.node.workers().next().map(|worker| worker.pages);
        Ok(Report {
            backend: bench.setup.node.backend,
            pages,
            transport: self.listen.scheme().to_string(),
            drives: config.shards[0].drives.iter().map(ToString::to_string).collect(),
            verified_sizes: SIZES,
            bench,
        })
    }

    fn prepare(&self, scratch: &Path) -> Result<Config, ToolError> {
        let unusable = |cause| ToolError::Scratch(self.directory.clone(), cause);
        let mut config = Config::default();
        (config.backend, config.memory.per_worker) = (self.backend, ARENA);
        let token = scratch.join("token");
        files::create_secret(&token).map_err(unusable)?;
        config.token_file = Some(token);
        let mut shard = ShardConfig::default();
        (shard.listen, shard.drives) = (vec![self.listen.clone()], self.drives.clone());
        shard.workers = Some(self.workers);
        config.shards.push(shard);
        if !self.drives.is_empty() {
            tracing::info!("formatting the drives, if they are blank");
            node::format(&config, &[])?;
            return Ok(config);
        }
        let size = (free_space(scratch).map_err(unusable)? / 3).min(DRIVE_SIZES.end) >> 20 << 20;
        if size < DRIVE_SIZES.start {
            return Err(unusable(io::Error::other(format!("it needs {} free", Size(3 * DRIVE_SIZES.start)))));
        }
        tracing::info!("making 2 temporary drives of {}", Size(size));
        config.shards[0].drives = Scaffold::new().drive_size(size).create(scratch)?.shards.remove(0).drives;
        Ok(config)
    }
}

fn options(config: &Config) -> Result<Options, node::NodeError> {
    Ok(Options::new().token(config.token()?))
}

fn start(config: &Config) -> Result<(Node, Client), ToolError> {
    let node = Node::start(config)?;
    let client = Client::connect_with(&node.addresses()[0].to_string(), options(config)?)?;
    Ok((node, client))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_rdma = self.transport == Scheme::Rdma.to_string();
        let how = if is_rdma {
            "RDMA WRITE for GET, RDMA READ for PUT"
        } else {
            "with an RDMA NIC, give --listen rdma://ADDRESS"
        };
        writeln!(f, "transport  {} ({how})", self.transport)?;
        writeln!(f, "drives     {}", self.drives.join(", "))?;
        describe_nodes(&[&self.bench.setup.node], f)?;
        self.bench.write_table(f)?;
        writeln!(
            f,
            "\nverified: 6 values of 0 B to 9 MiB came back whole after a restart, and every read passed its CRC"
        )
    }
}
