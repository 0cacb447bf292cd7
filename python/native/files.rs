//! Files of any size.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::memory::export;
use crate::request::{condition, expiry};
use crate::session::Session;
use nvmerail_client::FileWriter;
use nvmerail_sys::host::fork::NotInherited;

#[pyclass(frozen)]
pub struct File(pub nvmerail_client::File);

#[pymethods]
impl File {
    #[getter]
    fn version(&self) -> u64 {
        self.0.stat().version.to_u64()
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.stat().size
    }
}

#[pyclass]
pub struct Writer {
    session: Py<Session>,
    /// The lock only makes it `Sync`. `None` once it has ended.
    writer: NotInherited<parking_lot::Mutex<Option<FileWriter>>>,
}

impl Writer {
    fn open_writer(
        writer: &mut NotInherited<parking_lot::Mutex<Option<FileWriter>>>,
    ) -> PyResult<&mut Option<FileWriter>> {
        if writer.is_inherited() {
            return Err(PyValueError::new_err(
                "this file was opened before the process forked; open it again",
            ));
        }
        Some(writer.get_mut())
            .filter(|writer| writer.is_some())
            .ok_or_else(|| PyValueError::new_err("the file is closed"))
    }
}

#[pymethods]
impl Writer {
    #[new]
    fn new(
        session: Py<Session>,
        key: &[u8],
        if_absent: bool,
        if_version: Option<u64>,
        ttl_ms: Option<u64>,
        pin: bool,
    ) -> Self {
        let writer = FileWriter::new(key, condition(if_absent, if_version)).expiring(expiry(ttl_ms));
        Self { session, writer: NotInherited::new(Some(if pin { writer.pinned() } else { writer }).into()) }
    }

    fn write(&mut self, view: &Bound<'_, PyAny>) -> PyResult<()> {
        let (bytes, writer) =
            (export(view)?, Self::open_writer(&mut self.writer)?.as_mut().expect("it is open"));
        self.session.get().with_client(view.py(), |client| writer.copy_from(client, &bytes[..]))
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<u64> {
        let writer = Self::open_writer(&mut self.writer)?.take().expect("it is open");
        Ok(self.session.get().with_client(py, |client| writer.finish(client))?.version.to_u64())
    }

    fn discard(&mut self, py: Python<'_>) {
        let writer = Self::open_writer(&mut self.writer).ok().and_then(Option::take);
        py.detach(|| drop(writer));
    }
}
