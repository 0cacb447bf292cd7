//! An attached controller, whose admin queue is kept polled, and its namespaces.

use std::ffi::CString;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::reservation_queue::ReservationQueue;
use super::shim::{Api, NamespaceInfo, RawController};
use crate::admin::{Admin, AdminCommand, CONTROLLER, IDENTIFY};
use crate::locate::choose_namespace;
use crate::nvme_command::result_of;
use crate::open::Exclusion;
use crate::{DeviceError, DriveName, IoError, PageCount};
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_sys::host::{PciAddress, cpu};

pub const PCI_TRANSPORT: &str = "trtype:PCIe traddr:";
/// Each poll wakes a thread of an idle node, for every drive.
const LONGEST_ADMIN_PAUSE: Duration = Duration::from_secs(1);
/// A keep-alive is due after half of the timeout.
const ADMIN_POLLS_IN_A_TIMEOUT: u32 = 10;
/// How long a controller may take to show that it still answers, before it is detached.
const DETACH_PROBE_LIMIT: Duration = Duration::from_secs(3);

/// SPDK's list of PCI devices has no lock of its own. A silent target must not hold this one.
fn lock_if_pci(transport_id: &str) -> Option<MutexGuard<'static, ()>> {
    static PCI_DEVICES: Mutex<()> = Mutex::new(());
    transport_id.starts_with(PCI_TRANSPORT).then(|| PCI_DEVICES.lock())
}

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
    pub transport_id: String,
    is_lost: Arc<AtomicBool>,
    /// Held to poll the admin queue, which may change the namespaces, and to walk over them.
    pub admin_lock: Arc<Mutex<()>>,
    /// Without it, keep-alives stop and a fabrics target drops us.
    admin_poller: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Controller {
    pub fn attach(api: &'static Api, transport_id: String, timeout: Duration) -> Option<Self> {
        let text = CString::new(transport_id.as_str()).ok()?;
        let guard = lock_if_pci(&transport_id);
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
                0.. => return result_of(status),
                _ if Instant::now() > deadline => return Err(IoError::TimedOut),
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Err(IoError::Gone)
    }

    pub fn serial(&self) -> String {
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
        let detaching = {
            let _guard = lock_if_pci(&self.transport_id);
            // SAFETY: every queue holds this controller, so none is left, and the poller has ended.
            unsafe { (self.api.begin_detach)(self.handle.0.as_ptr()) }
        };
        // The lock is free in between, so that controllers shut down side by side.
        let is_over = || {
            let _guard = lock_if_pci(&self.transport_id);
            // SAFETY: `detaching` stays valid until this call returns anything else.
            unsafe { (self.api.end_detach)(detaching) != -libc::EAGAIN }
        };
        while !detaching.is_null() && !is_over() {
            std::thread::sleep(Duration::from_millis(1));
        }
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
    pub(super) has_volatile_cache: bool,
    pub exclusion: Exclusion,
}

impl Drop for SpdkDrive {
    fn drop(&mut self) {
        // Its thread must be out of SPDK before the process ends.
        if self.exclusion.renewer.get().is_some_and(|renewer| !renewer.release()) {
            self.controller.fence();
        }
    }
}

impl SpdkDrive {
    pub(super) fn new(name: &DriveName, controller: Arc<Controller>) -> Result<Self, DeviceError> {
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
            has_volatile_cache: info.has_volatile_cache,
            exclusion: Exclusion::default(),
        })
    }

    pub fn reservation_queue(&self) -> Result<ReservationQueue, DeviceError> {
        ReservationQueue::open(self)
    }

    /// A target takes commands from a broken connection until it misses the keep-alives, which NVMe
    /// allows twice their timeout for.
    pub fn late_write_window(&self) -> Duration {
        let is_cut_off = self.pci_address().is_none() && self.controller.is_lost();
        if is_cut_off { 2 * self.controller.timeout } else { Duration::ZERO }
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
