//! What the pipelined interface takes and gives back.

use crate::{Buffer, Condition, Error, ErrorKind, Expiry, Lifetime, Version};
use nvmerail_proto::limits::{MAX_KEY, MAX_VALUE, narrow};
use nvmerail_proto::parts::PartList;
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{Op, Retention, Segment};
use nvmerail_sys::memory::BufferList;

/// One operation for [`Client::submit`](super::Client::submit).
#[derive(Debug)]
#[must_use]
pub struct Operation<'a> {
    pub(super) op: Op,
    pub(super) key: &'a [u8],
    pub(super) buffers: BufferList,
    pub(super) is_vectored: bool,
    pub(super) offset: u64,
    pub(super) length: u64,
    pub(super) condition: Condition,
    pub(super) retention: Retention,
    pub(super) tag: u64,
    /// For one that has no key to choose its shard.
    pub(super) shard: Option<usize>,
}

impl<'a> Operation<'a> {
    #[doc(hidden)]
    pub fn new(op: Op, key: &'a [u8], buffer: Option<Buffer>) -> Self {
        Self {
            op,
            key,
            buffers: buffer.into(),
            is_vectored: false,
            offset: 0,
            length: u64::MAX,
            condition: Condition::Always,
            retention: Retention::default(),
            tag: 0,
            shard: None,
        }
    }

    /// Reads the whole value into the start of `buffer`.
    pub fn get(key: &'a [u8], buffer: Buffer) -> Self {
        Self::new(Op::Get, key, Some(buffer))
    }

    /// Reads `length` bytes from `offset` on, or as many as there are, into the start of `buffer`.
    pub fn get_range(key: &'a [u8], offset: u64, length: u64, buffer: Buffer) -> Self {
        Self::get(key, buffer).range(offset, length)
    }

    /// Reads the whole value into these buffers, filling each before the next. They come back in
    /// [`Completion::buffers`].
    pub fn get_vectored(key: &'a [u8], buffers: Vec<Buffer>) -> Self {
        Self { buffers: BufferList(buffers.into()), is_vectored: true, ..Self::new(Op::Get, key, None) }
    }

    /// Makes a read take only `length` bytes from `offset` on, or as many as there are.
    pub fn range(self, offset: u64, length: u64) -> Self {
        if self.op == Op::Get { Self { offset, length, ..self } } else { self }
    }

    /// Stores all of these buffers, one after another, as one value. They come back in [`Completion::buffers`].
    pub fn put_vectored(key: &'a [u8], buffers: Vec<Buffer>) -> Self {
        let gathered = Self::get_vectored(key, buffers);
        Self { op: Op::Put, length: gathered.buffers.size() as u64, ..gathered }
    }

    /// Stores the first `len` bytes of `buffer`.
    pub fn put(key: &'a [u8], buffer: Buffer, len: usize) -> Self {
        Self { length: len as u64, ..Self::new(Op::Put, key, Some(buffer)) }
    }

    #[doc(hidden)]
    pub fn put_part_list(key: &'a [u8], list: &PartList) -> Self {
        let value = list.encode();
        Self { op: Op::PutPartList, ..Self::put(key, value.to_vec().into(), value.len()) }
    }

    /// Stores the record or a part of an upload.
    #[doc(hidden)]
    pub fn put_upload(key: &'a [u8], buffer: Buffer, len: usize) -> Self {
        Self { op: Op::PutUpload, ..Self::put(key, buffer, len) }
    }

    /// Fills `buffer` from the memory of a shard.
    #[doc(hidden)]
    pub fn probe(shard: usize, buffer: Buffer) -> Self {
        Self { shard: Some(shard), ..Self::new(Op::Probe, b"", Some(buffer)) }
    }

    /// For a node that is the client of another. It goes to `shard`, and follows no redirect.
    #[doc(hidden)]
    pub fn at(shard: usize, op: Op, key: &'a [u8], offset: u64, buffer: Option<Buffer>) -> Self {
        let length = buffer.as_ref().map_or(0, Buffer::size) as u64;
        Self { shard: Some(shard), offset, length, ..Self::new(op, key, buffer) }
    }

    /// One page of a listing, from the shard that has the cursor's slot.
    #[doc(hidden)]
    pub fn list(prefix: &'a [u8], cursor: u64, buffer: Buffer) -> Self {
        Self { offset: cursor, ..Self::new(Op::List, prefix, Some(buffer)) }
    }

