//! A SET's large value, on its way from the stream into the buffers that the worker offers.
//!
//! Options follow the value, so the last buffer is held back until they are known. Until then the
//! SET can still be cancelled.

use std::collections::VecDeque;

use super::Refusal;
use crate::{Fetch, Sink};
use nvmerail_proto::wire::Request;
use nvmerail_sys::memory::Slice;

pub struct Upload {
    /// The bytes that are still in the stream.
    pub left: usize,
    /// Why the worker has no request for it. Its bytes are then passed over.
    pub refusal: Option<Refusal>,
    /// Its options, once it has all come and waits for an EXEC.
    pub queued: Option<Request<'static>>,
    fetches: VecDeque<Fetch>,
    /// Of the first.
    filled: usize,
}

impl Upload {
    pub fn new(len: usize, refusal: Option<Refusal>) -> Self {
        Self { left: len, refusal, queued: None, fetches: VecDeque::new(), filled: 0 }
    }

    pub fn offer(&mut self, fetch: Fetch) {
        self.fetches.push_back(fetch);
    }

    pub fn holds_memory(&self) -> bool {
        !self.fetches.is_empty()
    }

    pub fn slices(&mut self) -> impl Iterator<Item = &mut Slice> {
        self.fetches.iter_mut().map(|fetch| &mut fetch.into)
    }

    /// Where the stream's next bytes belong. It is empty until the worker has memory for them.
    pub fn unfilled(&mut self) -> &mut [u8] {
        self.fetches.front_mut().map_or(&mut [], |fetch| &mut fetch.into.bytes_mut()[self.filled..])
    }

    pub fn note_filled(&mut self, count: usize, sink: &mut dyn Sink) {
        (self.filled, self.left) = (self.filled + count, self.left - count);
        if self.left > 0
            && self.unfilled().is_empty()
            && let Some(Fetch { tag, into, .. }) = self.fetches.pop_front()
        {
            self.filled = 0;
            sink.fetched(tag, Some(into));
        }
    }

    /// Lets the SET go ahead. All of its bytes have come.
    pub fn finish(self, options: &Request<'_>, sink: &mut dyn Sink) {
        for Fetch { tag, into, .. } in self.fetches {
            sink.restrict(tag, options.condition, options.retention);
            sink.fetched(tag, Some(into));
        }
    }

    /// A SET that is not given one of its buffers back fails.
    pub fn cancel(&mut self, sink: &mut dyn Sink) {
        self.fetches.drain(..).for_each(|fetch| sink.fetched(fetch.tag, None));
    }
}
