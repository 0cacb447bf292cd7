//! Moving the config's drives to the driver that a backend needs, and putting them back.

use std::time::{Duration, Instant};

use crate::system::binding::{self, Binding, KERNEL, USERSPACE};
use crate::{ToolError, host};
use nvmerail_device::{self as device, DriveName};
use nvmerail_node::config::Config;
use nvmerail_proto::config::{Backend, Pages};
use nvmerail_sys::host::hugepages::Pool;
use nvmerail_sys::host::nvme::Controller;
use nvmerail_sys::host::{PciAddress, vfio};
use nvmerail_sys::memory::{HUGE_1G, HUGE_2M};

/// A process that has ended keeps a drive until its last I/O has, and udev opens new ones in passing.
const RELEASE_WAIT: Duration = Duration::from_secs(5);

struct Drive {
    name: DriveName,
    address: PciAddress,
    before: Binding,
}

/// Dropping it puts the drives back, should [`restore`](Self::restore) not be reached.
pub struct Drivers {
    drives: Vec<Drive>,
    has_moved: bool,
}

fn refusal(problem: String) -> Result<(), ToolError> {
    Err(ToolError::Wrong(problem))
}

/// Whether there are enough of them shows only when SPDK starts.
fn check_spdk_pages(pages: Pages) -> Result<(), ToolError> {
    let is_reserved = |page_bytes| Pool { page_bytes, numa_node: None }.total() > Some(0);
    let fix = match pages {
        Pages::Small | Pages::Transparent => "choose the pages auto, 2m or 1g",
        Pages::Huge1G if !is_reserved(HUGE_1G) => "reserve some of 1 GiB, or choose the pages auto",
        _ if is_reserved(HUGE_2M) || pages != Pages::Huge2M && is_reserved(HUGE_1G) => return Ok(()),
        _ => "reserve some, as with `sysctl vm.nr_hugepages=1024`",
    };
    refusal(format!("SPDK needs reserved hugepages for drives on PCIe; {fix}"))
}

impl Drive {
    fn wait_until_free(&self) -> Result<(), ToolError> {
        let deadline = Instant::now() + RELEASE_WAIT;
        while let Some(user) = Controller::at(self.address).and_then(|found| binding::user_of(&found)) {
            if Instant::now() > deadline {
                return refusal(format!("drive {} is in use: {user}; release it first", self.name));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// `auto` follows the driver that the drive had.
    fn binding_for(&self, backend: Backend) -> Binding {
        let wanted = Binding::to(if backend == Backend::Spdk { USERSPACE } else { KERNEL });
        if backend == Backend::Auto || wanted.driver == self.before.driver {
            self.before.clone()
        } else {
            wanted
        }
    }

    fn bind(&self, to: &Binding) -> Result<(), ToolError> {
        let now = Controller::at(self.address).map(|found| Binding::of(&found));
        if now.as_ref() == Some(to) {
            return Ok(());
        }
        self.wait_until_free()?;
        let driver = to.driver.as_deref().unwrap_or("no driver");
        to.apply(self.address)
            .or_else(|cause| refusal(format!("cannot move drive {} to {driver} ({cause})", self.name)))
    }
}

impl Drivers {
    /// Refuses a drive that is in use.
    pub fn survey(config: &Config) -> Result<Self, ToolError> {
        let found = host::controllers_of(config).map_err(ToolError::failed)?;
        let drive = |(name, found): (_, Controller)| Drive {
            name,
            address: found.address,
            before: Binding::of(&found),
        };
        let drives: Vec<_> = found.into_iter().map(drive).collect();
        drives.iter().try_for_each(Drive::wait_until_free)?;
        Ok(Self { drives, has_moved: false })
    }

    /// Whether the drives can be given to the config's backend. It changes nothing.
    pub fn check(&self, config: &Config) -> Result<(), ToolError> {
        let is_spdk = config.backend == Backend::Spdk;
        if is_spdk {
            if let Some(path) = config.drives().find(|drive| matches!(drive, DriveName::Path(_))) {
                return refusal(format!(
                    "SPDK cannot use the path {path}; name NVMe drives by pci: or serial:"
                ));
            }
            device::probe_shim(&config.spdk).map_err(ToolError::failed)?;
        }
        let ours: Vec<_> = self.drives.iter().map(|drive| drive.address).collect();
        for Drive { name, address, .. } in
            self.drives.iter().filter(|drive| drive.binding_for(config.backend) != drive.before)
        {
            if !rustix::process::geteuid().is_root() {
                return refusal(format!("moving drive {name} to another driver needs root; use sudo"));
            }
            if let Some(why) = vfio::unfit(*address, &ours).filter(|_| is_spdk) {
                return refusal(format!("SPDK could not use drive {name}: {why}"));
            }
        }
        let is_for_spdk =
            |drive: &Drive| drive.binding_for(config.backend).driver.as_deref() == Some(USERSPACE);
        if self.drives.iter().any(is_for_spdk) { check_spdk_pages(config.memory.pages) } else { Ok(()) }
    }

    pub fn give_to(&mut self, backend: Backend) -> Result<(), ToolError> {
        self.has_moved |= self.drives.iter().any(|drive| drive.binding_for(backend) != drive.before);
        self.drives.iter().try_for_each(|drive| drive.bind(&drive.binding_for(backend)))
    }

    /// One drive that cannot go back does not keep the others from it.
    pub fn restore(&mut self) -> Result<(), ToolError> {
        let has_moved = std::mem::take(&mut self.has_moved);
        let failures =
            self.drives.iter().filter(|_| has_moved).filter_map(|drive| drive.bind(&drive.before).err());
        match failures.map(|error| error.to_string()).collect::<Vec<_>>().join("; ") {
            failures if failures.is_empty() => Ok(()),
            failures => refusal(format!(
                "not every drive is back with its driver: {failures}. `nvmerail host setup` binds those that are still on the bus"
            )),
        }
    }
}

impl Drop for Drivers {
    fn drop(&mut self) {
        self.restore().unwrap_or_else(|error| tracing::error!("{error}"));
    }
}
