//! Several `serve` processes on temporary files, under a map that `nvmerail map` wrote.

use std::fs::{self, File};
use std::path::PathBuf;

use nvmerail::client::{Client, Options};
use nvmerail::config::{ClusterMap, Config};
use tempfile::TempDir;

use crate::fixture::connect;
use crate::program::{Ended, Server, nvmerail, run};
use crate::raw::TOKEN;

const NAMES: [&str; 4] = ["ash", "birch", "cedar", "douglas"];

/// Each node has a folder of its name, with its own copy of the map.
pub struct Cluster {
    pub folder: TempDir,
    /// By node and shard. One with several addresses has spaces between them.
    pub urls: Vec<Vec<String>>,
    pub servers: Vec<Option<Server>>,
}

impl Cluster {
    /// Formats it, with two workers and two drives in each shard. No node runs yet.
    pub fn new(urls: Vec<Vec<String>>) -> Self {
        let servers = urls.iter().map(|_| None).collect();
        let cluster = Self { folder: tempfile::tempdir().unwrap(), urls, servers };
        fs::write(cluster.folder.path().join("token"), TOKEN).unwrap();
        for (node, urls) in cluster.urls.iter().enumerate() {
            let (folder, name) = (cluster.folder_of(node), NAMES[node]);
            fs::create_dir(&folder).unwrap();
            let mut text = format!(
                "token_file = \"../token\"\nmemory.per_worker = \"8MiB\"\nscrub.rate = \"off\"\n\
                 cluster = {{ map = \"cluster.toml\", node = \"{name}\" }}\n"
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
        let map = cluster.map_of(0..cluster.urls.len());
        (0..cluster.urls.len()).for_each(|node| cluster.give_map(node, &map));
        cluster
    }

    pub fn folder_of(&self, node: usize) -> PathBuf {
        self.folder.path().join(NAMES[node])
    }

    pub fn config(&self, node: usize) -> Config {
        Config::load(self.folder_of(node).join("node.toml")).unwrap()
    }

    /// The text of a balanced map of these nodes, in this order.
    pub fn map_of(&self, nodes: impl IntoIterator<Item = usize>) -> String {
        let configs = nodes.into_iter().map(|node| format!("{}/node.toml", NAMES[node]));
        String::from_utf8(run(nvmerail(self.folder.path(), &["map"]).args(configs)).succeeded().stdout)
            .unwrap()
    }

    pub fn give_map(&self, node: usize, text: &str) {
        fs::write(self.folder_of(node).join("cluster.toml"), text).unwrap();
    }

    pub fn map(&self) -> ClusterMap {
        self.config(0).cluster_map().unwrap().unwrap()
    }

    pub fn start(&mut self, node: usize) {
        self.servers[node] = Some(Server::start(&self.folder_of(node)));
    }

    pub fn started(mut self) -> Self {
        (0..self.urls.len()).for_each(|node| self.start(node));
        self
    }

    pub fn server(&self, node: usize) -> &Server {
        self.servers[node].as_ref().unwrap()
    }

    pub fn kill(&mut self, node: usize) {
        self.servers[node] = None;
    }

    /// It is given the address of the first shard of the first node, and no other.
    pub fn client(&self, options: Options) -> Client {
        connect(&self.urls[0][0], &self.config(0), options)
    }

    /// Runs a command that talks to that same address.
    pub fn command(&self, arguments: &[&str]) -> Ended {
        run(nvmerail(self.folder.path(), arguments).args(["--token-file", "token", "-s", &self.urls[0][0]]))
    }

    /// Keys with `prefix` that lie on a node.
    pub fn keys_on(&self, node: usize, prefix: &str, count: usize) -> Vec<String> {
        let (map, names) = (self.map(), (0..).map(|number| format!("{prefix}{number}")));
        names.filter(|key| map.shards()[map.shard_of(key)].node == NAMES[node]).take(count).collect()
    }
}
