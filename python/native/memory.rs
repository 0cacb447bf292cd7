//! Python's memory as the client's buffers.
//!
//! Invariant: a buffer holds its object's export, so Python can neither free nor move the bytes while a NIC may touch them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;

use parking_lot::Mutex;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use nvmerail_client::Buffer;

fn span(start: *const u8, len: usize) -> Range<usize> {
    start.addr()..start.addr() + len
}

pub fn export(view: &Bound<'_, PyAny>) -> PyResult<Buffer> {
    let export = PyUntypedBuffer::get(view)?;
    if !export.is_c_contiguous() {
        return Err(PyValueError::new_err("the buffer is not contiguous"));
    }
    let start = NonNull::new(export.buf_ptr().cast()).unwrap_or(NonNull::dangling());
    // SAFETY: the export keeps these bytes valid. As with any use of the buffer protocol without the GIL, other
    // threads must leave them alone meanwhile, and the documentation says so.
    Ok(unsafe { Buffer::from_raw_parts(start, export.len_bytes(), !export.readonly(), export) })
}

/// A new `bytes` for a read to fill, which Python code must not see before that has ended.
pub fn new_bytes(py: Python<'_>, len: usize) -> PyResult<(Py<PyBytes>, Buffer)> {
    // SAFETY: a null pointer asks for an object whose bytes are still to be written. The buffer holds a reference to
    // it, and the client reads only what has been written.
    unsafe {
        let object = pyo3::ffi::PyBytes_FromStringAndSize(std::ptr::null(), len.try_into()?);
        let bytes = Bound::from_owned_ptr_or_err(py, object)?.cast_into::<PyBytes>()?.unbind();
        let start = NonNull::new_unchecked(pyo3::ffi::PyBytes_AsString(object).cast());
        Ok((bytes.clone_ref(py), Buffer::from_raw_parts(start, len, true, bytes)))
    }
}

/// The memory that stays registered, so that any part of it moves with no further system call.
#[derive(Default)]
pub struct Registered(Mutex<Vec<Buffer>>);

impl Registered {
    pub fn add(&self, _: Python<'_>, buffer: Buffer) {
        self.0.lock().push(buffer);
    }

    /// Returns them, since dropping one can run Python code, which must not find the lock held.
    pub fn remove(&self, _: Python<'_>, like: Option<&Buffer>) -> Vec<Buffer> {
        let place = |buffer: &Buffer| span(buffer.address(), buffer.size());
        self.0.lock().extract_if(.., |buffer| like.is_none_or(|like| place(like) == place(buffer))).collect()
    }

    pub fn covers(&self, _: Python<'_>, part: &Buffer) -> Option<Buffer> {
        let wanted = span(part.address(), part.size());
        self.0.lock().iter().find_map(|whole| {
            let has = span(whole.address(), whole.size());
            let may_do_as_much = whole.region().is_writable() || !part.region().is_writable();
            (has.start <= wanted.start && wanted.end <= has.end && may_do_as_much)
                // SAFETY: nothing reads or writes through the registered buffer itself.
                .then(|| unsafe { whole.alias(wanted.start - has.start..wanted.end - has.start) })
        })
    }

    pub fn buffer_of(&self, view: &Bound<'_, PyAny>) -> PyResult<Buffer> {
        let own = export(view)?;
        Ok(self.covers(view.py(), &own).unwrap_or(own))
    }
}
