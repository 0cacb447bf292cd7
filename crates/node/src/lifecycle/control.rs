//! Starting threads that stop together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use super::error::Cause;
use nvmerail_sys::host::wake::{Waker, Watch};

/// What all of a node's threads watch.
#[derive(Default)]
pub(super) struct Control {
    stopping: AtomicBool,
    wakers: Mutex<Vec<Arc<Waker>>>,
}

/// However a thread ends, the others must not go on without it.
pub(super) struct StopOnDrop(Arc<Control>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Control {
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.wakers.lock().iter().for_each(|waker| waker.wake());
    }

    pub fn stop_on_drop(self: &Arc<Self>) -> StopOnDrop {
        StopOnDrop(Arc::clone(self))
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// One that a stop wakes.
    pub fn new_waker(&self) -> Result<Arc<Waker>, Cause> {
        Waker::new()
            .map(Arc::new)
            .inspect(|waker| self.wakers.lock().push(Arc::clone(waker)))
            .map_err(Cause::Descriptor)
    }

    /// A stop cuts it short.
    pub fn pause(&self, waker: &Waker, pause: Duration) {
        waker.prepare();
        if !self.is_stopping() {
            waker.sleep(Watch::default(), pause);
        }
    }
}

pub(super) fn spawn(
    name: String,
    control: &Arc<Control>,
    run: impl FnOnce(&Control) + Send + 'static,
) -> Result<JoinHandle<()>, Cause> {
    let guard = control.stop_on_drop();
    std::thread::Builder::new().name(name).spawn(move || run(&{ guard }.0)).map_err(Cause::Thread)
}

/// Does `work` at once, and again after each pause, until the stop.
pub(super) fn spawn_periodic(
    name: &str,
    control: &Arc<Control>,
    pause: Duration,
    mut work: impl FnMut() + Send + 'static,
) -> Result<JoinHandle<()>, Cause> {
    let waker = control.new_waker()?;
    spawn(name.to_owned(), control, move |control| {
        while !control.is_stopping() {
            work();
            control.pause(&waker, pause);
        }
    })
}
