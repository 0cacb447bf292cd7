//! The real program on temporary files, as seen from outside.

use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nvmerail::client::{Client, NodeStatus};
use nvmerail::node::Scaffold;
use serde::Deserialize;
use tempfile::TempDir;

use super::Outcome;

/// Under the build's own folder, since the system's temporary one may be in RAM.
pub fn folder_with(scaffold: Scaffold) -> Outcome<TempDir> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    scaffold.listen(["tcp://127.0.0.1:0".parse()?, "redis://127.0.0.1:0".parse()?]).create(folder.path())?;
    Ok(folder)
}

/// Dropping it is `kill -9`.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Server {
    process: Process,
    urls: Vec<String>,
}

impl Server {
    pub fn start(folder: &Path) -> Outcome<Self> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nvmerail"));
        command.args(["serve", "--json", "-c", "node.toml"]).current_dir(folder);
        let mut process = Process(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?);
        let stdout = std::io::BufReader::new(process.0.stdout.take().ok_or("no pipe")?);
        let said = serde_json::Value::deserialize(&mut serde_json::Deserializer::from_reader(stdout))?;
        let status = NodeStatus::deserialize(&said).map_err(|_| said["error"]["message"].to_string())?;
        Ok(Self { process, urls: status.shards[0].listen.iter().map(ToString::to_string).collect() })
    }

    pub fn client(&self) -> Outcome<Client> {
        Ok(Client::connect(&self.urls[0])?)
    }

    pub fn redis(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect(self.urls[1].trim_start_matches("redis://"))
    }

    /// The memory that it has of its own, in bytes.
    pub fn resident_bytes(&self) -> Outcome<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.0.id()))?;
        let field = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).ok_or("no RssAnon")?;
        Ok(field.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
    }

    /// Of all its threads, in user space and in the kernel.
    pub fn cpu_time(&self) -> Outcome<Duration> {
        let mut nanoseconds = 0;
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.process.0.id()))? {
            let counts = std::fs::read_to_string(thread?.path().join("schedstat"))?;
            nanoseconds += counts.split(' ').next().ok_or("no schedstat")?.parse::<u64>()?;
        }
        Ok(Duration::from_nanos(nanoseconds))
    }

    pub fn descriptors(&self) -> Outcome<usize> {
        Ok(std::fs::read_dir(format!("/proc/{}/fd", self.process.0.id()))?.count())
    }
}
