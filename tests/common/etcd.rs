//! A real etcd of one member, on an address of loopback that no other test has.

use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;

use crate::program::{Running, wait_for};

pub struct Etcd {
    pub url: String,
    host: String,
    flags: Vec<String>,
    process: Option<Running>,
    folder: TempDir,
}

/// The first three parts of an address. Ports that must stay the same across a restart are free there.
pub fn own_subnet() -> String {
    format!("127.{}.{}", fastrand::u8(1..), fastrand::u8(..))
}

impl Etcd {
    pub fn start() -> Self {
        Self::start_with("http", &format!("{}.1", own_subnet()), Vec::new())
    }

    pub fn start_with(scheme: &str, host: &str, flags: Vec<String>) -> Self {
        let (url, folder) = (format!("{scheme}://{host}:2379"), tempfile::tempdir().unwrap());
        let mut etcd = Self { url, host: host.to_owned(), flags, process: None, folder };
        etcd.resume();
        etcd
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn resume(&mut self) {
        let peer = format!("http://{}:2380", self.host);
        let mut command = Command::new("etcd");
        // The other tests keep the disk so busy that a flush may outlast a node's patience.
        command.args(["--unsafe-no-fsync", "--data-dir"]).arg(self.folder.path().join("data"));
        command.args(["--listen-client-urls", &self.url, "--advertise-client-urls", &self.url]);
        command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
        command.args(["--initial-cluster", &format!("default={peer}")]).args(&self.flags);
        let process = self.process.insert(Running::spawn(&mut command));
        process.wait_for_log("client requests on");
        wait_for("etcd to listen", || TcpStream::connect((&*self.host, 2379)).ok());
    }

    /// It starts again with nothing.
    pub fn lose_everything(&mut self) {
        self.kill();
        self.folder = tempfile::tempdir().unwrap();
        self.resume();
    }
}
