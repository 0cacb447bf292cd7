//! The guest's drives, and nodes on them.

use std::fs;
use std::process::Command;

use common::fixture::Site;
use common::program::{Ended, nvmerail, run};
use nvmerail::config::{Backend, Config};

pub const DRIVES: [&str; 2] = ["serial:LAB512", "serial:LAB4K"];
pub const RDMA: &str = "rdma://192.0.2.1:0";

/// Comes before anything that would harm a real machine.
pub fn assert_in_guest() {
    let command_line = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(command_line.contains("nvmerail_lab"), "these tests erase drives; run them with scripts/test");
}

pub fn shell(script: &str) -> String {
    assert_in_guest();
    String::from_utf8(run(Command::new("bash").args(["-ec", script])).succeeded().stdout).unwrap()
}

pub fn runs_linux(series: &str) -> bool {
    shell("uname -r").starts_with(&format!("{series}."))
}

/// Records one of the kernel's trace events until it is dropped.
pub struct Trace {
    _end: Undo,
}

impl Trace {
    pub fn of(event: &str, filter: &str) -> Self {
        let event = format!("/sys/kernel/tracing/events/{event}");
        shell(&format!(
            "mount -t tracefs trace /sys/kernel/tracing; : >/sys/kernel/tracing/trace
            echo '{filter}' >{event}/filter; echo 1 >{event}/enable"
        ));
        Self { _end: Undo(format!("echo 0 >{event}/enable; umount /sys/kernel/tracing")) }
    }

    pub fn lines() -> Vec<String> {
        let all = fs::read_to_string("/sys/kernel/tracing/trace").unwrap();
        all.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
    }
}

/// Gives the drives to the driver that the backend needs.
pub fn bind(backend: Backend) {
    shell(if backend == Backend::Spdk { "lab-bind vfio-pci" } else { "lab-bind nvme" });
}

/// A folder with a config for these drives. `settings` are further top-level lines.
pub fn site_on(drives: &[&str], workers: usize, settings: &str) -> Site {
    let folder = tempfile::tempdir().unwrap();
    // That is what `auto` takes on a real NIC, though not on Soft-RoCE.
    let shared =
        if settings.contains("shared_receive_queue") { "" } else { "rdma.shared_receive_queue = true" };
    let text = format!(
        "token_file = \"token\"\nmemory.per_worker = \"32MiB\"\n{shared}\n{settings}\n\
         [[shard]]\nlisten = [\"{RDMA}\"]\nworkers = {workers}\ndrives = {drives:?}\nmax_keys = 4096\n"
    );
    fs::write(folder.path().join("node.toml"), text).unwrap();
    fs::write(folder.path().join("token"), "lab").unwrap();
    Site { config: Config::load(folder.path().join("node.toml")).unwrap(), folder }
}

pub fn format(site: &Site) {
    let mut command = nvmerail(site.folder.path(), &["format", "-c", "node.toml"]);
    let drives = site.config.drives();
    run(command.args(drives.map(|drive| format!("--destroy={drive}")))).succeeded();
}

/// The setting that it takes, beside [`bind`], to get a backend.
pub fn asking_for(backend: Backend) -> &'static str {
    match backend {
        Backend::Passthru => "backend = \"passthru\"",
        Backend::Sync => "backend = \"sync\"",
        _ => "",
    }
}

/// An empty store on the guest's two drives.
pub fn formatted_site(backend: Backend, workers: usize, settings: &str) -> Site {
    bind(backend);
    let site = site_on(&DRIVES, workers, &format!("{}\n{settings}", asking_for(backend)));
    format(&site);
    site
}

/// Runs `nvmerail COMMAND` on the site's config, to its end.
pub fn run_on(site: &Site, command: &str) -> Ended {
    run(&mut nvmerail(site.folder.path(), &[command, "-c", "node.toml", "--json"]))
}

/// The kernel's name for a drive that it has, such as `nvme0n1`.
pub fn block_device(drive: &str) -> String {
    let serial = drive.strip_prefix("serial:").unwrap();
    let name = shell(&format!("grep -lw {serial} /sys/block/nvme*/device/serial | cut -d/ -f4"));
    assert!(!name.is_empty(), "the kernel does not have {drive}");
    name.trim().to_owned()
}

/// A script that puts the guest back as the next test expects it, even if this one fails.
pub struct Undo(pub String);

impl Drop for Undo {
    fn drop(&mut self) {
        assert_in_guest();
        let status = Command::new("bash").args(["-ec", &self.0]).status().unwrap();
        assert!(status.success() || std::thread::panicking(), "{} failed", self.0);
    }
}
