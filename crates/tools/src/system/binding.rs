//! Moving an NVMe controller from one driver to another.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use nvmerail_sys::host::nvme::{Controller, Kind, folder_of};
use nvmerail_sys::host::{PciAddress, attribute, in_use, vfio};

pub const KERNEL: &str = "nvme";
pub const USERSPACE: &str = "vfio-pci";
/// The kernel's driver finds a controller's namespaces in the background.
const SCAN_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub driver: Option<String>,
    /// The only driver that may take it.
    pub driver_override: Option<String>,
}

fn file(address: PciAddress, name: &str) -> PathBuf {
    folder_of(address).join(name)
}

impl Binding {
    pub fn to(driver: &str) -> Self {
        Self { driver: Some(driver.to_owned()), driver_override: Some(driver.to_owned()) }
    }

    pub fn of(controller: &Controller) -> Self {
        let driver_override = attribute(file(controller.address, "driver_override"));
        Self {
            driver: controller.driver.clone(),
            driver_override: driver_override.filter(|name| name != "(null)"),
        }
    }

    /// If the new driver does not take it, it goes back to the old one.
    pub fn apply(&self, address: PciAddress) -> io::Result<()> {
        let controller = Controller::at(address).ok_or(io::ErrorKind::NotFound)?;
        let before = Self::of(&controller);
        if before.driver != self.driver {
            self.driver.as_deref().map_or(Ok(()), load_driver)?;
            // The caller's own look may be a while ago.
            user_of(&controller)
                .map_or(Ok(()), |user| Err(io::Error::other(format!("it is now in use: {user}"))))?;
        }
        self.switch(address).inspect_err(|_| drop(before.switch(address)))
    }

    fn switch(&self, address: PciAddress) -> io::Result<()> {
        let (name, driver_now) = (address.to_string(), || Controller::at(address)?.driver);
        let force = |driver: &Option<String>| {
            fs::write(
                file(address, "driver_override"),
                format!("{}\n", driver.as_deref().unwrap_or_default()),
            )
        };
        if driver_now() != self.driver {
            force(&self.driver)?;
            if driver_now().is_some() {
                fs::write(file(address, "driver/unbind"), &name)?;
            }
            if self.driver.is_some() {
                fs::write("/sys/bus/pci/drivers_probe", &name)?;
            }
            let deadline = Instant::now() + SCAN_LIMIT;
            while self.driver.as_deref() == Some(KERNEL) && !is_scanned(address) && Instant::now() < deadline
            {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        force(&self.driver_override)?;
        match driver_now() == self.driver {
            true => Ok(()),
            false => Err(io::Error::other("the driver did not take it; see the kernel's log")),
        }
    }
}

fn is_scanned(address: PciAddress) -> bool {
    let namespaces = Controller::at(address).map_or_else(Vec::new, |controller| controller.namespaces());
    !namespaces.is_empty() && namespaces.iter().all(|namespace| namespace.device.exists())
}

fn load_driver(driver: &str) -> io::Result<()> {
    let is_loaded = || Path::new("/sys/bus/pci/drivers").join(driver).exists();
    if !is_loaded() {
        // Whether it ran matters less than whether the driver is there now.
        let _ = Command::new("modprobe").args(["--", driver]).stdout(Stdio::null()).status();
    }
    is_loaded().then_some(()).ok_or_else(|| io::Error::other(format!("`modprobe {driver}` did not load it")))
}

/// Says who would lose the controller, or any of its namespaces, if it were unbound.
pub fn user_of(controller: &Controller) -> Option<String> {
    match controller.driver.as_deref()? {
        KERNEL => {
            let of_namespace =
                controller.namespaces().iter().find_map(|namespace| user_of_namespace(&namespace.device));
            of_namespace
                .or_else(|| in_use::process_with_open(&[(Kind::Character, controller.device_number()?)]))
        }
        USERSPACE => vfio::user_of(controller.address),
        other => Some(format!("bound to {other}, which does not show its users")),
    }
}

fn user_of_namespace(device: &Path) -> Option<String> {
    // Only opening it shows a mount. A user without root cannot, but cannot unbind it either.
    let is_barred =
        |error: &io::Error| matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied);
    let barred =
        fs::File::open(device).err().filter(|error| is_barred(error) && rustix::process::geteuid().is_root());
    let user = barred.map(|error| format!("perhaps mounted, since it cannot be opened to see ({error})"));
    Some(format!("{} is {}", device.display(), user.or_else(|| in_use::user_of(device))?))
}
