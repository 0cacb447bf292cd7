//! The simple calls. Each copies through one registered buffer and waits for its own operation.

use std::time::Duration;

use crate::operation::check_value_size;
use crate::{
    Buffer, Client, Condition, Error, ErrorKind, Expiry, File, Lifetime, Operation, Outcome, Stat, Version,
};
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_VALUE, narrow};
use nvmerail_proto::slots::Slot;
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{LIST_BY_SLOT, LIST_WHAT_IS_LEFT, Listed, Op, Replacement, Resize, ResizePlan};

/// A staging buffer larger than this is given back to the system after its call.
const KEPT_STAGING: usize = 16 * CHUNK;

/// What a read returned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Value {
    /// The value, or the range of it that was asked for.
    pub bytes: Vec<u8>,
    /// The version that they are from.
    pub version: Version,
    /// The size of the whole value.
    pub size: u64,
}

/// One key of a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The key.
    pub key: Vec<u8>,
    /// Its value's version.
    pub version: Version,
    /// Its value's size.
    pub size: u64,
}

/// One page of a listing. It may be empty although more follow.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// In no particular order.
    pub entries: Vec<Entry>,
    /// The cursor of the next page; `None` at the end.
    pub next: Option<u64>,
}

/// Turns "not found" into `None`.
pub(super) fn optional<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// For a change to a node's drives, which it may have carried out all the same.
fn unknown_if_cut(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Connection | ErrorKind::TimedOut => {
            Error::new(ErrorKind::OutcomeUnknown, format!("outcome unknown ({error}); see `nvmerail status`"))
        }
        _ => error,
    }
}

