//! One operation as Python describes it, and its result as Python takes it.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::exception;
use crate::memory::{Registered, new_bytes};
use nvmerail_client::{Buffer, Condition, Error, Expiry, Operation, Outcome, Version};

/// The fields of `_plans.Request`.
pub type Fields<'py> = (
    u8,
    Bound<'py, PyBytes>,
    Vec<Bound<'py, PyAny>>,
    Option<usize>,
    u64,
    u64,
    bool,
    Option<u64>,
    Option<u64>,
    bool,
);

const GET: u8 = 0;
const PUT: u8 = 1;
const DELETE: u8 = 2;
const STAT: u8 = 3;
const TOUCH: u8 = 4;

pub fn condition(if_absent: bool, if_version: Option<u64>) -> Condition {
    match if_version {
        Some(number) => Condition::IfVersion(Version::from_u64(number)),
        None if if_absent => Condition::IfAbsent,
        None => Condition::Always,
    }
}

pub fn expiry(ttl_ms: Option<u64>) -> Expiry {
    ttl_ms.map_or(Expiry::Never, |time| Expiry::After(Duration::from_millis(time)))
}

pub struct Request {
    kind: u8,
    pub key: Vec<u8>,
    pub is_a_registered_read: bool,
    buffers: Vec<Buffer>,
    range: (u64, u64),
    condition: Condition,
    expiry: Expiry,
    is_pinned: bool,
    /// What a read into new bytes fills.
    bytes: Option<Py<PyBytes>>,
}

impl Request {
    pub fn new(
        (kind, key, views, new_len, offset, length, if_absent, if_version, ttl_ms, is_pinned): Fields<'_>,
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
            expiry: expiry(ttl_ms),
            is_pinned,
            bytes,
        })
    }

    /// It takes the buffers, so call it once.
    pub fn operation(&mut self) -> Operation<'_> {
        let (key, buffers) = (&self.key, std::mem::take(&mut self.buffers));
        let operation = match self.kind {
            GET => Operation::get_vectored(key, buffers).range(self.range.0, self.range.1),
            PUT if self.is_pinned => Operation::put_vectored(key, buffers).pinned(),
            PUT => Operation::put_vectored(key, buffers),
            DELETE => Operation::delete(key),
            STAT => Operation::stat(key),
            TOUCH => Operation::touch(key),
            _ => Operation::expire(key, self.expiry),
        };
        operation.only(self.condition).expiring(self.expiry)
    }

    /// The fields of `_plans.Outcome`, or an exception that has not been raised.
    pub fn answer<'py>(self, py: Python<'py>, result: Result<Outcome, Error>) -> PyResult<Bound<'py, PyAny>> {
        match result {
            Ok(Outcome { version, size, len, lifetime, .. }) => {
                let ttl = lifetime.and_then(|own| own.ttl()).map(|left| left.as_secs_f64());
                Ok((version.to_u64(), size, len, self.bytes, ttl).into_pyobject(py)?.into_any())
            }
            Err(error) => exception(py, &error),
        }
    }
}
