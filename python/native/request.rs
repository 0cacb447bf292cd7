//! One operation as Python describes it, and its result as Python takes it.

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::exception;
use crate::memory::{Registered, new_bytes};
use nvmerail_client::{Buffer, Condition, Error, Operation, Outcome, Version};

/// The fields of `_plans.Request`.
pub type Fields<'py> =
    (u8, Bound<'py, PyBytes>, Vec<Bound<'py, PyAny>>, Option<usize>, u64, u64, bool, Option<u64>);

const GET: u8 = 0;
const PUT: u8 = 1;
const DELETE: u8 = 2;
const STAT: u8 = 3;

pub fn condition(if_absent: bool, if_version: Option<u64>) -> Condition {
    match if_version {
        Some(number) => Condition::IfVersion(Version::from_u64(number)),
        None if if_absent => Condition::IfAbsent,
        None => Condition::Always,
    }
}

pub struct Request {
    kind: u8,
    pub key: Vec<u8>,
    pub is_a_registered_read: bool,
    buffers: Vec<Buffer>,
    range: (u64, u64),
    condition: Condition,
    /// What a read into new bytes fills.
    bytes: Option<Py<PyBytes>>,
}

impl Request {
    pub fn new(
        (kind, key, views, new_len, offset, length, if_absent, if_version): Fields<'_>,
        registered: &Registered,
    ) -> PyResult<Self> {
        let mut buffers =
            views.iter().map(|view| registered.buffer_of(view)).collect::<PyResult<Vec<_>>>()?;
        let (bytes, fresh) = new_len.map(|len| new_bytes(key.py(), len)).transpose()?.unzip();
        buffers.extend(fresh);
        Ok(Self {
            is_a_registered_read: kind == GET
                && buffers.iter().all(|buffer| registered.covers(key.py(), buffer).is_some()),
            kind,
            key: key.as_bytes().to_vec(),
            buffers,
            range: (offset, length),
            condition: condition(if_absent, if_version),
            bytes,
        })
    }

    /// It takes the buffers, so call it once.
    pub fn operation(&mut self) -> Operation<'_> {
        let (key, buffers) = (&self.key, std::mem::take(&mut self.buffers));
        let operation = match self.kind {
            GET => Operation::get_vectored(key, buffers).range(self.range.0, self.range.1),
            PUT => Operation::put_vectored(key, buffers),
            DELETE => Operation::delete(key),
            STAT => Operation::stat(key),
            _ => Operation::touch(key),
        };
        operation.only(self.condition)
    }

    /// The fields of `_plans.Outcome`, or an exception that has not been raised.
    pub fn answer<'py>(self, py: Python<'py>, result: Result<Outcome, Error>) -> PyResult<Bound<'py, PyAny>> {
        match result {
            Ok(Outcome { version, size, len, .. }) => {
                Ok((version.to_u64(), size, len, self.bytes).into_pyobject(py)?.into_any())
            }
            Err(error) => exception(py, &error),
        }
    }
}
