//! Attaching to controllers, choosing namespaces, and keeping their admin queues polled.

use std::ffi::CString;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::shim::{self, Api, NamespaceInfo, RawController};
use crate::admin::{Admin, AdminCommand, CONTROLLER, IDENTIFY};
use crate::locate::{Location, choose_namespace};
use crate::{DeviceConfig, DeviceError, DriveName, IoError, PageCount, SpdkConfig};
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_sys::host::{PciAddress, cpu, vfio};

const PCI_TRANSPORT: &str = "trtype:PCIe traddr:";
/// Each poll wakes a thread of an idle node, for every drive.
const LONGEST_ADMIN_PAUSE: Duration = Duration::from_secs(1);
/// A keep-alive is due after half of the timeout.
const ADMIN_POLLS_IN_A_TIMEOUT: u32 = 10;
/// How long a controller may take to show that it still answers, before it is detached.
const DETACH_PROBE_LIMIT: Duration = Duration::from_secs(3);

/// SPDK's list of PCI devices has no lock of its own.
static ATTACHING: Mutex<()> = Mutex::new(());

#[derive(Clone, Copy)]
pub struct Handle(pub NonNull<RawController>);

// SAFETY: SPDK guards the calls that we make with the controller's own lock, except for the walk
// over its namespaces, which `Controller::admin_lock` guards.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub struct Controller {
    pub api: &'static Api,
    pub handle: Handle,
    /// Those of the thread that attached it. Its slow work runs there, and not on a worker's.
    pub cpus: Vec<usize>,
    pub timeout: Duration,
    transport_id: String,
    is_lost: Arc<AtomicBool>,
    /// Held to poll the admin queue, which may change the namespaces, and to walk over them.
    pub admin_lock: Arc<Mutex<()>>,
    /// Without it, keep-alives stop and a fabrics target drops us.
    admin_poller: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Controller {
    fn attach(api: &'static Api, transport_id: String, timeout: Duration) -> Option<Self> {
        let text = CString::new(transport_id.as_str()).ok()?;
        let guard = ATTACHING.lock();
        // SAFETY: SPDK has started, and the string outlives the call.
        let raw = unsafe { (api.attach)(text.as_ptr(), narrow(timeout.as_millis())) };
        drop(guard);
        let (handle, is_lost, admin_lock) = (Handle(NonNull::new(raw)?), Arc::default(), Arc::default());
        let mut controller = Self {
            api,
            handle,
            cpus: cpu::allowed().unwrap_or_default(),
            timeout,
            transport_id,
            is_lost: Arc::clone(&is_lost),
            admin_lock: Arc::clone(&admin_lock),
            admin_poller: None,
        };
        let (stop, stopped) = mpsc::channel();
        let poll = move || {
            let (handle, pause) = (handle, LONGEST_ADMIN_PAUSE.min(timeout / ADMIN_POLLS_IN_A_TIMEOUT));
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let _guard = admin_lock.lock();
                // SAFETY: `drop` joins this thread before it detaches.
                if unsafe { (api.poll_admin)(handle.0.as_ptr()) } < 0 {
                    return is_lost.store(true, Ordering::Relaxed);
                }
            }
        };
        let thread = std::thread::Builder::new().name("spdk-admin".to_owned()).spawn(poll).ok()?;
        controller.admin_poller = Some((stop, thread));
        Some(controller)
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::Relaxed)
    }

    /// Fails it with all of its namespaces. Returns whether it can no longer reach our memory.
    pub fn fence(&self) -> bool {
        self.is_lost.store(true, Ordering::Relaxed);
        // SAFETY: the controller is attached.
        unsafe { (self.api.fence)(self.handle.0.as_ptr()) == 0 }
    }

    /// Whether it still carries out admin commands. Several of SPDK's calls would wait long for one that does not.
    pub fn answers_within(&self, limit: Duration) -> bool {
        let identify = AdminCommand { opcode: IDENTIFY, namespace: 0, word_10: CONTROLLER, limit };
        matches!(self.send(identify, &mut [0; PAGE]), Ok(()) | Err(IoError::Nvme(_)))
    }

    fn send(&self, command: AdminCommand, reply: &mut [u8]) -> Result<(), IoError> {
        let (api, controller) = (self.api, self.handle.0.as_ptr());
        let AdminCommand { opcode, namespace, word_10, limit } = command;
        // SAFETY: the controller is attached, and the reply goes to memory of the shim's.
        let sent = unsafe { (api.begin_admin)(controller, opcode, namespace, word_10, narrow(reply.len())) };
        let deadline = Instant::now() + limit;
        // One that never ends is leaked, since the drive may still write to its memory.
        while !sent.is_null() && !self.is_lost() {
            // SAFETY: the command has not been freed yet, and `reply` has the length that it was begun with.
            let status = unsafe {
                let _guard = self.admin_lock.lock();
                (api.poll_admin)(controller);
                (api.end_admin)(sent, reply.as_mut_ptr())
            };
            match status {
                0 => return Ok(()),
                1.. => return Err(IoError::Nvme(narrow(status))),
                _ if Instant::now() > deadline => return Err(IoError::TimedOut),
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Err(IoError::Gone)
    }

    fn serial(&self) -> String {
        let mut serial = [0; 20];
        // SAFETY: the controller is attached, and the shim writes exactly 20 bytes.
        unsafe { (self.api.serial)(self.handle.0.as_ptr(), &raw mut serial) };
        String::from_utf8_lossy(&serial).trim_matches([' ', '\0']).to_owned()
    }

    fn namespaces(&self) -> Vec<u32> {
        let _guard = self.admin_lock.lock();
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
        if !self.answers_within(DETACH_PROBE_LIMIT) {
            self.fence();
        }
        let _guard = ATTACHING.lock();
        // SAFETY: every queue holds this controller, so none is left, and the poller has ended.
        unsafe { (self.api.detach)(self.handle.0.as_ptr()) };
    }
}

/// One namespace of an attached controller.
pub struct SpdkDrive {
    pub name: DriveName,
    pub pages: PageCount,
    pub(super) controller: Arc<Controller>,
    pub(super) namespace: u32,
    pub(super) sector_bytes: usize,
    pub(super) can_deallocate: bool,
}

impl SpdkDrive {
    fn new(name: &DriveName, controller: Arc<Controller>) -> Result<Self, DeviceError> {
        let ids = controller.namespaces();
        let namespace = ids[choose_namespace(name, &ids)?];
        let mut info = NamespaceInfo::default();
        // SAFETY: the controller is attached, and the namespace is one of its active ones.
        unsafe { (controller.api.namespace_info)(controller.handle.0.as_ptr(), namespace, &raw mut info) };
        let (sector, metadata) = (info.sector_bytes, info.metadata_bytes);
        if !info.is_conventional {
            return Err(DeviceError::CommandSet(name.clone()));
        }
        if metadata != 0 || !PAGE.is_multiple_of(sector as usize) {
            return Err(DeviceError::SectorFormat { drive: name.clone(), sector, metadata });
        }
        let pages = PageCount::within(info.sectors * u64::from(sector));
        Ok(Self {
            name: name.clone(),
            pages,
            controller,
            namespace,
            sector_bytes: sector as usize,
            can_deallocate: info.can_deallocate,
        })
    }

    /// `None` over a fabric.
    pub fn pci_address(&self) -> Option<PciAddress> {
        self.controller.transport_id.strip_prefix(PCI_TRANSPORT)?.parse().ok()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.controller, &other.controller) && self.namespace == other.namespace
    }
}

