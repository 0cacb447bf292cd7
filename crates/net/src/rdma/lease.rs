//! A client's verbs objects, held so that another thread can destroy them while the client is idle.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

pub trait Release: Send + Sized + 'static {
    /// Destroys the objects. `true` means that the NIC can no longer touch memory through them.
    fn release(self) -> bool {
        true
    }
}

pub trait Evict: Send + Sync {
    /// Returns what [`Release::release`] said, now or before.
    fn evict(&self) -> bool;
}

struct Slot<T> {
    objects: Option<T>,
    is_released: bool,
}

impl<T: Release> Evict for Mutex<Slot<T>> {
    fn evict(&self) -> bool {
        // Under the lock, so that the holder cannot free memory that is still registered.
        let mut slot = self.lock();
        if let Some(objects) = slot.objects.take() {
            slot.is_released = objects.release();
        }
        slot.is_released
    }
}

pub struct Lease<T: Release> {
    slot: Arc<Mutex<Slot<T>>>,
    evicted: Arc<OwnedFd>,
}

impl<T: Release> Lease<T> {
    pub fn new(objects: T, evicted: Arc<OwnedFd>) -> Self {
        Self { slot: Arc::new(Mutex::new(Slot { objects: Some(objects), is_released: false })), evicted }
    }

    pub fn handle(&self) -> Weak<dyn Evict> {
        Arc::<Mutex<Slot<T>>>::downgrade(&self.slot)
    }

    pub fn get(&self) -> io::Result<MappedMutexGuard<'_, T>> {
        MutexGuard::try_map(self.slot.lock(), |slot| slot.objects.as_mut()).map_err(|_| lost())
    }

    /// Readable once the objects have been taken away.
    pub fn evicted(&self) -> BorrowedFd<'_> {
        self.evicted.as_fd()
    }

    pub fn end(&self) -> bool {
        self.slot.evict()
    }
}

impl<T: Release> Drop for Lease<T> {
    fn drop(&mut self) {
        self.end();
    }
}

pub fn lost() -> io::Error {
    io::Error::other("the RDMA NIC was removed or has failed; check `rdma link`")
}
