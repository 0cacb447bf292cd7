//! Replies in RESP2 or RESP3, until the socket takes them.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, IoSlice, Write};

use super::Refusal;
use nvmerail_proto::text::one_line;
use nvmerail_proto::wire::MAX_INLINE;
use nvmerail_sys::memory::Slice;

/// With this much text unsent, no further command begins.
pub const USUAL_BACKLOG: usize = 64 << 10;
/// The same where the memory budget is nearly used up.
pub const SMALL_BACKLOG: usize = 8 << 10;
const PAYLOADS_PER_WRITE: usize = 32;
const WRITE_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct Output {
    pub is_resp3: bool,
    /// The memory budget is nearly used up, so the text is kept short.
    pub is_short_of_memory: bool,
    text: Vec<u8>,
    text_sent: usize,
    /// Each with its place in the text.
    payloads: VecDeque<(usize, Slice)>,
    /// Of the first.
    payload_sent: usize,
}

impl Output {
    fn line(&mut self, mark: char, content: impl Display) {
        // Writing to a `Vec` cannot fail.
        let _ = write!(self.text, "{mark}{content}\r\n");
    }

    pub fn simple(&mut self, text: &'static str) {
        self.line('+', text);
    }

    pub fn error(&mut self, Refusal(text): &Refusal) {
        self.line('-', one_line(text));
    }

    pub fn integer(&mut self, number: impl TryInto<i64>) {
        self.line(':', number.try_into().unwrap_or(i64::MAX));
    }

    pub fn null(&mut self) {
        if self.is_resp3 { self.line('_', "") } else { self.line('$', -1) }
    }

    pub fn array(&mut self, len: usize) {
        self.line('*', len);
    }

    pub fn set(&mut self, len: usize) {
        self.line(if self.is_resp3 { '~' } else { '*' }, len);
    }

    pub fn map(&mut self, pairs: usize) {
        if self.is_resp3 { self.line('%', pairs) } else { self.array(2 * pairs) }
    }

    pub fn bulk(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.begin_bulk(bytes.as_ref().len());
        self.text.extend_from_slice(bytes.as_ref());
        self.end_bulk();
        self
    }

    /// Lines for people, which RESP3 marks as such.
    pub fn document(&mut self, text: &str) {
        if self.is_resp3 {
            self.line('=', format_args!("{}\r\ntxt:{text}", text.len() + 4));
        } else {
            self.bulk(text);
        }
    }

    pub fn begin_bulk(&mut self, len: usize) {
        self.line('$', len);
    }

    /// A small one is copied, which frees its page and joins it to the replies around it.
    pub fn payload(&mut self, slice: Slice) {
        if slice.size() <= MAX_INLINE && !(self.is_short_of_memory && self.backlog() >= SMALL_BACKLOG) {
            self.text.extend_from_slice(slice.bytes());
        } else {
            self.payloads.push_back((self.text.len(), slice));
        }
    }

    pub fn end_bulk(&mut self) {
        self.text.extend_from_slice(b"\r\n");
    }

    pub fn is_empty(&self) -> bool {
        self.backlog() == 0 && self.payloads.is_empty()
    }

    pub fn memory(&self) -> usize {
        self.text.capacity() + self.payloads.capacity() * size_of::<(usize, Slice)>()
    }

    pub fn slices(&mut self) -> impl Iterator<Item = &mut Slice> {
        self.payloads.iter_mut().map(|(_, slice)| slice)
    }

    /// The text alone: the arena bounds the payloads.
    pub fn backlog(&self) -> usize {
        self.text.len() - self.text_sent
    }

    /// Makes one write. Returns how many bytes left, and whether that was all that it offered.
    pub fn write(
        &mut self,
        send: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<(usize, bool)> {
        let mut parts = [IoSlice::new(&[]); 2 * PAYLOADS_PER_WRITE + 1];
        let (mut used, mut offered, mut from, mut skipped) = (0, 0, self.text_sent, self.payload_sent);
        let mut payloads = self.payloads.iter();
        loop {
            let next = payloads.next();
            let text = &self.text[from..next.map_or(self.text.len(), |(place, _)| *place)];
            (parts[used], offered, from) = (IoSlice::new(text), offered + text.len(), from + text.len());
            used += 1;
            let Some((_, slice)) = next.filter(|_| used < parts.len() && offered < WRITE_BYTES) else {
                break;
            };
            let bytes = &slice.bytes()[std::mem::take(&mut skipped)..];
            (parts[used], offered) = (IoSlice::new(bytes), offered + bytes.len());
            used += 1;
        }
        let count = send(&parts[..used])?;
        self.forget(count);
        Ok((count, count == offered))
    }

    fn forget(&mut self, mut count: usize) {
        while let Some((place, slice)) = self.payloads.front() {
            let text = count.min(place - self.text_sent);
            let payload = (count - text).min(slice.size() - self.payload_sent);
            (self.text_sent, self.payload_sent) = (self.text_sent + text, self.payload_sent + payload);
            count -= text + payload;
            if self.payload_sent < slice.size() {
                break;
            }
            self.payload_sent = 0;
            self.payloads.pop_front();
        }
        self.text_sent += count;
        if self.text_sent >= self.backlog() {
            self.text.drain(..self.text_sent);
            self.payloads.iter_mut().for_each(|(place, _)| *place -= self.text_sent);
            self.text_sent = 0;
        }
    }

    /// Returns whether it is down to its usual size.
    pub fn shrink(&mut self) -> bool {
        // The commands in flight may add that much beyond the usual backlog.
        const USUAL_CAPACITY: usize = 16 * USUAL_BACKLOG;
        if self.text.len() <= USUAL_BACKLOG {
            self.text.shrink_to(if self.is_short_of_memory { SMALL_BACKLOG } else { USUAL_CAPACITY });
        }
        self.text.capacity() <= USUAL_CAPACITY
    }
}