    /// Removes the key.
    pub fn delete(key: &'a [u8]) -> Self {
        Self::new(Op::Delete, key, None)
    }

    /// Finds the value's version, size and [lifetime](Outcome::lifetime).
    pub fn stat(key: &'a [u8]) -> Self {
        Self::new(Op::Stat, key, None)
    }

    /// The same, and counts as a use, so that a cache keeps the value for a read that is to follow.
    pub fn touch(key: &'a [u8]) -> Self {
        Self::new(Op::Touch, key, None)
    }

    /// Changes when the value expires. It keeps its version, and a time that has passed deletes it.
    pub fn expire(key: &'a [u8], expiry: Expiry) -> Self {
        Self::new(Op::Expire, key, None).expiring(expiry)
    }

    /// Has the value that it stores expire. Without this it never does, whatever the old one did.
    pub fn expiring(self, expiry: Expiry) -> Self {
        Self { retention: Retention { expiry, ..self.retention }, ..self }
    }

    /// Keeps a cache from evicting the value that it stores. It fails as [`ErrorKind::Full`] if pinned values would then take
    /// more than a quarter of the key's drive.
    pub fn pinned(self) -> Self {
        Self { retention: Retention { is_pinned: true, ..self.retention }, ..self }
    }

    #[doc(hidden)]
    pub fn retained(self, retention: Retention) -> Self {
        Self { retention, ..self }
    }

    /// Makes the operation fail, and change nothing, unless `condition` holds.
    pub fn only(self, condition: Condition) -> Self {
        Self { condition, ..self }
    }

    /// Sets the number that comes back in [`Completion::tag`].
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    pub(super) fn capacity(&self) -> usize {
        self.buffers.size().min(MAX_VALUE)
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if !self.op.key_lens().contains(&self.key.len()) {
            let problem = format!("a key has 1 to {MAX_KEY} bytes, and this one has {}", self.key.len());
            return Err(Error::new(ErrorKind::Invalid, problem));
        }
        let put_len = if self.op.is_put() { self.length } else { 0 };
        check_value_size(put_len)?;
        let (buffers, options_len) = (&self.buffers.0, self.retention.encoded_len());
        let most_buffers = || Segment::most(self.key.len() + options_len, narrow(put_len));
        let problem = if buffers.iter().any(|buffer| !buffer.region().is_mapped()) {
            "this buffer was allocated before the process forked; allocate another".to_owned()
        } else if put_len > self.capacity() as u64 {
            format!("cannot store {} bytes from a buffer of {}", self.length, self.capacity())
        } else if !self.op.is_put() && buffers.iter().any(|buffer| !buffer.region().is_writable()) {
            "cannot read into a read-only buffer; give one that can be written".to_owned()
        } else if options_len > 0 && !self.op.is_put() && self.op != Op::Expire {
            "only an operation that stores a value can have it expire or pin it".to_owned()
        } else if buffers.len() > 1 && buffers.len() > most_buffers() {
            let (most, count) = (most_buffers(), buffers.len());
            format!(
                "this value may lie in at most {most} buffers, and it lies in {count}; join some, or use several keys"
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Invalid, problem))
    }
}

#[doc(hidden)]
pub fn check_value_size(size: u64) -> Result<(), Error> {
    if size <= MAX_VALUE as u64 {
        return Ok(());
    }
    let problem = format!(
        "a value has at most {} ({MAX_VALUE} bytes), and this one is larger; split it",
        Size::of(MAX_VALUE)
    );
    Err(Error::new(ErrorKind::Invalid, problem))
}

/// What an operation did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The version that was read, stored or deleted.
    pub version: Version,
    /// The size of that whole value.
    pub size: u64,
    /// The bytes that were read into the buffer.
    pub len: usize,
    /// Only a [stat](Operation::stat) and a [touch](Operation::touch) tell it.
    pub lifetime: Option<Lifetime>,
}

/// The end of one submitted operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What [`Operation::tag`] set.
    pub tag: u64,
    /// The operation's buffer, whatever the result. After a failed read its contents mean nothing.
    ///
    /// It is withheld only if an RDMA NIC would not release a broken connection.
    pub buffer: Option<Buffer>,
    /// The same for a vectored operation.
    pub buffers: Vec<Buffer>,
    /// A key with no value gives [`ErrorKind::NotFound`].
    pub result: Result<Outcome, Error>,
    /// The number of its key's shard.
    pub shard: usize,
    /// Which of the [`Options::nics`](super::Options::nics) carried it last, if any did.
    pub nic: Option<usize>,
}
