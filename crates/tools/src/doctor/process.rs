//! What this process may do, as opposed to what sysfs shows, and the checks of that.

use itertools::Itertools;

use super::check::{Check, Finding, boot_with, conclude, seen};
use super::survey::{Shard, Survey};
use super::this_process::Unavailable;
use crate::host::SPDK_BYTES;
use crate::system::binding::USERSPACE;
use nvmerail_node::config::{Config, ShardConfig};
use nvmerail_node::zero_copy_shortfall;
use nvmerail_proto::config::{Scheme, Switch};
use nvmerail_proto::limits::MAX_CONNECTIONS;
use nvmerail_proto::queue_sizes::QueueSizes;
use nvmerail_proto::text::Size;
use nvmerail_sys::host::vfio::Unfit;

pub fn checks(survey: &Survey<'_>) -> Vec<Check> {
    [memlock, uring, shim, vfio, crc].iter().flat_map(|check| check(survey)).collect()
}

fn memlock(survey: &Survey<'_>) -> Vec<Check> {
    let workers = survey.shards.iter().map(|shard| shard.cpus.len() as u64).sum::<u64>().max(1);
    let arena = survey.config.map_or(Config::default().memory.per_worker, |config| config.memory.per_worker);
    let configured = survey.config.iter().flat_map(|config| &config.shards).zip(&survey.shards);
    // Each worker registers its arena, and has queues, on each NIC of its shard.
    let ports = configured.map(|(config, shard)| config.worker_count() * rdma_nics(survey, config, shard));
    let ports = ports.sum::<usize>() as u64;
    let needed = (workers + ports) * arena + if survey.wants_spdk() { SPDK_BYTES } else { 0 };
    let is_unshared = survey.config.is_some_and(|config| config.rdma.shared_receive_queue == Switch::Off);
    let sizes = QueueSizes::full(!is_unshared);
    let for_clients = ports * sizes.fixed_bytes() as u64
        + ports.min(workers) * (MAX_CONNECTIONS * sizes.connection_bytes()) as u64;
    let limit = survey.process.lockable_bytes;
    let fix =
        "sudo prlimit --pid $$ --memlock=unlimited  # for this shell; for a service, LimitMEMLOCK=infinity";
    let finding = limit.filter(|&limit| limit < needed + for_clients).map(|limit| {
        let mut found =
            format!("this process may lock {}, and the workers' arenas need {}", Size(limit), Size(needed));
        if ports > 0 {
            found += &format!(", and all the RDMA connections that they can hold {} more", Size(for_clients));
        }
        Finding::warn(found, fix.to_owned()).fails_if(limit < needed && (ports > 0 || survey.wants_spdk()))
    });
    let finding = finding.or_else(|| {
        let shortfall = zero_copy_shortfall(survey.config?, arena, limit?)?;
        Some(Finding::warn(format!("sends over TCP will copy: {shortfall}"), fix.to_owned()))
    });
    let otherwise = Ok(limit.map_or("no limit applies".to_owned(), |limit| Size(limit).to_string()));
    conclude("memlock", finding, otherwise)
}

/// A wildcard address listens on all of them.
fn rdma_nics(survey: &Survey<'_>, config: &ShardConfig, shard: &Shard) -> usize {
    let mut addresses = config.listen.iter().filter(|address| address.scheme() == Scheme::Rdma).peekable();
    if addresses.peek().is_none() {
        return 0;
    }
    let has_wildcard = addresses.any(|address| address.ip().is_some_and(|ip| ip.is_unspecified()));
    let ports = if has_wildcard { &survey.all_ports } else { &shard.ports };
    ports.iter().filter_map(|port| port.rdma_device.as_ref()).unique().count().max(1)
}

fn uring(survey: &Survey<'_>) -> Vec<Check> {
    let finding = survey.process.uring.as_ref().err().map(|Unavailable(cause)| {
        let fix = match cause.ends_with(&format!("(os error {})", libc::ENOSYS)) {
            true => "grep IO_URING /boot/config-$(uname -r)  # use a kernel that has it; in a container, allow io_uring in its seccomp profile",
            false => "sysctl -w kernel.io_uring_disabled=0  # in a container, allow io_uring in its seccomp profile",
        };
        Finding::warn(format!("io_uring is not available ({cause})"), fix.to_owned())
            .fails_if(survey.backend().has_a_ring())
    });
    conclude("io_uring", finding, Ok("available".to_owned()))
}

fn shim(survey: &Survey<'_>) -> Vec<Check> {
    let finding = survey.process.shim.as_ref().err().map(|Unavailable(cause)| {
        let fix = "make -C spdk && export NVMERAIL_SPDK_SHIM=$PWD/spdk/libnvmerail_spdk.so  # in nvmerail's source, with SPDK installed";
        Finding::warn(format!("the spdk backend cannot load its shim ({cause})"), fix.to_owned()).fails_if(survey.wants_spdk())
    });
    let otherwise = Ok(format!("it loads, with {}", survey.process.shim.as_deref().unwrap_or_default()));
    conclude("spdk_shim", finding, otherwise)
}

fn vfio(survey: &Survey<'_>) -> Vec<Check> {
    let drives = survey.unfit_for_vfio();
    let hardware = drives.iter().find_map(|(drive, why)| {
        let fix = match why.as_ref()? {
            Unfit::NoIommu => boot_with("intel_iommu=on"),
            Unfit::Narrow(_) => survey.edit_config("set backend = \"uring\", or widen the IOMMU"),
            Unfit::SharedGroup { .. } => return None,
        };
        Some(Finding::warn(format!("SPDK cannot use drive {}: {}", drive.name, why.as_ref()?), fix))
    });
    let is_loaded = survey.topology.resolve(&format!("bus/pci/drivers/{USERSPACE}")).is_some();
    let module = (!is_loaded && !drives.is_empty()).then(|| {
        Finding::warn(
            "the vfio-pci driver is not loaded, so SPDK has no drive".to_owned(),
            format!("modprobe {USERSPACE}"),
        )
    });
    let binding = drives.iter().filter(|_| survey.config.is_some()).filter_map(|(drive, _)| {
        let driver = drive.driver.as_ref().filter(|&driver| (driver == USERSPACE) != survey.wants_spdk())?;
        let found =
            format!("drive {} is bound to {driver}, which the config's backend cannot use", drive.name);
        Some(Finding::fail(found, format!("nvmerail host setup -c {}", survey.config_file())))
    });
    let findings =
        hardware.or(module).map(|finding| finding.fails_if(survey.wants_spdk())).into_iter().chain(binding);
    let otherwise = seen(
        !drives.is_empty(),
        "the IOMMU is on, and vfio-pci is loaded",
        "there is no NVMe drive to hand to it",
    );
    conclude("vfio", findings, otherwise)
}

fn crc(survey: &Survey<'_>) -> Vec<Check> {
    let names = |has: bool| {
        let which = survey.process.crc.iter().filter(|(_, own)| *own == has);
        which.map(|(name, _)| *name).collect::<Vec<_>>().join(" and ")
    };
    let finding = Some(names(false)).filter(|lacking| !lacking.is_empty()).map(|lacking| {
        let fix = "virt-xml GUEST --edit --cpu host-passthrough  # on the hypervisor; a real CPU this old needs replacing";
        Finding::fail(format!("the CPU lacks {lacking}, so the CRC runs from tables, many times slower"), fix.to_owned())
    });
    let otherwise = seen(!survey.process.crc.is_empty(), names(true), "none are used on this kind of CPU");
    conclude("crc_instructions", finding, otherwise)
}
