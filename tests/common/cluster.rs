//! Several `serve` processes on temporary files, with a real etcd.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use nvmerail::client::{Client, Options};
use nvmerail::config::{ClusterMap, Config};
use serde_json::Value;
use tempfile::TempDir;

use crate::etcd::{Etcd, own_subnet};
use crate::fixture::connect;
use crate::program::{Ended, Server, nvmerail, run, wait_for};
use crate::raw::TOKEN;

pub const NAMES: [&str; 4] = ["ash", "birch", "cedar", "douglas"];

/// Each node has a folder of its name.
pub struct Cluster {
    pub folder: TempDir,
    /// By node and shard. One with several addresses has spaces between them.
    pub urls: Vec<Vec<String>>,
    pub servers: Vec<Option<Server>>,
    pub etcd: Etcd,
}

impl Cluster {
    /// Formats it, with two workers and two drives in each shard. No node runs yet.
    pub fn new(urls: Vec<Vec<String>>) -> Self {
        let servers = urls.iter().map(|_| None).collect();
        let cluster = Self { folder: tempfile::tempdir().unwrap(), urls, servers, etcd: Etcd::start() };
        fs::write(cluster.folder.path().join("token"), TOKEN).unwrap();
        for (node, urls) in cluster.urls.iter().enumerate() {
            let (folder, name) = (cluster.folder_of(node), NAMES[node]);
            fs::create_dir(&folder).unwrap();
            let mut text = format!(
                "token_file = \"../token\"\nmemory.per_worker = \"8MiB\"\nscrub.rate = \"off\"\n\
                 cluster = {{ etcd = [{:?}], node = \"{name}\" }}\n",
                cluster.etcd.url
            );
            for (shard, url) in urls.iter().enumerate() {
                let drives = [0, 1].map(|drive| format!("drive-{shard}{drive}.img"));
                drives
                    .iter()
                    .for_each(|drive| File::create(folder.join(drive)).unwrap().set_len(12 << 20).unwrap());
                let listen: Vec<_> = url.split(' ').collect();
                text += &format!(
                    "[[shard]]\nlisten = {listen:?}\nworkers = 2\ndrives = {drives:?}\nmax_keys = 1000\n"
                );
            }
            fs::write(folder.join("node.toml"), text).unwrap();
            let config = cluster.config(node);
            nvmerail::node::format(&config, &Vec::from_iter(config.drives().cloned())).unwrap();
        }
        cluster.operate(&["init"]).succeeded();
        cluster
    }

    /// Each shard has a `tcp://` address, and with `has_redis` a `redis://` one.
    pub fn on_loopback(nodes: usize, shards: usize, has_redis: bool) -> Self {
        let net = own_subnet();
        let url = |node: usize, shard: usize| {
            let redis = format!(" redis://{net}.{}:{}", node + 1, 17_500 + shard);
            format!("tcp://{net}.{}:{}{}", node + 1, 17_400 + shard, if has_redis { &redis } else { "" })
        };
        Self::new((0..nodes).map(|node| (0..shards).map(|shard| url(node, shard)).collect()).collect())
    }

    pub fn folder_of(&self, node: usize) -> PathBuf {
        self.folder.path().join(NAMES[node])
    }

    pub fn config(&self, node: usize) -> Config {
        Config::load(self.folder_of(node).join("node.toml")).unwrap()
    }

    pub fn edit_config(&self, node: usize, edit: impl FnOnce(String) -> String) {
        let path = self.folder_of(node).join("node.toml");
        fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
    }

    /// Puts these lines at the top of every node's config.
    pub fn with(self, lines: &str) -> Self {
        (0..self.urls.len()).for_each(|node| self.edit_config(node, |text| format!("{lines}\n{text}")));
        self
    }

    /// As etcd has it.
    pub fn map(&self) -> ClusterMap {
        let mut etcd = nvmerail_node::cluster::Etcd::new(&self.config(0).cluster).unwrap();
        ClusterMap::clone(&etcd.read().unwrap().0.assignment(0).map)
    }

    pub fn operation(&self, arguments: &[&str]) -> Command {
        let mut command = nvmerail(self.folder.path(), &["cluster"]);
        command.args(arguments).args(["--etcd", &self.etcd.url, "--token-file", "token"]);
        command
    }

    /// Runs one of the `cluster` commands.
    pub fn operate(&self, arguments: &[&str]) -> Ended {
        run(&mut self.operation(arguments))
    }

    pub fn start(&mut self, node: usize) {
        self.servers[node] = Some(Server::start(&self.folder_of(node)));
    }

    /// Starts all nodes, and deals out the slots.
    pub fn started(mut self) -> Self {
        (0..self.urls.len()).for_each(|node| self.start(node));
        self.operate(&["rebalance"]).succeeded();
        self
    }

    /// Starts all nodes, and gives each slot this many copies.
    pub fn replicated(self, copies: usize) -> Self {
        let cluster = self.started();
        cluster.operate(&["replicas", &copies.to_string()]).succeeded();
        cluster
    }

    pub fn status(&self) -> Value {
        self.operate(&["status", "--json"]).succeeded().json()
    }

    /// Until every slot has its copies, and its planned primary.
    pub fn settle(&self) {
        let mut etcd = nvmerail_node::cluster::Etcd::new(&self.config(0).cluster).unwrap();
        wait_for("every copy", || {
            etcd.read().ok().filter(|(map, _)| map.unsettled().is_empty() && map.short().is_empty())
        });
    }

    pub fn server(&self, node: usize) -> &Server {
        self.servers[node].as_ref().unwrap()
    }

    pub fn kill(&mut self, node: usize) {
        self.servers[node] = None;
    }

    /// The first address of the first shard of the first node.
    pub fn url(&self) -> &str {
        self.urls[0][0].split(' ').next().unwrap()
    }

    /// It is given that address, and no other.
    pub fn client(&self, options: Options) -> Client {
        connect(self.url(), &self.config(0), options)
    }

    /// Runs a command that talks to that same address.
    pub fn command(&self, arguments: &[&str]) -> Ended {
        run(nvmerail(self.folder.path(), arguments).args(["--token-file", "token", "-s", self.url()]))
    }

    /// Keys with `prefix` that lie on a node.
    pub fn keys_on(&self, node: usize, prefix: &str, count: usize) -> Vec<String> {
        let (map, names) = (self.map(), (0..).map(|number| format!("{prefix}{number}")));
        names.filter(|key| map.shards()[map.shard_of(key)].node == NAMES[node]).take(count).collect()
    }
}
