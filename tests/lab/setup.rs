//! `host setup` and `host reset`, in the guest with two NUMA nodes. Its even drives are on node 1.

use std::fs::{self, File};

use common::fixture::{Site, assert_holds, edit_config};
use common::program::{Ended, Server, nvmerail, program_path, run};
use nvmerail::client::Options;
use nvmerail::config::{Backend, Config, Pages};
use serde_json::json;

use crate::guest::{Undo, bind, block_device, format, shell};

const POOLS: &str = "/sys/devices/system/node/node[01]/hugepages/hugepages-2048kB/nr_hugepages";

/// Takes the guest's hugepages and hugetlbfs away, until the result is dropped.
fn bare_machine() -> Undo {
    bind(Backend::Uring);
    shell(&format!("echo 0 | tee {POOLS}; umount /dev/hugepages"));
    Undo(format!(
        "{} host reset >/dev/null; echo 256 | tee {POOLS} >/dev/null; mount -t hugetlbfs h /dev/hugepages",
        program_path()
    ))
}

/// Two workers with drives N0 and N2, and one with N1. N3 is not the node's.
fn site(settings: &str) -> Site {
    let folder = tempfile::tempdir().unwrap();
    let shard = |workers, drives: &[&str]| {
        format!(
            "[[shard]]\nlisten = ['tcp://127.0.0.1:0']\nworkers = {workers}\ndrives = {drives:?}\nmax_keys = 1000\n"
        )
    };
    let shards = shard(2, &["serial:N0", "serial:N2"]) + &shard(1, &["pci:41:00.0"]);
    let text = format!("{settings}\nmemory = {{ pages = '2m', per_worker = '16MiB' }}\n{shards}");
    fs::write(folder.path().join("node.toml"), text).unwrap();
    Site { config: Config::load(folder.path().join("node.toml")).unwrap(), folder }
}

fn host(site: &Site, words: &str) -> Ended {
    run(nvmerail(site.folder.path(), &["host", "--json"]).args(words.split(' ')))
}

fn pools() -> Vec<u64> {
    shell(&format!("cat {POOLS}")).lines().map(|line| line.parse().unwrap()).collect()
}

/// Of N0 to N3.
fn drivers() -> String {
    shell(
        "for bus in 81 41 82 42; do basename $(readlink /sys/bus/pci/devices/0000:$bus:00.0/driver); done | xargs",
    )
}

/// All that the two commands may touch.
fn machine() -> (Vec<u64>, String, String) {
    (
        pools(),
        drivers(),
        shell("cat /sys/bus/pci/devices/*/driver_override; grep hugetlbfs /proc/mounts || true"),
    )
}

#[test]
fn setup_readies_a_bare_machine_for_spdk_and_reset_puts_it_back() {
    let (_restore, spdk, uring) = (bare_machine(), site("backend = 'spdk'"), site(""));
    shell("echo | tee /sys/bus/pci/devices/*/driver_override");
    let before = machine();
    let planned = host(&spdk, "setup -c node.toml --dry-run").succeeded().json();
    assert_eq!(machine(), before);
    let done = host(&spdk, "setup -c node.toml").succeeded().json();
    assert_eq!((&done["changes"], &done["notes"]), (&planned["changes"], &json!([])));
    assert_eq!((pools(), drivers().trim()), (vec![8 + 70, 16 + 73], "vfio-pci vfio-pci vfio-pci nvme"));

    format(&spdk);
    let server = Server::start(spdk.folder.path());
    assert!(server.status.backend == Backend::Spdk && server.status.notes.is_empty());
    server.client(Options::new()).put("key", b"value").unwrap();
    let serving = machine();
    assert_eq!(host(&spdk, "setup -c node.toml").succeeded().json()["changes"], json!([]));
    host(&spdk, "reset").failed(1, &["nothing was changed", "in use", "nvmerail"]);
    host(&uring, "setup -c node.toml").failed(1, &["serial:N0 is in use"]);
    assert_eq!(machine(), serving);
    server.stop();

    host(&uring, "setup -c node.toml").succeeded();
    let server = Server::start(uring.folder.path());
    assert_eq!(server.status.backend, Backend::Uring);
    assert_holds(&mut server.client(Options::new()), "key", b"value");
    server.stop();

    host(&spdk, "setup -c node.toml").succeeded();
    host(&spdk, "reset").succeeded();
    assert_eq!(machine(), before);
    assert_eq!(host(&spdk, "reset").succeeded().json()["changes"], json!([]));
}

#[test]
fn setup_for_spdk_moves_no_drive_while_one_is_in_use() {
    let (_restore, site) = (bare_machine(), site("backend = 'spdk'"));
    let (before, device) = (machine(), format!("/dev/{}", block_device("serial:N2")));
    for path in [&device[..], device.strip_suffix("n1").unwrap()] {
        let _held = File::open(path).unwrap();
        host(&site, "setup -c node.toml").failed(1, &["serial:N2 is in use", "open in process"]);
    }
    shell(&format!("mv {device} {device}.aside"));
    let hidden = Undo(format!("mv {device}.aside {device}"));
    host(&site, "setup -c node.toml").failed(1, &[&device, "perhaps mounted"]);
    drop(hidden);
    assert_eq!(machine(), before);
}

#[test]
fn with_no_shim_or_a_kernel_backend_setup_gives_the_drives_to_the_kernel() {
    let (_restore, site) = (bare_machine(), site("backend = 'spdk'\nspdk.shim = 'absent.so'"));
    shell("lab-bind vfio-pci");
    let notes = host(&site, "setup -c node.toml").succeeded().json()["notes"].to_string();
    assert!(notes.contains("make -C spdk") && notes.contains("serial:N0 was not found"), "{notes}");
    assert_eq!(drivers().trim(), "vfio-pci nvme vfio-pci vfio-pci");
    host(&site, "reset").succeeded();
    assert_eq!((pools(), drivers().trim()), (vec![0, 0], "vfio-pci vfio-pci vfio-pci vfio-pci"));

    bind(Backend::Uring);
    let site = self::site("");
    host(&site, "setup -c node.toml").succeeded();
    assert_eq!(pools(), [8, 16]);
    format(&site);
    assert!(Server::start(site.folder.path()).status.workers().all(|worker| worker.pages == Pages::Huge2M));
}

#[test]
fn too_little_memory_and_too_few_rights_are_said_and_change_nothing() {
    let (_restore, site) = (bare_machine(), site(""));
    let before = machine();
    let as_nobody = |words: &str| {
        let (folder, program) = (site.folder.path().display(), program_path());
        shell(&format!(
            "cd {folder}; chmod 755 .; cp -n {program} program; setpriv --reuid 65534 ./program host {words} 2>&1 || true"
        ))
    };
    assert!(as_nobody("setup -c node.toml").contains("needs root"));
    assert!(
        as_nobody("setup -c node.toml --dry-run")
            .contains("would set the 2 MiB hugepages on NUMA node 1 from 0 to 16")
    );

    edit_config(site.folder.path(), |text| text.replace("16MiB", "2GiB"));
    host(&site, "setup -c node.toml").failed(1, &["the kernel found only", "host reset"]);
    assert_eq!(machine(), before);
}
