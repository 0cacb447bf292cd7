//! Turning the client's errors, and the signals that come during a call, into exceptions.

use std::cell::RefCell;

use pyo3::prelude::*;

use nvmerail_client::Error;

thread_local! {
    /// What a signal handler has raised during the call that this thread is in.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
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
    RAISED.with_borrow(Option::is_some)
}

/// Runs `work` without the GIL. What a signal handler raises meanwhile takes the place of its result.
pub fn without_gil<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
    let result = py.detach(work);
    RAISED.take().map_or(Ok(()), Err)?;
    result.or_else(|error| Err(PyErr::from_value(exception(py, &error)?)))
}
