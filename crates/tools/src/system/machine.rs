//! What a report says about the machine that it comes from.

use std::fmt;

use serde::Serialize;

use nvmerail_proto::text::count;
use nvmerail_sys::host::{attribute, cpu};

#[derive(Clone, Default, Serialize)]
pub struct Machine {
    cpu: String,
    /// Those that this process may use.
    cpus: usize,
    kernel: String,
    /// Its devices may then be emulated.
    is_virtual: bool,
    nvmerail: &'static str,
}

impl Machine {
    pub fn this() -> Self {
        let info = attribute("/proc/cpuinfo").unwrap_or_default();
        let field = |name: &str| {
            info.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()))
        };
        Self {
            cpu: field("model name").unwrap_or(std::env::consts::ARCH).to_owned(),
            cpus: cpu::allowed().map_or(0, |cpus| cpus.len()),
            kernel: attribute("/proc/sys/kernel/osrelease").unwrap_or_default(),
            is_virtual: field("flags").is_some_and(|flags| flags.split(' ').any(|flag| flag == "hypervisor")),
            nvmerail: env!("CARGO_PKG_VERSION"),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cpu, cpus, kernel, is_virtual, nvmerail } = self;
        let kind = if *is_virtual { " (a virtual machine, whose devices may be emulated)" } else { "" };
        write!(f, "{cpu}, {}{kind}, Linux {kernel}, nvmerail {nvmerail}", count(*cpus, "CPU"))
    }
}
