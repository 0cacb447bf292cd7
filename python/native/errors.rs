//! Turning the client's errors, and the signals that come during a call, into exceptions.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;

use nvmerail_client::Error;

thread_local! {
    /// What a signal handler has raised during the call that this thread is in.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    /// That of the `Cancellation` under which this thread runs.
    static CANCELLED: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
}

/// Interrupts the calls of a thread that gets no signals.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Cancellation(Arc<AtomicBool>);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn run<'py>(&self, work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        CANCELLED.set(Some(Arc::clone(&self.0)));
        let result = work.call0();
        CANCELLED.set(None);
        result
    }
}

pub fn is_cancelled() -> bool {
    CANCELLED.with_borrow(|flag| flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)))
}

pub fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let found = error.found().map(|found| (found.version.to_u64(), found.size));
    py.import("nvmerail._errors")?
        .call_method1("make", (format!("{:?}", error.kind()), error.to_string(), found))
}

/// Runs Python's signal handlers. Once one has raised, it says so until the call ends.
pub fn is_interrupted() -> bool {
    let is_main_thread = || rustix::thread::gettid() == rustix::process::getpid();
    if RAISED.with_borrow(Option::is_none) && is_main_thread() {
        RAISED.set(Python::try_attach(|py| py.check_signals().err()).flatten());
    }
    RAISED.with_borrow(Option::is_some) || is_cancelled()
}

/// Runs `work` without the GIL. What a signal handler raises meanwhile takes the place of its result.
pub fn without_gil<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
    let result = py.detach(work);
    RAISED.take().map_or(Ok(()), Err)?;
    result.or_else(|error| Err(PyErr::from_value(exception(py, &error)?)))
}