impl Client {
    /// Stores a value. Once this returns, the value survives a power cut.
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: &[u8]) -> Result<Version, Error> {
        self.put_if(key, value, Condition::Always)
    }

    /// Stores a value if `condition` holds.
    pub fn put_if(
        &mut self,
        key: impl AsRef<[u8]>,
        value: &[u8],
        condition: Condition,
    ) -> Result<Version, Error> {
        self.put_with(key, value, |put| put.only(condition))
    }

    /// Stores a value with the options that `refine` gives its [`Operation`].
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// # let scaffold = nvmerail_node::Scaffold::new().drive_size(32 << 20).listen(["tcp://127.0.0.1:0".parse()?]);
    /// # let node = nvmerail_node::Node::start(&scaffold.create(directory.path())?)?;
    /// # let mut client = nvmerail_client::Client::connect(&node.addresses()[0].to_string())?;
    /// # use {nvmerail_client::Expiry, std::time::Duration};
    /// let hour = Duration::from_secs(3600);
    /// client.put_with("session", b"state", |put| put.expiring(Expiry::After(hour)).pinned())?;
    /// assert!(client.lifetime("session")?.unwrap().ttl().is_some_and(|left| left <= hour));
    /// client.expire("session", Expiry::Never)?;
    /// assert_eq!(client.lifetime("session")?.unwrap().ttl(), None);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn put_with(
        &mut self,
        key: impl AsRef<[u8]>,
        value: &[u8],
        refine: impl FnOnce(Operation<'_>) -> Operation<'_>,
    ) -> Result<Version, Error> {
        check_value_size(value.len() as u64)?;
        let mut buffer = self.staging(value.len())?;
        buffer[..value.len()].copy_from_slice(value);
        let operation = refine(Operation::put(key.as_ref(), buffer, value.len()));
        self.call_staged(operation, |outcome, _| Ok(outcome.version))
    }

    /// Reads a whole value; `None` if the key has none.
    pub fn get(&mut self, key: impl AsRef<[u8]>) -> Result<Option<Value>, Error> {
        self.get_range(key, 0, u64::MAX)
    }

    /// Reads `length` bytes from `offset` on, or as many as there are.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// # let scaffold = nvmerail_node::Scaffold::new().drive_size(32 << 20).listen(["tcp://127.0.0.1:0".parse()?]);
    /// # let node = nvmerail_node::Node::start(&scaffold.create(directory.path())?)?;
    /// # let mut client = nvmerail_client::Client::connect(&node.addresses()[0].to_string())?;
    /// client.put("letters", b"abcdef")?;
    /// let tail = client.get_range("letters", 4, 100)?.unwrap();
    /// assert_eq!((&tail.bytes[..], tail.size), (&b"ef"[..], 6));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn get_range(
        &mut self,
        key: impl AsRef<[u8]>,
        offset: u64,
        length: u64,
    ) -> Result<Option<Value>, Error> {
        self.get_range_if(key, offset, length, Condition::Always)
    }

    /// Reads a range if `condition` holds. A `length` of `u64::MAX` reads to the end.
    pub fn get_range_if(
        &mut self,
        key: impl AsRef<[u8]>,
        offset: u64,
        length: u64,
        condition: Condition,
    ) -> Result<Option<Value>, Error> {
        let mut needed = 0;
        loop {
            let operation =
                Operation::get_range(key.as_ref(), offset, length, self.staging(needed)?).only(condition);
            let capacity = operation.capacity();
            let read = self.call_staged(operation, |Outcome { version, size, .. }, bytes| {
                Ok(Value { bytes: bytes.to_vec(), version, size })
            });
            if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::InParts) {
                match self.open(&key)? {
                    Some(file) if file.is_in_parts() => {
                        return self.get_parts(&file, offset, length, condition).map(Some);
                    }
                    _ => continue,
                }
            }
            let too_small = read.as_ref().err().filter(|error| error.kind() == ErrorKind::BufferTooSmall);
            match too_small.and_then(Error::found) {
                Some(found) if capacity < MAX_VALUE => {
                    let wanted: usize =
                        narrow(found.size.saturating_sub(offset).min(length).min(MAX_VALUE as u64));
                    // Doubling ends the race with a writer whose value keeps growing.
                    needed = wanted.max(2 * capacity).min(MAX_VALUE);
                }
                _ => return optional(read),
            }
        }
    }

    fn get_parts(
        &mut self,
        file: &File,
        offset: u64,
        length: u64,
        condition: Condition,
    ) -> Result<Value, Error> {
        file.check(condition)?;
        let (range, Stat { version, size }, mut bytes) =
            (file.range(offset, length)?, file.stat(), Vec::new());
        bytes.try_reserve_exact(narrow(range.end - range.start)).map_err(|_| {
            Error::new(
                ErrorKind::Memory,
                format!("a file of {} does not fit in memory; read it in pieces", Size(size)),
            )
        })?;
        self.read(file, offset, length, |piece| {
            bytes.extend_from_slice(piece);
            Ok::<_, Error>(())
        })?;
        Ok(Value { bytes, version, size })
    }

    /// Removes a key for good. Returns whether it had a value.
    pub fn delete(&mut self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        self.delete_if(key, Condition::Always)
    }

    /// Removes a key if `condition` holds.
    pub fn delete_if(&mut self, key: impl AsRef<[u8]>, condition: Condition) -> Result<bool, Error> {
        Ok(optional(self.call(Operation::delete(key.as_ref()).only(condition)).result)?.is_some())
    }

    /// A value's version and size, without reading the drive.
    pub fn stat(&mut self, key: impl AsRef<[u8]>) -> Result<Option<Stat>, Error> {
        Ok(optional(self.call(Operation::stat(key.as_ref())).result)?.map(Stat::from))
    }

    /// The same, and counts as a use, so that a cache keeps the value for a read that is to follow.
    pub fn touch(&mut self, key: impl AsRef<[u8]>) -> Result<Option<Stat>, Error> {
        Ok(optional(self.call(Operation::touch(key.as_ref())).result)?.map(Stat::from))
    }

    /// When a value expires, and whether it is pinned; `None` if the key has none.
    pub fn lifetime(&mut self, key: impl AsRef<[u8]>) -> Result<Option<Lifetime>, Error> {
        Ok(optional(self.call(Operation::stat(key.as_ref())).result)?.and_then(|outcome| outcome.lifetime))
    }

    /// Changes when a value expires, without rewriting it. Returns whether the key had one.
    pub fn expire(&mut self, key: impl AsRef<[u8]>, expiry: Expiry) -> Result<bool, Error> {
        Ok(optional(self.call(Operation::expire(key.as_ref(), expiry)).result)?.is_some())
    }

    /// The keys of all shards that start with `prefix`, in no particular order.
    ///
    /// A key that exists throughout appears exactly once, even while slots move. Others may or may not. A drive or a node
    /// that is down ends the listing with an error.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// # let scaffold = nvmerail_node::Scaffold::new().drive_size(32 << 20).listen(["tcp://127.0.0.1:0".parse()?]);
    /// # let node = nvmerail_node::Node::start(&scaffold.create(directory.path())?)?;
    /// # let mut client = nvmerail_client::Client::connect(&node.addresses()[0].to_string())?;
    /// client.put("fruit/pear", b"green")?;
    /// client.put("tool/saw", b"sharp")?;
    /// let fruit = client.list("fruit/").collect::<Result<Vec<_>, _>>()?;
    /// assert_eq!((fruit.len(), &fruit[0].key[..]), (1, &b"fruit/pear"[..]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn list(&mut self, prefix: impl AsRef<[u8]>) -> Listing<'_> {
        Listing {
            client: self,
            prefix: prefix.as_ref().to_vec(),
            entries: Vec::new().into_iter(),
            next: Some(0),
        }
    }

    /// One page of about `limit` keys at most. The first has cursor 0. A cursor outlives restarts and moves.
    pub fn list_page(&mut self, prefix: impl AsRef<[u8]>, cursor: u64, limit: usize) -> Result<Page, Error> {
        let slot = Slot::at_cursor(cursor & !LIST_WHAT_IS_LEFT).ok_or_else(|| {
            Error::new(ErrorKind::Invalid, format!("{cursor} is no cursor; start the listing again from 0"))
        })?;
        // A member knows best where its slots end. Any other node has the same for as long as it runs.
        let (flag, last) = match self.routes.cluster.version {
            Some(_) => (LIST_BY_SLOT, Slot::LAST),
            None => (0, self.end_of_range(slot)),
        };
        let operation = Operation::list(prefix.as_ref(), cursor | flag, self.staging(0)?);
        let operation = Operation { length: limit as u64, ..operation };
        let mut page = self.call_staged(operation, |outcome, bytes| {
            let entry = |found: Listed<'_>| Entry {
                key: found.key.to_vec(),
                version: found.version,
                size: found.size.into(),
            };
            let listed = Listed::decode_all(bytes).map_err(Error::unreadable)?.into_iter();
            let entries = listed.filter(|found| Slot::of(found.key) <= last).map(entry).collect();
            let next = Some(outcome.size).filter(|&next| next > 0 && Slot::at_cursor(next) <= Some(last));
            Ok(Page { entries, next: next.or(last.next().map(Slot::cursor)) })
        })?;
        // A listing has too few bits for the size of a large file.
        let large = Vec::from_iter(page.entries.extract_if(.., |entry| entry.size == u64::from(u32::MAX)));
        for (entry, done) in
            large.iter().zip(self.call_all(large.iter().map(|entry| Operation::stat(&entry.key))))
        {
            let found = optional(done.result)?;
            page.entries.extend(found.map(|Outcome { version, size, .. }| Entry {
                key: entry.key.clone(),
                version,
                size,
            }));
        }
        Ok(page)
    }

    /// The keys of the drives and nodes that do serve, and errors that name the others.
    #[doc(hidden)]
    pub fn list_what_is_left(&mut self, prefix: &[u8]) -> (Vec<Entry>, Vec<Error>) {
        let (mut entries, mut gaps) = (Vec::new(), Vec::new());
        self.list_what_is_left_of(|_| true, prefix, &mut gaps, |entry| entries.push(entry));
        (entries, gaps)
    }

    fn end_of_range(&self, slot: Slot) -> Slot {
        let unassigned = || self.map().unassigned().run_from(slot).map_or(slot.0, |run| *run.end());
        Slot(self.map().range_of(slot).map_or_else(unassigned, |(range, _)| *range.end()))
    }

    /// The same for the slots of the shards that `is_wanted` picks.
    pub(super) fn list_what_is_left_of(
        &mut self,
        is_wanted: impl Fn(usize) -> bool,
        prefix: &[u8],
        gaps: &mut Vec<Error>,
        mut each: impl FnMut(Entry),
    ) {
        let (mut next, mut has_gaps) = (Some(0), Vec::new());
        while let Some((cursor, slot)) = next.zip(next.and_then(Slot::at_cursor)) {
            let (shard, after) =
                (self.map().shard_for(slot), self.end_of_range(slot).next().map(Slot::cursor));
            let leave = if has_gaps.contains(&shard) { LIST_WHAT_IS_LEFT } else { 0 };
            next = match is_wanted(shard).then(|| self.list_page(prefix, cursor | leave, usize::MAX)) {
                None => after,
                Some(Ok(page)) => {
                    page.entries.into_iter().for_each(&mut each);
                    page.next
                }
                Some(Err(error)) => {
                    let is_news = gaps.iter().all(|known| known.to_string() != error.to_string());
                    gaps.extend(is_news.then_some(error));
                    has_gaps.push(shard);
                    if leave == 0 { next } else { after }
                }
            };
        }
    }

    /// Has the node begin to add or remove a drive.
    #[doc(hidden)]
    pub fn resize(&mut self, order: &Resize, limit: Duration) -> Result<ResizePlan, Error> {
        let (order, buffer) = (serde_json::json!(order).to_string(), self.staging(0)?);
        let usual = std::mem::replace(&mut self.routes.timeout, limit);
        let operation = Operation::new(Op::Resize, order.as_bytes(), Some(buffer));
        let plan =
            self.call_staged(operation, |_, bytes| serde_json::from_slice(bytes).map_err(Error::unreadable));
        self.routes.timeout = usual;
        plan.map_err(unknown_if_cut)
    }

    /// Has the node put an empty drive in a failed one's position, and returns that position.
    #[doc(hidden)]
    pub fn replace_drive(&mut self, replacement: &Replacement, limit: Duration) -> Result<usize, Error> {
        let ((offset, length), usual) =
            (replacement.fields(), std::mem::replace(&mut self.routes.timeout, limit));
        let done = self.call(Operation {
            offset,
            length,
            ..Operation::new(Op::Replace, replacement.drive.as_bytes(), None)
        });
        self.routes.timeout = usual;
        done.result.map(|outcome| narrow(outcome.size)).map_err(unknown_if_cut)
    }

    pub(super) fn staging(&mut self, len: usize) -> Result<Buffer, Error> {
        match self.staging.take().filter(|buffer| buffer.len() >= len.max(1)) {
            Some(buffer) => Ok(buffer),
            None if len > KEPT_STAGING => Ok(self.buffers(1, len)?.remove(0)),
            None => Ok(self.buffers(1, len.max(BLOCK).next_power_of_two())?.remove(0)),
        }
    }

    pub(super) fn call_staged<T>(
        &mut self,
        operation: Operation<'_>,
        read: impl FnOnce(Outcome, &[u8]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let done = self.call(operation);
        let bytes = done.buffer.as_deref().unwrap_or_default();
        let result = done.result.and_then(|outcome| read(outcome, &bytes[..outcome.len]));
        self.staging = done.buffer.filter(|buffer| buffer.len() <= KEPT_STAGING);
        result
    }
}

/// The iterator of [`Client::list`]. It ends after its first error.
#[derive(Debug)]
pub struct Listing<'a> {
    client: &'a mut Client,
    prefix: Vec<u8>,
    entries: std::vec::IntoIter<Entry>,
    next: Option<u64>,
}

impl Iterator for Listing<'_> {
    type Item = Result<Entry, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(entry) = self.entries.next() {
                return Some(Ok(entry));
            }
            match self.client.list_page(&self.prefix, self.next.take()?, usize::MAX) {
                Ok(page) => (self.entries, self.next) = (page.entries.into_iter(), page.next),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
