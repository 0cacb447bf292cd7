//! NVMe/TCP targets on the guest's loopback, and the kernel's host for them.

use std::process::Command;

use common::program::{Running, wait_for};
use rustix::process::Signal;
use serde_json::json;

use crate::guest::{Undo, shell};

const NQN: &str = "nqn.2026-01.example:lab";
const SETTINGS: &str = "cd /sys/kernel/config/nvmet; system=subsystems/nqn.2026-01.example:lab";

/// The kernel's, which has no reservations. It exports two namespaces until it is dropped.
pub struct Target {
    _removal: Undo,
}

impl Target {
    pub const DRIVES: [&str; 2] =
        ["nvme+tcp://127.0.0.1/nqn.2026-01.example:lab/1", "nvme+tcp://127.0.0.1/nqn.2026-01.example:lab/2"];

    pub fn on_files() -> Self {
        shell("truncate -s 32M /tmp/fabric-1 /tmp/fabric-2");
        Self::export(["/tmp/fabric-1", "/tmp/fabric-2"], true)
    }

    pub fn on_block_devices(names: &[String; 2]) -> Self {
        Self::export(
            names.each_ref().map(|name| format!("/dev/{name}")).each_ref().map(|path| &**path),
            false,
        )
    }

    pub fn restart(&self, meanwhile: &mut dyn FnMut()) {
        shell(&format!("{SETTINGS}; rm ports/1/subsystems/*"));
        meanwhile();
        shell(&format!(r#"{SETTINGS}; ln -s "$PWD/$system" ports/1/subsystems/"#));
    }

    fn export([first, second]: [&str; 2], is_buffered: bool) -> Self {
        let is_buffered = u8::from(is_buffered);
        shell(&format!(
            r#"{SETTINGS}
            mkdir $system ports/1
            echo 1 >$system/attr_allow_any_host
            id=0
            for path in {first} {second}; do
                namespace=$system/namespaces/$((++id))
                mkdir $namespace
                echo -n $path >$namespace/device_path
                echo {is_buffered} >$namespace/buffered_io
                echo 1 >$namespace/enable
            done
            echo ipv4 >ports/1/addr_adrfam
            echo tcp >ports/1/addr_trtype
            echo 127.0.0.1 >ports/1/addr_traddr
            echo 4420 >ports/1/addr_trsvcid
            ln -s "$PWD/$system" ports/1/subsystems/"#
        ));
        let removal =
            format!("{SETTINGS}; rm ports/1/subsystems/*; rmdir ports/1 $system/namespaces/* $system");
        Self { _removal: Undo(removal) }
    }
}

/// SPDK's, which has reservations, under the names of [`Target::DRIVES`].
pub struct SpdkTarget {
    pub process: Running,
}

impl SpdkTarget {
    pub fn start() -> Self {
        shell("truncate -s 32M /tmp/fabric-1 /tmp/fabric-2");
        let call = |method, params| json!({ "method": method, "params": params });
        let file = |id: u8| {
            let name = format!("fabric-{id}");
            call(
                "bdev_aio_create",
                json!({ "name": name, "filename": format!("/tmp/{name}"), "block_size": 4096 }),
            )
        };
        // The kernel's host knows a namespace again by its ids.
        let namespace = |id: u8| {
            let uuid = format!("00000000-0000-4000-8000-00000000000{id}");
            let own =
                json!({ "bdev_name": format!("fabric-{id}"), "nguid": uuid.replace('-', ""), "uuid": uuid });
            call("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": own }))
        };
        let address = json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": "4420" });
        let config = json!({ "subsystems": [
            { "subsystem": "bdev", "config": [file(1), file(2)] },
            { "subsystem": "nvmf", "config": [
                call("nvmf_create_transport", json!({ "trtype": "TCP" })),
                call("nvmf_create_subsystem", json!({ "nqn": NQN, "allow_any_host": true })),
                namespace(1),
                namespace(2),
                call("nvmf_subsystem_add_listener", json!({ "nqn": NQN, "listen_address": address })),
            ] },
        ] });
        std::fs::write("/tmp/target.json", config.to_string()).unwrap();
        let words = "--no-pci --huge-unlink --mem-size 512 --cpumask 2 --json /tmp/target.json";
        let mut process = Running::spawn(Command::new("nvmf_tgt").args(words.split(' ')));
        process.wait_for_log("Listening on");
        Self { process }
    }

    pub fn restart(&mut self, meanwhile: &mut dyn FnMut()) {
        self.process.signal(Signal::KILL);
        let has_ended = || shell(&format!("cat /proc/{}/stat", self.process.id())).contains(") Z ");
        wait_for("the target to end", || has_ended().then_some(()));
        meanwhile();
        *self = Self::start();
    }
}

/// The kernel's connection to either target, until it is dropped.
pub struct KernelHost {
    devices: [String; 2],
    _disconnection: Undo,
}

impl KernelHost {
    pub fn connect() -> Self {
        shell(&format!(
            "echo transport=tcp,traddr=127.0.0.1,trsvcid=4420,nqn={NQN},reconnect_delay=1 >/dev/nvme-fabrics"
        ));
        let _disconnection = Undo(format!("nvme disconnect --nqn {NQN} >/dev/null"));
        let list =
            format!("grep -lx {NQN} /sys/block/nvme*/device/subsysnqn | cut -d/ -f4 | grep -v c || true");
        let mut names: [String; 2] = wait_for("the namespaces", || {
            Vec::from_iter(shell(&list).lines().map(str::to_owned)).try_into().ok()
        });
        // The kernel scans them in parallel, and names them in the order in which that ends.
        names.sort_by_key(|name| std::fs::read_to_string(format!("/sys/block/{name}/nsid")).unwrap());
        Self { devices: names.map(|name| format!("/dev/{name}")), _disconnection }
    }

    pub fn drives(&self) -> [&str; 2] {
        self.devices.each_ref().map(String::as_str)
    }

    pub fn await_loss(&self) {
        let is_connecting = || shell("cat /sys/class/nvme-fabrics/ctl/nvme*/state").contains("connecting");
        wait_for("the kernel to lose the target", || is_connecting().then_some(()));
    }
}
