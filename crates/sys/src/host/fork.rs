//! Telling what this process has made from what it has inherited through `fork`.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made something. Unlike a process id, it costs no system call to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Creator(u32);

impl Creator {
    pub fn this_process() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static COUNTING: Once = Once::new();
        // SAFETY: the handler only changes an atomic, which a child may do at any time.
        COUNTING.call_once(|| assert_eq!(unsafe { libc::pthread_atfork(None, None, Some(count_fork)) }, 0));
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_this_process(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A value that only its creator drops, since a child that did would destroy what its parent still uses.
pub struct NotInherited<T>(ManuallyDrop<T>, Creator);

impl<T> NotInherited<T> {
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value), Creator::this_process())
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.1.is_this_process()
    }
}

impl<T> Deref for NotInherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for NotInherited<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for NotInherited<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this is the only place that drops it.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}
