//! SPDK's NVMe/TCP target, which exports drive files over loopback.

use std::fs::File;
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::json;

use super::Outcome;
use super::server::Process;

const PROGRAM: &str = "nvmf_tgt";
const START_LIMIT: Duration = Duration::from_secs(60);

/// Each file is a subsystem of its own, so that the node has as many controllers as drives.
pub struct Target {
    _process: Process,
    /// As a config names them.
    pub drives: Vec<String>,
}

impl Target {
    pub fn is_installed() -> bool {
        let asked = Command::new(PROGRAM).arg("--version").output();
        !asked.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    pub fn export(folder: &Path, files: &[String]) -> Outcome<Self> {
        let free = files.iter().map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
        let addresses = free.into_iter().map(|port| port.local_addr()).collect::<Result<Vec<_>, _>>()?;
        let call = |method, params| json!({"method": method, "params": params});
        let (mut bdevs, mut drives) = (Vec::new(), Vec::new());
        let mut exports =
            vec![call("nvmf_create_transport", json!({"trtype": "TCP", "max_queue_depth": 32}))];
        for (number, (file, address)) in files.iter().zip(&addresses).enumerate() {
            let (host, port) = (address.ip(), address.port().to_string());
            let listen = json!({"trtype": "TCP", "adrfam": "IPv4", "traddr": host, "trsvcid": port});
            let (name, nqn) = (format!("drive{number}"), format!("nqn.2026-01.example:drive{number}"));
            bdevs.push(call("bdev_aio_create", json!({"name": name, "filename": file, "block_size": 4096})));
            exports.extend([
                call("nvmf_create_subsystem", json!({"nqn": nqn, "allow_any_host": true})),
                call("nvmf_subsystem_add_ns", json!({"nqn": nqn, "namespace": {"bdev_name": name}})),
                call("nvmf_subsystem_add_listener", json!({"nqn": nqn, "listen_address": listen})),
            ]);
            drives.push(format!("nvme+tcp://{address}/{nqn}"));
        }
        let subsystems = [("bdev", bdevs), ("nvmf", exports)]
            .map(|(name, calls)| json!({"subsystem": name, "config": calls}));
        std::fs::write(folder.join("target.json"), json!({"subsystems": subsystems}).to_string())?;

        let (log, socket) = (folder.join("target.log"), tempfile::tempdir()?);
        let mut command = Command::new(PROGRAM);
        command.args(["--no-pci", "--no-huge", "--mem-size", "4096", "--disable-cpumask-locks"]);
        command.args(["--json", "target.json", "--rpc-socket"]).arg(socket.path().join("rpc"));
        command.current_dir(folder).stdout(Stdio::null()).stderr(File::create(&log)?);
        let (mut process, deadline) = (Process(command.spawn()?), Instant::now() + START_LIMIT);
        while addresses.last().is_some_and(|last| TcpStream::connect(last).is_err()) {
            if process.0.try_wait()?.is_some() || Instant::now() > deadline {
                return Err(format!("{PROGRAM} did not start:\n{}", std::fs::read_to_string(log)?).into());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(Self { _process: process, drives })
    }
}
