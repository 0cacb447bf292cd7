//! A client's verbs objects, held so that another thread can destroy them while the client is idle.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use nvmerail_sys::host::fork::NotInherited;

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

struct Shared<T> {
    objects: Option<T>,
    is_released: bool,
}

impl<T: Release> Evict for Mutex<Shared<T>> {
    fn evict(&self) -> bool {
        // Under the lock, so that the holder cannot free memory that is still registered.
        let mut shared = self.lock();
        if let Some(objects) = shared.objects.take() {
            shared.is_released = objects.release();
        }
        shared.is_released
    }
}

pub struct Lease<T: Release> {
    shared: NotInherited<Arc<Mutex<Shared<T>>>>,
    evicted: Arc<OwnedFd>,
}

impl<T: Release> Lease<T> {
    pub fn new(objects: T, evicted: Arc<OwnedFd>) -> Self {
        Self {
            shared: NotInherited::new(Arc::new(Mutex::new(Shared {
                objects: Some(objects),
                is_released: false,
            }))),
            evicted,
        }
    }

    pub fn handle(&self) -> Weak<dyn Evict> {
        Arc::<Mutex<Shared<T>>>::downgrade(&self.shared)
    }

    pub fn get(&self) -> io::Result<MappedMutexGuard<'_, T>> {
        MutexGuard::try_map(self.shared.lock(), |shared| shared.objects.as_mut()).map_err(|_| lost())
    }

    /// Readable once the objects have been taken away.
    pub fn evicted(&self) -> BorrowedFd<'_> {
        self.evicted.as_fd()
    }

    pub fn end(&self) -> bool {
        self.shared.evict()
    }
}

impl<T: Release> Drop for Lease<T> {
    fn drop(&mut self) {
        if !self.shared.is_inherited() {
            self.end();
        }
    }
}

pub fn lost() -> io::Error {
    io::Error::other("the RDMA NIC was removed or has failed; check `rdma link`")
}
