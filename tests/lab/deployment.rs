//! The deployment guide's own commands, under a real systemd. The test runs in two boots on the same drives.

use std::fs;
use std::path::Path;

use common::program::program_path;
use nvmerail::config::{Backend, Config};

use crate::guest::{DRIVES, shell};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The shell blocks under one heading, without the installing of the package.
fn commands_under(heading: &str) -> Vec<String> {
    let guide = fs::read_to_string(format!("{ROOT}/docs/deployment.md")).unwrap();
    let section = guide.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let block = |text: &str| {
        let lines = text.split_once("```").unwrap().0.lines().filter(|line| !line.starts_with("apt install"));
        lines.map(|line| format!("{line}\n")).collect()
    };
    section.split("```sh\n").skip(1).map(block).collect()
}

/// Returns all that the services said.
fn boot(script: &str, reboot: &str) -> String {
    let proof = "touch /tmp/finished\n";
    fs::write("/tmp/script", [script, proof, reboot].concat()).unwrap();
    let mut command = std::process::Command::new("under-systemd");
    let ended = command
        .args([program_path(), &format!("{ROOT}/config/systemd/nvmerail.service"), "/tmp/script"])
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    assert!(ended.status.success() && Path::new("/tmp/finished").exists(), "{log}");
    log
}

#[test]
fn the_guide_leads_from_bare_metal_to_a_node_that_serves_its_values_after_a_reboot() {
    // A bare machine has no hugepages.
    shell("echo 0 >/proc/sys/vm/nr_hugepages; umount /dev/hugepages");
    let [store, reboot, read] = &commands_under("Checking")[..] else { panic!("the guide has changed") };
    let backend =
        if std::env::var_os("NVMERAIL_SPDK_SHIM").is_some() { Backend::Spdk } else { Backend::Uring };
    let log = if Path::new("/run/kept/etc.tar").exists() {
        let chores = ["Upgrading", "Changing the token", "Backing up", "Adding and removing drives"]
            .map(|heading| commands_under(heading).concat().replace("serial:S1", DRIVES[1]));
        let keeps_copies_private = "[ $(stat -c %a /var/tmp/backup) = 700 ]\n";
        let rests_on_a_wrong_config =
            "echo wrong >>/etc/nvmerail/node.toml; ! systemctl restart nvmerail || exit 1
            sleep 7; systemctl is-failed nvmerail; [ $(systemctl show nvmerail -P NRestarts) = 0 ]\n";
        let feeds_the_watchdog = "sleep 35; [ $(systemctl show nvmerail -P NRestarts) = 0 ]\n";
        let log = boot(
            &[
                read,
                &chores.concat(),
                keeps_copies_private,
                feeds_the_watchdog,
                read,
                rests_on_a_wrong_config,
            ]
            .concat(),
            reboot,
        );
        assert_eq!(log.matches("copied 1 value").count(), 1, "{log}");
        assert!(log.contains("has left its shard") && log.contains("its share of the keys"), "{log}");
        assert_eq!(log.matches("\nhello\n").count(), 2, "{log}");
        log
    } else {
        let log = boot(&[&commands_under("Five commands").concat()[..], store].concat(), reboot);
        shell("tar -C /tmp -xf /run/kept/etc.tar; [ $(stat -c %a /tmp/nvmerail/token) = 600 ]");
        let shards = Config::load("/tmp/nvmerail/node.toml").unwrap().shards;
        assert_eq!(shards.iter().map(|shard| shard.drives.len()).collect::<Vec<_>>(), [2]);
        log
    };
    for expected in [&format!("2 MiB hugepages, backend {backend}"), "rdma://192.0.2.1:7400", "INFO stopping"]
    {
        assert!(log.contains(expected), "no {expected:?} in {log}");
    }
}
