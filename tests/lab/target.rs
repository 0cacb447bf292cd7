//! The kernel's NVMe/TCP target, on the guest's loopback.

use crate::guest::{Undo, shell};

const SETTINGS: &str = "cd /sys/kernel/config/nvmet; system=subsystems/nqn.2026-01.example:lab";

/// Exports two namespaces until it is dropped.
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