impl Admin for SpdkDrive {
    fn namespace(&self) -> u32 {
        self.namespace
    }

    fn send(&self, command: AdminCommand, reply: &mut [u8]) -> Result<(), IoError> {
        self.controller.send(command, reply)
    }
}

/// SPDK, started, and whether drives on PCIe will reach its memory.
#[derive(Clone, Copy)]
pub struct Environment {
    pub api: &'static Api,
    pub(super) has_pci: bool,
}

/// Opens drives. Namespaces of one controller share it.
pub struct Attacher {
    config: SpdkConfig,
    timeout: Duration,
    has_pci: bool,
    attached: Vec<Weak<Controller>>,
}

impl Attacher {
    pub fn new(config: &DeviceConfig, has_pci: bool) -> Self {
        Self { config: config.spdk.clone(), timeout: config.io_timeout, has_pci, attached: Vec::new() }
    }

    pub fn start(&self) -> Result<Environment, DeviceError> {
        Ok(Environment { api: shim::start(&self.config, self.has_pci)?, has_pci: self.has_pci })
    }

    fn lost_on_pci(&self) -> Option<String> {
        let mut lost = self.attached.iter().filter_map(Weak::upgrade).filter(|known| known.is_lost());
        lost.find_map(|known| known.transport_id.strip_prefix(PCI_TRANSPORT).map(str::to_owned))
    }

