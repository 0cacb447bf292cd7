//! What this process may use, and which instructions its CPU has.

use crate::ToolError;
use crate::host::controllers_of;
use nvmerail_device::admin::Smart;
use nvmerail_device::{self as device, DriveName, KernelAdmin};
use nvmerail_node::config::Config;
use nvmerail_sys::host::{self, PciAddress, cpu, vfio};

/// Why a backend cannot be used.
#[derive(Debug)]
pub struct Unavailable(pub String);

pub struct Process {
    pub cpus: Vec<usize>,
    pub cgroup: String,
    /// `None` is no limit.
    pub lockable_bytes: Option<u64>,
    pub uring: Result<(), Unavailable>,
    /// The version of the SPDK in it.
    pub shim: Result<String, Unavailable>,
    /// The instructions that the CRC needs, each with whether the CPU has it.
    pub crc: Vec<(&'static str, bool)>,
    /// With those whose serial number only `host setup` still knows.
    pub controllers: Vec<(DriveName, PciAddress)>,
    /// Takes the kernel's name for a controller.
    pub smart: fn(&str) -> Option<Smart>,
}

impl Process {
    pub fn this(config: Option<&Config>) -> Result<Self, ToolError> {
        let controllers =
            config.map(controllers_of).transpose().map_err(ToolError::failed)?.into_iter().flatten();
        let spdk = config.map(|config| config.spdk.clone()).unwrap_or_default();
        let uring = match device::probe_uring() {
            Ok(()) => Ok(()),
            Err(device::DeviceError::NoUring(cause)) => Err(Unavailable(cause.to_string())),
            // A shortage says nothing about io_uring, and would spoil the other checks too.
            Err(error) => return Err(ToolError::Wrong(error.to_string())),
        };
        let cause = |error| match error {
            device::DeviceError::NoShim(cause) => Unavailable(cause),
            other => Unavailable(other.to_string()),
        };
        Ok(Self {
            cpus: cpu::allowed()
                .map_err(|cause| ToolError::Wrong(format!("cannot list the CPUs ({cause})")))?,
            cgroup: host::cpu_cgroup(),
            lockable_bytes: vfio::lockable_bytes(),
            uring,
            shim: device::probe_shim(&spdk).map_err(cause),
            crc: crc_instructions(),
            controllers: controllers.map(|(name, found)| (name, found.address)).collect(),
            smart: |controller| Smart::read(&KernelAdmin::of_controller(controller).ok()?).ok(),
        })
    }
}

pub fn crc_instructions() -> Vec<(&'static str, bool)> {
    #[cfg(target_arch = "x86_64")]
    return vec![
        ("SSE 4.2", is_x86_feature_detected!("sse4.2")),
        ("PCLMULQDQ", is_x86_feature_detected!("pclmulqdq")),
    ];
    #[cfg(target_arch = "aarch64")]
    return vec![
        ("CRC32", std::arch::is_aarch64_feature_detected!("crc")),
        ("PMULL", std::arch::is_aarch64_feature_detected!("aes")),
    ];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    Vec::new()
}
