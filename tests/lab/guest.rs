//! The guest's drives, and nodes on them.

use std::fs;
use std::process::Command;

use nvmerail::config::{Backend, Config};

use crate::common::fixture::Site;
use crate::common::program::{nvmerail, run};

pub const DRIVES: [&str; 2] = ["serial:LAB512", "serial:LAB4K"];
pub const RDMA: &str = "rdma://192.0.2.1:0";

pub fn shell(script: &str) -> String {
    let command_line = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(command_line.contains("nvmerail_lab"), "these tests erase drives; run them with scripts/test");
    String::from_utf8(run(Command::new("bash").args(["-ec", script])).succeeded().stdout).unwrap()
}

/// Gives the drives to the driver that the backend needs.
pub fn bind(backend: Backend) {
    shell(if backend == Backend::Spdk { "lab-bind vfio-pci" } else { "lab-bind nvme" });
}

/// A folder with a config for these drives. `settings` are further top-level lines.
pub fn site_on(drives: &[&str], workers: usize, settings: &str) -> Site {
    let folder = tempfile::tempdir().unwrap();
    let text = format!(
        "token_file = \"token\"\nmemory.per_worker = \"32MiB\"\n{settings}\n\
         [[shard]]\nlisten = [\"{RDMA}\"]\nworkers = {workers}\ndrives = {drives:?}\nmax_keys = 4096\n"
    );
    fs::write(folder.path().join("node.toml"), text).unwrap();
    fs::write(folder.path().join("token"), "lab").unwrap();
    Site { config: Config::load(folder.path().join("node.toml")).unwrap(), folder }
}

pub fn format(site: &Site) {
    let mut command = nvmerail(site.folder.path(), &["format", "-c", "node.toml"]);
    let drives = site.config.shards[0].drives.iter();
    run(command.args(drives.map(|drive| format!("--destroy={drive}")))).succeeded();
}

/// An empty store on the guest's two drives.
pub fn formatted_site(backend: Backend, workers: usize, settings: &str) -> Site {
    bind(backend);
    let site = site_on(&DRIVES, workers, settings);
    format(&site);
    site
}

/// Exports two files through the kernel's NVMe/TCP target, once, and returns their names.
pub fn fabric_drives() -> [&'static str; 2] {
    shell(
        r#"cd /sys/kernel/config/nvmet
        [ ! -e ports/1 ] || exit 0
        system=subsystems/nqn.2026-01.example:lab
        mkdir $system ports/1
        echo 1 >$system/attr_allow_any_host
        for id in 1 2; do
            truncate -s 32M /tmp/fabric-$id
            mkdir $system/namespaces/$id
            echo -n /tmp/fabric-$id >$system/namespaces/$id/device_path
            echo 1 >$system/namespaces/$id/buffered_io
            echo 1 >$system/namespaces/$id/enable
        done
        echo ipv4 >ports/1/addr_adrfam
        echo tcp >ports/1/addr_trtype
        echo 127.0.0.1 >ports/1/addr_traddr
        echo 4420 >ports/1/addr_trsvcid
        ln -s "$PWD/$system" ports/1/subsystems/"#,
    );
    ["nvme+tcp://127.0.0.1/nqn.2026-01.example:lab/1", "nvme+tcp://127.0.0.1/nqn.2026-01.example:lab/2"]
}
