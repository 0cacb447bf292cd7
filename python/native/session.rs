//! The blocking calls. Each borrows a client that is idle, so threads never wait for each other.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::{is_cancelled, is_interrupted, without_gil};
use crate::files::File;
use crate::memory::{Registered, export, new_bytes};
use crate::request::{Request, condition};
use nvmerail_client::{Client, Error, ErrorKind, Options, RdmaConfig, Token};

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// So many reads leave while Python still makes the rest of their batch. The GIL is held meanwhile, so they must not
/// have to wait for room or for a registration.
const READS_AHEAD: usize = 2;

/// A key, its version and its size.
type Listed = (Vec<u8>, u64, u64);

struct Clients {
    /// It is never used, so it has no connection.
    prototype: Client,
    idle: Vec<Client>,
}

#[pyclass(frozen)]
pub struct Session {
    /// `None` once it is closed.
    clients: Mutex<Option<Clients>>,
    pub registered: Registered,
}

/// The first connection blocks, so another thread makes it while this one answers signals.
fn connect(url: String, options: Options) -> Result<Client, Error> {
    let (report, connected) = mpsc::channel();
    let thread =
        std::thread::Builder::new().spawn(move || _ = report.send(Client::connect_with(&url, options)));
    thread.map_err(|cause| Error::new(ErrorKind::Memory, format!("cannot start a thread ({cause})")))?;
    loop {
        match connected.recv_timeout(SIGNAL_INTERVAL) {
            Ok(connected) => return connected,
            Err(mpsc::RecvTimeoutError::Timeout) if !is_interrupted() => {}
            Err(_) => return Err(Error::new(ErrorKind::Cancelled, "connecting was given up")),
        }
    }
}

impl Session {
    /// One with no operation in flight.
    pub fn take_client(&self, py: Python<'_>) -> PyResult<Client> {
        let taken = self
            .clients
            .lock()
            .as_mut()
            .map(|clients| clients.idle.pop().map_or_else(|| clients.prototype.try_clone(), Ok));
        let taken = taken.ok_or_else(|| PyValueError::new_err("the client is closed; make a new one"))?;
        taken.or_else(|error| without_gil(py, || Err(error)))
    }

    pub fn with_client<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Client) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        // A short call would end before the client has asked.
        if is_cancelled() {
            return without_gil(py, || Err(Error::new(ErrorKind::Cancelled, "the call was cancelled")));
        }
        self.work_with(py, self.take_client(py)?, work)
    }

    fn work_with<T: Send>(
        &self,
        py: Python<'_>,
        mut client: Client,
        work: impl FnOnce(&mut Client) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        client.interrupt_when(is_interrupted);
        let result = without_gil(py, || work(&mut client));
        if let Some(clients) = &mut *self.clients.lock() {
            clients.idle.push(client);
        }
        result
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python<'_>,
        url: String,
        token_file: Option<PathBuf>,
        timeout: Duration,
        workers: usize,
        nics: Vec<String>,
        traffic_class: Option<u8>,
    ) -> PyResult<Self> {
        let clients = without_gil(py, || {
            let token = token_file
                .map(Token::from_file)
                .transpose()
                .map_err(|error| Error::new(ErrorKind::Invalid, error.to_string()))?;
            let mut rdma = RdmaConfig::default();
            rdma.traffic_class = traffic_class;
            let first = connect(
                url,
                Options::new().token(token).timeout(timeout).workers(workers).nics(nics).rdma(rdma),
            )?;
            Ok(Clients { prototype: first.try_clone()?, idle: vec![first] })
        })?;
        Ok(Self { clients: Mutex::new(Some(clients)), registered: Registered::default() })
    }

    fn close(&self, py: Python<'_>) {
        let (clients, registered) = (self.clients.lock().take(), self.registered.remove(py, None));
        py.detach(|| drop((clients, registered)));
    }

    fn register(&self, view: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, buffer) = (view.py(), export(view)?);
        if self.registered.covers(py, &buffer).is_none() {
            self.with_client(py, |client| client.register(&buffer))?;
            self.registered.add(py, buffer);
        }
        Ok(())
    }

    fn unregister(&self, view: &Bound<'_, PyAny>) -> PyResult<()> {
        self.registered.remove(view.py(), Some(&export(view)?));
        Ok(())
    }

    fn run<'py>(&self, source: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, mut requests, mut ahead) = (source.py(), Vec::new(), 0);
        let mut client = self.take_client(py)?;
        let taken = source.try_iter().and_then(|mut source| {
            source.try_for_each(|fields| {
                let mut request = Request::new(fields?.extract()?, &self.registered)?;
                if ahead == requests.len() && ahead < READS_AHEAD && request.is_a_registered_read {
                    client.call_ahead(ahead as u64, request.operation());
                    ahead += 1;
                }
                requests.push(request);
                Ok(())
            })
        });
        // Those that have left must end in any case.
        let end = if taken.is_ok() { requests.len() } else { ahead };
        let rest = requests[ahead..end].iter_mut().map(Request::operation);
        let all = self.work_with(py, client, |client| Ok(client.call_rest(ahead as u64, rest)))?;
        taken?;
        requests.into_iter().zip(all).map(|(request, done)| request.answer(py, done.result)).collect()
    }

    fn list_page(&self, py: Python<'_>, prefix: &[u8], cursor: u64) -> PyResult<(Vec<Listed>, Option<u64>)> {
        let page = self.with_client(py, |client| client.list_page(prefix, cursor, usize::MAX))?;
        Ok((
            page.entries.into_iter().map(|entry| (entry.key, entry.version.to_u64(), entry.size)).collect(),
            page.next,
        ))
    }

    fn open(&self, py: Python<'_>, key: &[u8]) -> PyResult<Option<File>> {
        Ok(self.with_client(py, |client| client.open(key))?.map(File))
    }

    fn read_into(&self, file: &File, offset: u64, view: &Bound<'_, PyAny>, length: usize) -> PyResult<usize> {
        let mut buffer = self.registered.buffer_of(view)?;
        drop(buffer.split_off(length.min(buffer.size())));
        self.with_client(view.py(), |client| client.read_into(&file.0, offset, buffer))
    }

    fn read(&self, py: Python<'_>, file: &File, offset: u64, length: u64) -> PyResult<Py<PyBytes>> {
        let range = without_gil(py, || file.0.range(offset, length))?;
        let (bytes, buffer) = new_bytes(py, (range.end - range.start).try_into()?)?;
        self.with_client(py, |client| client.read_into(&file.0, offset, buffer)).map(|_| bytes)
    }

    fn remove(&self, py: Python<'_>, key: &[u8], if_version: Option<u64>) -> PyResult<bool> {
        Ok(self.with_client(py, |client| client.remove(key, condition(false, if_version)))?.is_some())
    }

    fn copy(&self, py: Python<'_>, file: &File, to: &[u8]) -> PyResult<()> {
        self.with_client(py, |client| client.copy(&file.0, to).map(drop))
    }

    fn rename(&self, py: Python<'_>, file: &File, to: &[u8]) -> PyResult<()> {
        self.with_client(py, |client| client.rename(&file.0, to).map(drop))
    }
}
