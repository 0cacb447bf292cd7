//! Small nodes on temporary files, and values to put in them.

use std::path::Path;

use nvmerail::client::{Client, DriveState, Options};
use nvmerail::config::Config;
use nvmerail::node::{Node, Scaffold};
use tempfile::TempDir;

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;
/// Each side of every boundary of the format and the protocol.
pub const EDGE_SIZES: [usize; 10] =
    [0, 1, 3900, 4 * KIB, 4 * KIB + 1, 64 * KIB + 1, MIB - 1, MIB, MIB + 1, 9 * MIB];

pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Two drives of 32 MiB and two workers, on any free port of loopback.
pub fn scaffold() -> Scaffold {
    Scaffold::new().drive_size(32 << 20).workers(2).listen(["tcp://127.0.0.1:0".parse().unwrap()])
}

/// A folder with a formatted node in it. `node.toml` and `config` agree until one is changed.
pub struct Site {
    pub folder: TempDir,
    pub config: Config,
}

impl Site {
    pub fn new(scaffold: &Scaffold) -> Self {
        let folder = tempfile::tempdir().unwrap();
        scaffold.create(folder.path()).unwrap();
        edit_config(folder.path(), |text| text.replace("128MiB", "16MiB"));
        Self { config: Config::load(folder.path().join("node.toml")).unwrap(), folder }
    }

    /// Changes both `node.toml` and `config`.
    #[track_caller]
    pub fn edit(&mut self, edit: impl FnOnce(&str) -> String) {
        edit_config(self.folder.path(), edit);
        self.config = Config::load(self.folder.path().join("node.toml")).unwrap();
    }

    /// A stopped node that holds one value.
    pub fn holding(scaffold: &Scaffold, key: &str, value: &[u8]) -> Self {
        let site = Self::new(scaffold);
        site.start().1.put(key, value).unwrap();
        site
    }

    pub fn start(&self) -> (Node, Client) {
        let node = Node::start(&self.config).unwrap();
        let client = connect(&node.addresses()[0].to_string(), &self.config, Options::new());
        (node, client)
    }
}

/// Rewrites a folder's `node.toml`.
#[track_caller]
pub fn edit_config(folder: &Path, edit: impl FnOnce(&str) -> String) {
    let path = folder.join("node.toml");
    let old = std::fs::read_to_string(&path).unwrap();
    let new = edit(&old);
    assert_ne!(old, new, "the edit changed nothing");
    std::fs::write(path, new).unwrap();
}

pub fn states(client: &mut Client) -> Vec<DriveState> {
    client.status().unwrap().drives().map(|drive| drive.state).collect()
}

pub fn connect(url: &str, config: &Config, options: Options) -> Client {
    Client::connect_with(url, options.token(config.token().unwrap())).unwrap()
}

#[track_caller]
pub fn assert_holds(client: &mut Client, key: &str, expected: &[u8]) {
    let found = client.get(key).unwrap().unwrap_or_else(|| panic!("{key} is gone"));
    assert!(found.bytes == expected, "{key} came back changed, with {} bytes", found.bytes.len());
}

/// Each key is its own value.
pub fn store(client: &mut Client, keys: &[String]) {
    keys.iter().for_each(|key| _ = client.put(key, key.as_bytes()).unwrap());
}

#[track_caller]
pub fn assert_stored(client: &mut Client, keys: &[String]) {
    keys.iter().for_each(|key| assert_holds(client, key, key.as_bytes()));
}

pub fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}{number}")).collect()
}
