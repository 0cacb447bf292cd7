//! Attaching to controllers, choosing namespaces, and keeping their admin queues polled.

use std::ffi::CString;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::shim::{self, Api, NamespaceInfo, RawController};
use crate::config::{DriveName, SpdkConfig};
use crate::device::DeviceError;
use crate::device::locate::{Location, choose_namespace};
use crate::limits::PAGE;

const ADMIN_POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Handle(pub NonNull<RawController>);

// SAFETY: SPDK guards every controller call that we make with the controller's own lock.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub struct Controller {
    pub api: &'static Api,
    pub handle: Handle,
    transport_id: String,
    /// Without it, keep-alives stop and a fabrics target drops us.
    admin_poller: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Controller {
    fn attach(api: &'static Api, transport_id: String) -> Option<Self> {
        let text = CString::new(transport_id.as_str()).ok()?;
        // SAFETY: SPDK has started, and the string outlives the call.
        let handle = Handle(NonNull::new(unsafe { (api.attach)(text.as_ptr()) })?);
        let mut controller = Self { api, handle, transport_id, admin_poller: None };
        let (stop, stopped) = mpsc::channel();
        let poll = move || {
            let handle = handle;
            while stopped.recv_timeout(ADMIN_POLL) == Err(RecvTimeoutError::Timeout) {
                // SAFETY: `drop` joins this thread before it detaches.
                // A failed controller shows in the I/O queues, which is where it is handled.
                unsafe { (api.poll_admin)(handle.0.as_ptr()) };
            }
        };
        let thread = std::thread::Builder::new().name("spdk-admin".to_owned()).spawn(poll).ok()?;
        controller.admin_poller = Some((stop, thread));
        Some(controller)
    }

    fn serial(&self) -> String {
        let mut serial = [0; 20];
        // SAFETY: the controller is attached, and the shim writes exactly 20 bytes.
        unsafe { (self.api.serial)(self.handle.0.as_ptr(), &raw mut serial) };
        String::from_utf8_lossy(&serial).trim_matches([' ', '\0']).to_owned()
    }

    fn namespaces(&self) -> Vec<u32> {
        let after = |&previous: &u32| {
            // SAFETY: the controller is attached.
            let id = unsafe { (self.api.next_namespace)(self.handle.0.as_ptr(), previous) };
            (id != 0).then_some(id)
        };
        std::iter::successors(after(&0), after).collect()
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.admin_poller.take() {
            drop(stop);
            let _ = thread.join();
        }
        // SAFETY: every queue holds this controller, so none is left, and the poller has ended.
        unsafe { (self.api.detach)(self.handle.0.as_ptr()) };
    }
}

/// One namespace of an attached controller.
pub struct SpdkDrive {
    pub name: DriveName,
    pub pages: u64,
    pub(super) controller: Arc<Controller>,
    pub(super) namespace: u32,
    pub(super) sector_bytes: usize,
}

impl SpdkDrive {
    fn new(name: &DriveName, controller: Arc<Controller>) -> Result<Self, DeviceError> {
        let ids = controller.namespaces();
        let namespace = ids[choose_namespace(name, &ids)?];
        let mut info = NamespaceInfo::default();
        // SAFETY: the controller is attached, and the namespace is one of its active ones.
        unsafe { (controller.api.namespace_info)(controller.handle.0.as_ptr(), namespace, &raw mut info) };
        let (sector, metadata) = (info.sector_bytes, info.metadata_bytes);
        if metadata != 0 || !PAGE.is_multiple_of(sector as usize) {
            return Err(DeviceError::SectorFormat { drive: name.clone(), sector, metadata });
        }
        let pages = info.sectors * u64::from(sector) / PAGE as u64;
        Ok(Self { name: name.clone(), pages, controller, namespace, sector_bytes: sector as usize })
    }

    pub(super) fn is_on_pci(&self) -> bool {
        !matches!(self.name, DriveName::Fabric { .. })
    }
}

pub fn open(
    config: &SpdkConfig,
    names: &[DriveName],
    locations: &[Location],
) -> Result<Vec<Arc<SpdkDrive>>, DeviceError> {
    let api = shim::start(config, locations.iter().any(|at| matches!(at, Location::Vfio(_))))?;
    // Those that only had their serial number read are detached when this list is dropped.
    let mut attached: Vec<Arc<Controller>> = Vec::new();
    let mut drives: Vec<Arc<SpdkDrive>> = Vec::new();
    for (name, location) in names.iter().zip(locations) {
        let mut refused = false;
        let mut attach = |id: String| {
            let known = attached.iter().find(|known| known.transport_id == id).cloned();
            let controller = known.or_else(|| {
                Controller::attach(api, id).map(Arc::new).inspect(|new| attached.push(Arc::clone(new)))
            });
            refused |= controller.is_none();
            controller
        };
        let is_named = |controller: &Arc<Controller>| match name {
            DriveName::Serial { serial, .. } => controller.serial() == *serial,
            _ => true,
        };
        let found = transport_ids(name, location).into_iter().filter_map(&mut attach).find(is_named);
        let absent = if refused { DeviceError::SpdkAttach } else { DeviceError::Missing };
        let drive = SpdkDrive::new(name, found.ok_or_else(|| absent(name.clone()))?)?;
        let same = |other: &&Arc<SpdkDrive>| {
            Arc::ptr_eq(&other.controller, &drive.controller) && other.namespace == drive.namespace
        };
        if let Some(first) = drives.iter().find(same) {
            return Err(DeviceError::Twice(first.name.to_string(), name.to_string()));
        }
        drives.push(Arc::new(drive));
    }
    Ok(drives)
}

fn transport_ids(name: &DriveName, location: &Location) -> Vec<String> {
    match (name, location) {
        (DriveName::Fabric { host, port, nqn, .. }, _) => {
            let family = if host.contains(':') { "IPv6" } else { "IPv4" };
            vec![format!("trtype:TCP adrfam:{family} traddr:{host} trsvcid:{port} subnqn:{nqn}")]
        }
        (_, Location::Vfio(candidates)) => {
            candidates.iter().map(|address| format!("trtype:PCIe traddr:{address}")).collect()
        }
        _ => Vec::new(),
    }
}
