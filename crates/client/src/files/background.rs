//! A thread that runs the operations of one file.
//!
//! Whoever reads or writes a file may block on a pipe for any time, and a node disconnects a client that leaves
//! its transfers unattended.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::pipeline::INTERRUPT_INTERVAL;
use crate::{Client, Completion, Error, ErrorKind, Operation};
use nvmerail_proto::os_error::spawning;
use nvmerail_sys::host::wake::Waker;

const CHORE_INTERVAL: Duration = Duration::from_secs(1);

/// An operation, and its key.
type Task = (Operation<'static>, Vec<u8>);

/// Dropping it cancels the operations that are in flight, and waits for their end.
pub struct Background {
    tasks: Option<Sender<Task>>,
    completions: Receiver<Result<Completion, Error>>,
    waker: Arc<Waker>,
    thread: Option<JoinHandle<Client>>,
}

impl Background {
    /// The thread has connections of its own, and calls `chore` once a second.
    pub fn start(
        client: &Client,
        mut chore: impl FnMut(&mut Client) -> Result<(), Error> + Send + 'static,
    ) -> Result<Self, Error> {
        let mut client = client.try_clone_for_a_file()?;
        let ((tasks, asked), (report, completions)) = (mpsc::channel::<Task>(), mpsc::channel());
        let waker = Arc::clone(&client.routes.dialing.waker);
        let run = move || {
            let (next, mut due) = (Cell::new(Err(TryRecvError::Empty)), Instant::now() + CHORE_INTERVAL);
            let has_news = || {
                let news = next.replace(Err(TryRecvError::Empty));
                let news = if news.is_ok() { news } else { asked.try_recv() };
                let is_any = !matches!(news, Err(TryRecvError::Empty));
                next.set(news);
                is_any
            };
            loop {
                client.drive(Some(due), |routes| has_news() || !routes.done.pipelined.is_empty());
                match next.replace(Err(TryRecvError::Empty)) {
                    Ok((operation, key)) => client.submit(Operation { key: &key, ..operation }),
                    Err(TryRecvError::Empty) => {}
                    Err(TryRecvError::Disconnected) => break,
                }
                // The receiver outlives this thread.
                std::iter::from_fn(|| client.poll()).for_each(|done| _ = report.send(Ok(done)));
                if Instant::now() >= due {
                    if let Err(error) = chore(&mut client) {
                        _ = report.send(Err(error));
                    }
                    due = Instant::now() + CHORE_INTERVAL;
                }
            }
            client.cancel(|_| true);
            while client.wait().is_some() {}
            client
        };
        let thread = std::thread::Builder::new().name("nvmerail-file".to_owned()).spawn(run);
        let thread = thread.map_err(|cause| {
            Error::new(ErrorKind::Memory, format!("cannot start a thread {}", spawning(&cause)))
        })?;
        Ok(Self { tasks: Some(tasks), completions, waker, thread: Some(thread) })
    }

    pub fn submit(&self, operation: Operation<'_>) {
        let Operation { op, key, buffers, is_vectored, offset, length, condition, retention, tag, shard } =
            operation;
        let owned = Operation {
            op,
            key: &[],
            buffers,
            is_vectored,
            offset,
            length,
            condition,
            retention,
            tag,
            shard,
        };
        let sent = self.tasks.as_ref().is_some_and(|tasks| tasks.send((owned, key.to_vec())).is_ok());
        assert!(sent, "the thread runs until it is stopped");
        self.waker.wake();
    }

    /// Waits for the next completion, or for a chore's error, unless the caller's own client is interrupted.
    pub fn wait(&self, caller: &mut Client) -> Result<Completion, Error> {
        while !caller.is_interrupted() {
            match self.completions.recv_timeout(INTERRUPT_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return received.expect("the thread runs until it is stopped"),
            }
        }
        Err(Error::cancelled())
    }

    /// Returns its client the first time, once nothing is in flight.
    pub fn stop(&mut self) -> Option<Client> {
        self.tasks = None;
        self.waker.wake();
        self.thread.take()?.join().ok()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop();
    }
}
