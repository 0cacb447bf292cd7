//! The calls for an event loop. None of them waits.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::{AsRawFd, RawFd};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::without_gil;
use crate::request::{Fields, Request};
use crate::session::Session;
use nvmerail_client::Client;

/// With its tag.
type Answer<'py> = (u64, Bound<'py, PyAny>);

/// It belongs to the thread of one loop.
#[pyclass]
pub struct Pipeline {
    session: Py<Session>,
    /// The lock only makes it `Sync`.
    client: Mutex<Client>,
    requests: HashMap<u64, Request>,
    /// The tags of those that wait for room on a connection.
    waiting: VecDeque<u64>,
}

#[pymethods]
impl Pipeline {
    #[new]
    fn new(py: Python<'_>, session: Py<Session>) -> PyResult<Self> {
        let mut client = session.get().take_client(py)?;
        // The loop runs the signal handlers itself.
        client.interrupt_when(|| false);
        Ok(Self { session, client: client.into(), requests: HashMap::new(), waiting: VecDeque::new() })
    }

    /// Tags them with `first` and the numbers that follow.
    fn submit(&mut self, first: u64, requests: Vec<Fields<'_>>) -> PyResult<()> {
        let registered = &self.session.get().registered;
        let requests = requests
            .into_iter()
            .map(|fields| Request::new(fields, registered))
            .collect::<PyResult<Vec<_>>>()?;
        self.waiting.extend((first..).take(requests.len()));
        self.requests.extend((first..).zip(requests));
        Ok(())
    }

    /// Returns the answers that have come, and the descriptor to wait for before the next call.
    fn poll<'py>(&mut self, py: Python<'py>) -> PyResult<(Vec<Answer<'py>>, RawFd)> {
        let (client, requests, waiting) = (self.client.get_mut(), &mut self.requests, &mut self.waiting);
        let (all, descriptor) = without_gil(py, || {
            let all = Vec::from_iter(std::iter::from_fn(|| client.poll()));
            while let Some(&tag) = waiting.front()
                && let Some(request) =
                    requests.get_mut(&tag).filter(|request| client.has_room_for(&request.key))
            {
                client.submit(request.operation().tag(tag));
                waiting.pop_front();
            }
            Ok((all, client.descriptor()?.as_raw_fd()))
        })?;
        let answer = |done: nvmerail_client::Completion| {
            let request = requests.remove(&done.tag).expect("each tag completes once");
            Ok((done.tag, request.answer(py, done.result)?))
        };
        Ok((all.into_iter().map(answer).collect::<PyResult<_>>()?, descriptor))
    }

    /// Forgets those that have not begun, and returns their tags.
    fn withdraw(&mut self, tags: HashSet<u64>) -> Vec<u64> {
        let (withdrawn, others): (Vec<_>, Vec<_>) = self.waiting.iter().partition(|tag| tags.contains(tag));
        self.waiting = others.into();
        withdrawn.iter().for_each(|tag| _ = self.requests.remove(tag));
        withdrawn
    }

    fn cancel(&mut self, tags: HashSet<u64>) {
        self.client.get_mut().cancel(|tag| tags.contains(&tag));
    }
}