    /// A controller that only had its serial number read is detached again at once.
    pub fn open(&mut self, name: &DriveName, location: &Location) -> Result<SpdkDrive, DeviceError> {
        let api = self.start().map_err(|error| why_not_started(name, location, error))?.api;
        check_memlock(name)?;
        let mut absence = DeviceError::Missing(name.clone());
        for (id, address) in transport_ids(name, location) {
            let known = self.attached.iter().filter_map(Weak::upgrade).find(|known| known.transport_id == id);
            let Some(controller) = known.or_else(|| Controller::attach(api, id, self.timeout).map(Arc::new))
            else {
                // A fault of the host's must not pass for a dead drive, or the node would start degraded.
                if absence.is_absence() {
                    absence = why_not_attached(name, address);
                }
                if let Some(lost) = self.lost_on_pci().filter(|_| absence.is_absence() && address.is_some()) {
                    let why = format!(
                        "SPDK attaches to none while it holds the failed controller at {lost}; try again, or restart the node"
                    );
                    absence = DeviceError::SpdkAttach(name.clone(), Some(why));
                }
                continue;
            };
            match name {
                DriveName::Serial { serial, .. } if controller.serial() != *serial => {}
                _ if controller.is_lost() => return Err(DeviceError::SpdkAttach(name.clone(), None)),
                _ => {
                    self.attached.push(Arc::downgrade(&controller));
                    return SpdkDrive::new(name, controller);
                }
            }
        }
        Err(absence)
    }
}

pub(super) fn check_memlock(name: &DriveName) -> Result<(), DeviceError> {
    let why = if matches!(name, DriveName::Fabric { .. }) { None } else { vfio::low_memlock() };
    why.map_or(Ok(()), |why| Err(DeviceError::SpdkAttach(name.clone(), Some(why))))
}

/// With a narrow IOMMU, SPDK fails as if it had no memory.
fn why_not_started(name: &DriveName, location: &Location, error: DeviceError) -> DeviceError {
    let (DeviceError::SpdkStart(_), Location::Vfio(candidates)) = (&error, location) else { return error };
    let obstacle = candidates.iter().copied().find_map(vfio::obstacle);
    obstacle.map_or(error, |why| DeviceError::SpdkAttach(name.clone(), Some(why)))
}

fn why_not_attached(name: &DriveName, address: Option<PciAddress>) -> DeviceError {
    match (name, address.and_then(|address| Some((address, vfio::user_of(address)?)))) {
        (DriveName::Serial { .. }, Some((address, user))) => DeviceError::InUse {
            drive: name.clone(),
            user: format!("it may be the controller at {address}, which is {user}"),
        },
        (_, Some((_, user))) => DeviceError::InUse { drive: name.clone(), user },
        (_, None) => DeviceError::SpdkAttach(name.clone(), address.and_then(vfio::obstacle)),
    }
}

fn transport_ids(name: &DriveName, location: &Location) -> Vec<(String, Option<PciAddress>)> {
    match (name, location) {
        (DriveName::Fabric { host, port, nqn, .. }, _) => {
            let family = if host.contains(':') { "IPv6" } else { "IPv4" };
            vec![(format!("trtype:TCP adrfam:{family} traddr:{host} trsvcid:{port} subnqn:{nqn}"), None)]
        }
        (_, Location::Vfio(candidates)) => {
            candidates.iter().map(|&address| (format!("{PCI_TRANSPORT}{address}"), Some(address))).collect()
        }
        _ => Vec::new(),
    }
}
